"""The two passes of attention on PyTorch's tensors, without autograd: directly, or as operators if PyTorch watches."""

from collections.abc import Callable

import torch
from torch._C._functorch import is_legacy_batchedtensor

from harken import _native
from harken._fields import Call
from harken._frameworks import Framework, framework_of
from harken.torch import _schemas
from harken.torch._framework import IN_OPERATOR
from harken.torch._shapes import empty_gradients, has_remainder, wanted_gradients
from harken.torch._watching import is_traced


def forward(call: Call) -> Call:
    return forward_operator(call) if is_traced(call["q"], call) else _native.run(framework_of, _native.FORWARD, call)


def with_seed(call: Call) -> Call:
    if call.get("dropout_p") and call.get("dropout_seed") is None:
        return {**call, "dropout_seed": IN_OPERATOR.draw_seed(call["q"])}
    return call if call.get("dropout_p") else {**call, "return_attn_probs": False}


def forward_operator(call: Call) -> Call:
    """Returns what the library would. An operator's results that are not wanted have no elements, and are left out."""
    call = with_seed({**call, "will_train": has_remainder(call)})
    results = {**_schemas.attention(call), "dropout_seed": call.get("dropout_seed")}
    if not call["will_train"]:
        del results["out_remainder"]
    if not call.get("return_attn_probs"):
        del results["s_dmask"]
    return results


def backward(call: Call, as_operator: bool = False) -> Call:
    """The gradients, under their inputs' names. The call's out and lse may have been merged over further keys."""
    dout = call["dout"]
    if as_operator or is_traced(dout, call) or is_legacy_batchedtensor(dout):  # The last is from is_grads_batched.
        gradients = _schemas.attention_backward(call)
    else:
        gradients = empty_gradients(call)
        backward_into(call | gradients)
    return {name: gradients[gradient] for name, gradient in wanted_gradients(call).items()}


def backward_into(call: Call, framework_of: Callable[[type], Framework] = framework_of) -> None:
    """Writes the call's dq, dk, dv, dsink and dattn_mask."""
    remainder = call.get("out_remainder")
    # A saved tensor may come back from a hook, or from vmap, as a slice of another.
    if remainder is not None and (remainder.storage_offset() % 8 or not remainder.is_contiguous()):
        call = call | {"out_remainder": remainder.clone(memory_format=torch.contiguous_format)}
    if torch.are_deterministic_algorithms_enabled():
        call = call | {"deterministic": True}
    _native.run(framework_of, _native.BACKWARD, call)
