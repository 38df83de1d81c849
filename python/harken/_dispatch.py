"""The one path from the public functions to the adapter of their first tensor's framework."""

from dataclasses import dataclass
from sys import modules
from typing import Any

from harken._fields import Call
from harken._frameworks import framework_of
from harken._native import MERGE


@dataclass(frozen=True)
class DryRun:
    """Given as `provider`, makes a call return the name of the provider that would run it."""

    provider: object


def is_compiled(first: object) -> bool:
    """torch.compile reads this function's code. All else that traces or watches a call runs it."""
    try:
        if modules["torch.compiler"].is_dynamo_compiling():
            return isinstance(first, modules["torch"].Tensor)
    except (KeyError, AttributeError):  # It is not imported, or another thread is still importing it.
        pass
    return False


def dispatch(operation: int, first: object, call: Call, compiled: bool) -> Any:
    """Returns what the public function does."""
    if "provider" in call and type(call["provider"]) is DryRun:
        return framework_of(type(first)).choose(operation, call | {"provider": call["provider"].provider})
    if compiled:
        from harken.torch import _tracing

        results = _tracing.run(operation, call)
    else:
        results = framework_of(type(first)).run(operation, call)
    if "lse" in results:
        if call.get("return_attn_probs"):
            return results["out"], results["lse"], results.get("s_dmask")
        if operation == MERGE or call.get("return_softmax_lse"):
            return results["out"], results["lse"]
    return results.get("out")
