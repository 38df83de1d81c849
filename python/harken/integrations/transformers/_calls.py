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

NAME = "harken"


class Call(NamedTuple):
    config: Any
    positions: Tensor | None  # None if the model is left to count its tokens itself.
    crosses: bool  # Whether a mask that is not causal may be over an encoder's keys.


_running = threading.local()


def running(config: Any) -> Call | None:
    """The innermost call, if it is to the model with this config."""
    call: Call | None = getattr(_running, "call", None)
    return call if call is not None and call.config is config else None


@cache
def watch() -> None:
    """Serves any model, even one whose `forward` has been replaced."""
    PreTrainedModel.__call__ = _watched(PreTrainedModel.__call__, None)  # type: ignore[method-assign]


def watch_forward(model: Any) -> None:
    """`forward` may be called by name. Only the classes of models that choose harken are changed."""
    for kind in {type(part) for part in model.modules() if isinstance(part, PreTrainedModel)}:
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
        named = kwargs
        if len(args) > 1:
            names = list(inspect.signature(type(self).forward if forward is None else forward).parameters)[1:]
            named = dict(zip(names, args, strict=False)) | kwargs
        outer = getattr(_running, "call", None)
        _running.call = Call(config, named.get("position_ids"), named.get("encoder_hidden_states") is not None)
        try:
            return run(self, *args, **kwargs)
        finally:
            _running.call = outer

    return call_model
