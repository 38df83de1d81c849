"""Shows a mask the `position_ids` of the model call that it is made for.

transformers hands a mask function no positions, and many models pass them neither to their masks nor to their layers.
"""

import inspect
import threading
from functools import cache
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
    """The innermost call, if it is to the model with this config. There is none when `forward` is called by name."""
    call: Call | None = getattr(_running, "call", None)
    return call if call is not None and call.config is config else None


@cache
def watch() -> None:
    run = PreTrainedModel.__call__

    def call_model(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        config = getattr(self, "config", None)
        if getattr(config, "_attn_implementation", None) != NAME:
            return run(self, *args, **kwargs)
        named = kwargs
        if len(args) > 1:
            named = dict(zip(list(inspect.signature(type(self).forward).parameters)[1:], args, strict=False)) | kwargs
        outer = getattr(_running, "call", None)
        _running.call = Call(config, named.get("position_ids"), named.get("encoder_hidden_states") is not None)
        try:
            return run(self, *args, **kwargs)
        finally:
            _running.call = outer

    PreTrainedModel.__call__ = call_model  # type: ignore[method-assign]
