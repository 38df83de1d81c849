"""Shows a mask the `position_ids` of the model call that it is made for.

transformers hands a mask function no positions, and many models pass them neither to their masks nor to their layers.
"""

import inspect
import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from harken.integrations.transformers import _leaks, _mixers

NAME = "harken"


class Call(NamedTuple):
    config: Any
    arguments: dict[str, Any]
    opens: list[Tensor]  # The tokens that open a sample after another, once a mask has found any.

    @property
    def positions(self) -> Tensor | None:
        """None if the model is left to count its tokens itself."""
        return self.arguments.get("position_ids")

    @property
    def has_own_mask(self) -> bool:
        """Whether the caller says which keys each query sees, and not only which are padding."""
        mask = self.arguments.get("attention_mask")
        return mask is not None and getattr(mask, "ndim", None) != 2

    @property
    def crosses(self) -> bool:
        """Whether a mask that is not causal may be over an encoder's keys."""
        return self.arguments.get("encoder_hidden_states") is not None


_running = threading.local()
# The configs of the models that run on SDPA, whose masks are boolean. Some of them can read no other.
BOOLEAN_MASKS: set[type] = set()
# For each class of config, whether a caller can give any of its models a mask.
TAKES_MASK: dict[type, bool] = {}


def running(config: Any) -> Call | None:
    """The innermost call, if it is to the model with this config, of which each layer may have a copy."""
    call: Call | None = getattr(_running, "call", None)
    return call if call is not None and type(call.config) is type(config) else None


def own_positions() -> Tensor | None:
    """Those of the innermost call to any model, unless a mask there may be over an encoder's keys."""
    call: Call | None = getattr(_running, "call", None)
    return None if call is None or call.crosses else call.positions


def note_samples(opens: Tensor) -> None:
    call: Call | None = getattr(_running, "call", None)
    if call is not None and not call.opens:
        if _leaks.compresses(call.config):
            _leaks.refuse_pooling(opens)
        _mixers.refuse_recurrence(call.config, call.arguments, opens)
        call.opens.append(opens)


@cache
def watch() -> None:
    """Serves any model, even one whose `forward` has been replaced."""
    PreTrainedModel.__call__ = _watched(PreTrainedModel.__call__, None)  # type: ignore[method-assign]


def watch_forward(model: Any) -> None:
    """`forward` may be called by name. Only the classes of models that choose harken are changed."""
    for part in (x for x in model.modules() if isinstance(x, PreTrainedModel)):
        kind, config = type(part), type(part.config)
        if kind._supports_sdpa:
            BOOLEAN_MASKS.add(config)
        takes_mask = any("attention_mask" in name for name in inspect.signature(kind.forward).parameters)
        TAKES_MASK[config] = takes_mask or TAKES_MASK.get(config, False)
        if not hasattr(kind.forward, "_is_watched_by_harken"):
            forward: Any = wraps(kind.forward)(_watched(kind.forward, kind.forward))
            forward._is_watched_by_harken = True
            kind.forward = forward


def _watched(run: Callable[..., Any], forward: Callable[..., Any] | None) -> Callable[..., Any]:
    """`forward`, or else the model's own, names the arguments."""

    def call_model(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        config = getattr(self, "config", None)
        if getattr(config, "_attn_implementation", None) != NAME:
            return run(self, *args, **kwargs)
        named = {self.main_input_name: args[0], **kwargs} if args else kwargs
        if len(args) > 1:
            names = list(inspect.signature(type(self).forward if forward is None else forward).parameters)[1:]
            named = dict(zip(names, args, strict=False)) | kwargs
        _leaks.refuse_continuing(named)
        _mixers.refuse_call(config, named)
        outer = getattr(_running, "call", None)
        call = _running.call = Call(config, named, [])
        try:
            output = run(self, *args, **kwargs)
        finally:
            _running.call = outer
        if call.opens:  # The model may have made the cache itself.
            results = output.values() if isinstance(output, dict) else output if isinstance(output, tuple) else ()
            _leaks.mark_cache([*named.values(), *results], call.opens[0])
        return output

    return call_model
