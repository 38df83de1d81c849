"""Which models harken serves. transformers lets any model take a registered name, but not continuous batching."""

import sys
import traceback
from functools import cache, wraps
from typing import Any, NoReturn

from transformers import PreTrainedModel
from transformers.generation.continuous_batching import ContinuousBatchingManager

from harken import Unsupported
from harken.integrations.transformers import _indexed
from harken.integrations.transformers._calls import NAME, watch_forward

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"


@cache
def admit_to_continuous_batching() -> None:
    """The manager has no registry: this method replaces or refuses every name that is not transformers' own."""
    switch = getattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn", None)
    if switch is None:  # Such a release refuses the name by itself.
        return

    @wraps(switch)
    def keep_harken(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != NAME:
            switch(manager, model, *args, **kwargs)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = keep_harken  # type: ignore[method-assign, assignment]


@cache
def refuse_own_attention() -> None:
    """Such a model would fail on a missing key or on its mask, or else run without ever calling harken."""
    choose, finish = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.post_init

    @wraps(choose)
    def before_layers(model: Any, *args: Any, **kwargs: Any) -> str:
        chosen = choose(model, *args, **kwargs)
        if chosen == NAME:
            _fill_tables(type(model))
            watch_forward(model)
            _indexed.watch(model)
        return chosen

    @wraps(finish)
    def after_layers(model: Any) -> None:
        # A part, such as a vision tower, may keep its own attention beside a language model on harken.
        if model.config._attn_implementation == NAME and _has_only_own_attention(model) and not _is_a_part(model):
            raise _refusal(type(model).__name__)
        if model.config._attn_implementation == NAME:
            _indexed.watch(model)
        finish(model)  # type: ignore[no-untyped-call]

    PreTrainedModel.get_correct_attn_implementation = before_layers  # type: ignore[method-assign, assignment]
    PreTrainedModel.post_init = after_layers  # type: ignore[method-assign]


def _refusal(subject: str) -> Unsupported:
    return Unsupported(
        f"{subject} does not use transformers' attention interface, so harken cannot serve it; "
        'use attn_implementation="eager", or "sdpa" if the model has it'
    )


def _refuse_layer(config: Any = None, *_: object, **__: object) -> NoReturn:
    raise _refusal(f"the model of {type(config).__name__}")


def _globals(kind: type) -> dict[str, Any]:
    return getattr(sys.modules.get(kind.__module__), "__dict__", {})


def _fill_tables(model: type) -> None:
    """Some models look their attention layer up by the implementation's name, in a table of their own."""
    for kind in model.__mro__:
        for table in _tables(kind):
            # As SAM's image encoder does, it keeps its own attention beside layers that use the interface.
            is_beside = _INTERFACE in _globals(kind) and "sdpa" in table
            table.setdefault(NAME, table["sdpa"] if is_beside else _refuse_layer)


def _tables(kind: type) -> list[dict[str, Any]]:
    named = list(_globals(kind).items())
    return [table for name, table in named if name.endswith("ATTENTION_CLASSES") and isinstance(table, dict)]


def _has_only_own_attention(model: Any) -> bool:
    """Only transformers' models and the hub's are judged, as they name their layers and imports alike."""
    layers = {type(module) for module in model.modules() if not isinstance(module, PreTrainedModel)}
    attention = [kind for kind in layers if "Attention" in kind.__name__ and not kind.__module__.startswith("torch.")]
    if not attention or not all(x.__module__.startswith(("transformers.", "transformers_modules.")) for x in attention):
        return False
    if all(any(kind in table.values() for table in _tables(kind)) for kind in attention):
        return True
    return not any(_INTERFACE in _globals(base) for kind in layers for base in kind.__mro__)


def _is_a_part(model: Any) -> bool:
    """A model is not told that another one is building it, so only the stack shows that."""
    builders = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return any(isinstance(builder, PreTrainedModel) and builder is not model for builder in builders)
