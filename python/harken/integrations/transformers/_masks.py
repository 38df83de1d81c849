"""Turns each form of mask that transformers has into a Layout."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from transformers.masking_utils import (
    bidirectional_mask_function,
    causal_mask_function,
    prepare_padding_mask,
    sdpa_mask,
    sliding_window_causal_mask_function,
)
from transformers.utils.import_utils import is_tracing

from harken import InvalidArgument
from harken.integrations.transformers import _calls, _leaks, _samples, _windows
from harken.integrations.transformers._layout import Layout, Shape, describe

# An additive mask hides a key with its type's least value, or with anything as low as this.
HIDDEN = -1e9
# A bias as low as this leaves a key no weight in practice, which is how older models hide one.
_WEIGHTLESS = -1e3

# A layout depends on the mask's values, which torch.compile does not have.
_Function = TypeVar("_Function")
_never_traced: Callable[[_Function], _Function] = torch.compiler.disable


class _Mask(NamedTuple):
    """What transformers says of a mask, short of its values."""

    size: Shape
    q_offset: int | Tensor
    kv_offset: int
    function: Callable[..., Any]
    padding: Tensor | None  # [B, kv_offset + Sk] or wider.
    described: int  # How many tokens of the queries' sequence `padding` describes: none in cross attention.
    chunk: int | None  # The size of chunked attention's chunks.
    anchored_window: int | None  # A causal sliding window, under token invariance.
    use_vmap: bool
    device: torch.device | str

    def real_queries(self, offset: int) -> Tensor | None:
        if self.padding is None or self.described < offset + self.size[1]:
            return None
        return self.padding[:, offset : offset + self.size[1]].bool().expand(self.size[:2])


def from_function(
    invariance: str,
    /,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | Layout | None = None,
    *,
    config: Any = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,  # True only if the model has laid nothing over the pattern.
    allow_is_bidirectional_skip: bool | None = None,  # Given only for masks that are not causal.
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: object,  # Types for mask tensors. None changes which keys a query sees.
) -> Layout:
    """transformers' mask interface, called once in a forward pass for each kind of layer."""
    if isinstance(attention_mask, Layout):  # With a static cache, `generate` makes it ahead of the forward pass.
        return attention_mask
    if attention_mask is not None and attention_mask.ndim != 2:
        raise InvalidArgument(f"attention_mask has shape {list(attention_mask.shape)}; expected 2 or 4 dimensions")
    causal = allow_is_bidirectional_skip is None and mask_function is not bidirectional_mask_function
    if causal and q_length > 1 and isinstance(q_offset, Tensor):  # A static cache's length, which it adds to in place.
        q_offset = _read(q_offset)
    own_keys = causal or q_length == kv_length
    chunked = local_size is not None and local_size == getattr(config, "attention_chunk_size", None)
    mask = _Mask(
        (batch_size, q_length, kv_length),
        q_offset,
        kv_offset,
        mask_function,
        prepare_padding_mask(attention_mask, kv_length, kv_offset),
        attention_mask.shape[1] if own_keys and attention_mask is not None else 0,
        local_size if chunked and allow_is_causal_skip else None,
        local_size if invariance == "token" and causal and not chunked else None,
        use_vmap,
        device,
    )
    if q_length == 1 or not own_keys:
        return _lay_out(mask, None)
    call = _calls.running(config)
    if call is None:
        return replace(_lay_out(mask, None), split=partial(_split, mask))
    samples = _split(mask, None if call.crosses and not causal else call.positions)
    return _lay_out(mask, None) if samples is None else samples


def from_positions(whole: Layout, positions: object, device: torch.device) -> Layout:
    """Splits the rows of a causal layer that is given no mask."""
    size, (_, queries, keys), left = whole.extent, whole.extent, whole.window[0]
    opens = _samples.restarts(positions, size, None, cached=keys > queries)
    if opens is None or keys < queries or not (is_tracing(opens) or opens.any()):
        return whole
    _calls.note_samples(opens)
    if queries == keys:
        return _samples.pack(size, whole.window, None, opens.to(device), is_tracing(opens))
    function = causal_mask_function if left < 0 else sliding_window_causal_mask_function(left + 1)
    return _evaluate(_Mask(size, keys - queries, 0, function, None, 0, None, None, False, device), opens.to(device))


@_never_traced
def _read(length: Tensor) -> int:
    return int(length)


def _split(mask: _Mask, positions: object) -> Layout | None:
    """The layout of the samples that the positions mark, or None if each row is one."""
    if positions is None or isinstance(mask.q_offset, Tensor):
        return None
    offset, real = mask.q_offset, mask.real_queries(mask.q_offset)
    opens = _samples.restarts(positions, mask.size, real, cached=offset > 0)
    if opens is not None and real is not None and mask.padding is not None and offset > 0:
        opens = opens & ((real.cumsum(1) > 1) | mask.padding[:, :offset].bool().any(1, keepdim=True))  # Not after pads.
    if opens is None or not (is_tracing(opens) or opens.any()):
        return None
    _calls.note_samples(opens)
    return _lay_out(mask, opens.to(mask.device))


def _lay_out(mask: _Mask, opens: Tensor | None) -> Layout:
    batch, queries, keys = mask.size
    aligned = not isinstance(mask.q_offset, Tensor) and mask.q_offset + queries == mask.kv_offset + keys
    causal = mask.function is causal_mask_function and aligned
    if not causal and mask.function is not bidirectional_mask_function:
        return _evaluate(mask, opens)

    window = -1, 0 if causal else -1
    real = None if mask.padding is None else mask.padding[:, mask.kv_offset : mask.kv_offset + keys].bool()
    whole_prompt = queries > 1 and (queries == keys or not causal)  # Else packing would copy a cache.
    packable = whole_prompt and (real is None or len(real) == batch)
    traced = packable and is_tracing(real if opens is None else opens)
    if real is not None and not traced and real.all():
        real = None
    if real is None and opens is None:
        return Layout(mask.size, window)
    if packable and (traced or opens is not None):
        return _samples.pack(mask.size, window, real, opens, traced)
    return _evaluate(mask, opens)


@_never_traced
def _evaluate(mask: _Mask, opens: Tensor | None) -> Layout:
    """A mask function may be any closure, so only its values tell what it is."""
    size, padding, kv_offset = mask.size, mask.padding, mask.kv_offset
    batch, _, keys = size
    offset, function = int(mask.q_offset), mask.function
    if opens is not None and opens.any():
        function = _samples.apart(function, opens, offset, kv_offset + keys, padding, mask.chunk)

    def read(start: int, stop: int) -> Tensor:
        options: dict[str, Any] = {"allow_is_causal_skip": False, "use_vmap": mask.use_vmap, "device": mask.device}
        values: Any = sdpa_mask(batch, stop - start, keys, offset + start, kv_offset, function, padding, **options)
        return torch.as_tensor(values[:, 0], dtype=torch.bool)

    # A full mask always has room for its padded queries, which may be cross attention's real ones. Whether another has
    # would depend on the other rows, so there they never take part.
    real_queries = None if mask.function is bidirectional_mask_function else mask.real_queries(offset)
    layout = describe(size, read, real_queries)
    return layout if mask.anchored_window is None else _windows.anchor(layout, mask.anchored_window, kv_offset, padding)


@_never_traced
def from_tensor(mask: Tensor, size: Shape, call: _calls.Call | None) -> Layout:
    """A caller's or a model's own mask, boolean or additive, which reaches every layer as it is.

    `call` is the model's, if the layer's keys are those of its own tokens.
    """
    batch, queries, keys = size
    if mask.ndim != 4 or any(mask.shape[axis] not in (1, whole) for axis, whole in zip((0, 2, 3), size, strict=True)):
        raise InvalidArgument(f"attention_mask has shape {list(mask.shape)}; expected [{batch}, 1, {queries}, {keys}]")
    if mask.is_floating_point():
        visible = mask > _WEIGHTLESS
        is_bias = mask.requires_grad or not ((mask == 0) | (mask <= max(HIDDEN, torch.finfo(mask.dtype).min))).all()
    elif mask.dtype == torch.bool:
        visible, is_bias = mask, False
    else:
        raise InvalidArgument(f"attention_mask has 4 dimensions and dtype {mask.dtype}; expected bool or a float type")
    heads_differ = mask.shape[1] > 1 and bool((visible != visible[:, :1]).any())
    rows = (visible.any(1) if heads_differ else visible[:, 0]).expand(size)
    if call is not None and not call.has_own_mask and keys >= queries:
        real = rows.diagonal(keys - queries, 1, 2)
        if (opens := _samples.restarts(call.positions, size, real, cached=keys > queries)) is not None:
            _leaks.refuse_mask(rows, opens)
    if is_bias or heads_differ:
        return Layout(size, (-1, -1), mask=mask)
    return describe(size, lambda start, stop: rows[:, start:stop])
