"""transformers' mask interface. A known pattern takes time in proportion to the tokens, and any other is evaluated."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.masking_utils import causal_mask_function, prepare_padding_mask, sdpa_mask
from transformers.utils.import_utils import is_tracing

from harken import InvalidArgument
from harken.integrations.transformers import _calls, _packing, _padding, _samples
from harken.integrations.transformers._layout import Layout
from harken.integrations.transformers._patterns import FULL, Pattern, Window, recognise
from harken.integrations.transformers._sight import Shape, Sight, changes, reach, runs


class _Request(NamedTuple):
    """What transformers says of a mask. Slots count a row's tokens from its first, which a cache may have dropped."""

    size: Shape
    slots: Tensor  # [Sq]
    kv_offset: int
    spare: int | None  # How many keys follow the last query's own. None if only the device knows.
    pattern: Pattern
    padding: Tensor | None = None  # [B, kv_offset + Sk]
    values: Tensor | None = None  # Of a mask function that is not known.
    own_keys: bool = True  # Whether each query has a key in its own slot.
    is_anchored: bool = False
    float_type: torch.dtype = torch.float32
    is_boolean: bool = False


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
    allow_is_bidirectional_skip: bool | None = None,  # Given only for masks that are not causal.
    use_vmap: bool = False,  # True if the model has laid a function of its choice over the pattern.
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **_: object,  # Hints. None changes which keys a query sees.
) -> Layout | None:
    """Called once in a forward pass for each kind of layer."""
    if isinstance(attention_mask, Layout):  # With a static cache, `generate` makes it ahead of the forward pass.
        return attention_mask
    if attention_mask is not None and attention_mask.ndim != 2:
        raise InvalidArgument(f"attention_mask has shape {list(attention_mask.shape)}; expected 2 or 4 dimensions")
    if allow_is_bidirectional_skip and attention_mask is None and getattr(config, "attention_type", None) == "prob":
        return None  # Informer's own layers shorten the sequence, and then take no mask.
    size, end, pattern = (batch_size, q_length, kv_length), kv_offset + kv_length, recognise(mask_function)
    slots = torch.arange(q_length, device=device) + q_offset
    spare = None if isinstance(q_offset, Tensor) else end - q_offset - q_length
    padding = prepare_padding_mask(attention_mask, kv_length, kv_offset)
    padding = None if padding is None else padding[:, :end].bool().expand(batch_size, end)

    is_full = pattern is not None and pattern.window == FULL and pattern.blocks is None and pattern.chunks is None
    causal = allow_is_bidirectional_skip is None and not is_full
    own_keys = (causal or q_length == kv_length) and (spare is None or spare >= 0)
    if pattern is not None and pattern.blocks is not None and padding is not None:
        pattern = pattern._replace(blocks=_without_right_padding(*pattern.blocks, padding))
    values = None
    if pattern is None or not _has_runs(pattern, size, own_keys, use_vmap):
        options: dict[str, Any] = {"allow_is_causal_skip": False, "use_vmap": use_vmap, "device": device}
        pattern, values = Pattern(), sdpa_mask(*size, q_offset, kv_offset, mask_function, padding, **options)  # type: ignore[arg-type]
    settings = invariance == "token", dtype, type(config) in _calls.BOOLEAN_MASKS
    request = _Request(size, slots, kv_offset, spare, pattern, padding, values, own_keys, *settings)

    if q_length == 1 or not own_keys:
        return _lay_out(request, None)
    call = _calls.running(config)
    if call is None:
        return replace(_lay_out(request, None), split=partial(_split, request))
    samples = _split(request, None if call.crosses and not causal else call.positions)
    return _lay_out(request, None) if samples is None else samples


def from_keywords(size: Shape, window: Window, positions: object, device: torch.device) -> Layout:
    """For a layer that is given no mask."""
    _, queries, keys = size
    slots = torch.arange(keys - queries, keys, device=device)
    samples = _split(_Request(size, slots, 0, 0, Pattern(window)), positions) if keys >= queries else None
    return Layout(Sight(size, slots, window)) if samples is None else samples


def _without_right_padding(band: Window, numbers: Tensor, padding: Tensor) -> tuple[Window, Tensor]:
    """PaliGemma puts it in the prefix's block. That shows it no more keys than a band that reaches the first does."""
    if 0 <= band[0] < padding.shape[1] - 1:
        return band, numbers
    is_inside = padding.flip(1).cumsum(1).flip(1) > 0
    return band, numbers.where(pad(is_inside, (0, numbers.shape[1] - padding.shape[1])), -1)


def _has_runs(pattern: Pattern, size: Shape, own_keys: bool, use_vmap: bool) -> bool:
    """Whether each group or block is one run of tokens, as it is unless a model or its caller is unusual."""
    if (pattern.groups is not None or pattern.blocks is not None or pattern.chunks is not None) and not own_keys:
        return False
    doubtful = [] if pattern.blocks is None else [pattern.blocks[1]]
    if pattern.groups is not None and pattern.groups.shape != size[::2]:
        return False
    if pattern.groups is not None and use_vmap and pattern.positions is None:  # Not counted up by transformers.
        doubtful.append(pattern.groups - pattern.groups.min())

    def count(numbers: Tensor) -> Tensor:
        return (changes(pad(numbers, (1, 0), value=-1))[:, 1:] & (numbers >= 0)).sum()

    return all(not is_tracing(x) and bool(count(x) == count(x.sort(1).values)) for x in doubtful)


def _split(request: _Request, positions: object) -> Layout | None:
    """The layout of the samples that the positions mark, or None if each row is one."""
    if positions is None:
        return None
    first, padding = request.slots[:1], request.padding
    cached = first > 0 if padding is None else pad(padding.cumsum(1), (1, 0))[:, first] > 0
    real = first.new_ones(request.size[:2], dtype=torch.bool) if padding is None else padding[:, request.slots]
    opens = _samples.restarts(positions, request.size, real, cached)
    if opens is None or not (is_tracing(opens) or opens.any()):
        return None
    _calls.note_samples(opens)
    return _lay_out(request, opens)


def _lay_out(request: _Request, opens: Tensor | None) -> Layout:
    layout, (window, *rules) = _lay_out_keys(request, opens), request.pattern
    if request.own_keys and request.values is None:  # A query sees the key in its slot, if that is real.
        real = None if request.padding is None else request.padding[:, request.slots]
        if real is None or (not is_tracing(real) and real.all()):
            return layout
    empty, opened = _padding.empty_rows(layout.sight), None
    is_full = window == FULL and all(x is None for x in (*rules, request.values))
    if is_full and empty is not None and request.padding is not None:
        opened = _lay_out_keys(request._replace(padding=request.padding | empty[:, 0]), opens)
    first = None if opens is None or empty is None else runs(opens, layout.sight.place, request.size[2])[:, :1]
    return replace(layout, empty=empty, opened=opened, first_sample=first)


def _lay_out_keys(request: _Request, opens: Tensor | None) -> Layout:
    (batch, queries, keys), slots, kv_offset, spare, pattern, padding = request[:6]
    place, window, bounds = slots - kv_offset, pattern.window, None
    if pattern.groups is not None:
        opens = changes(pattern.groups) if opens is None else opens | changes(pattern.groups)
    if pattern.blocks is not None:
        inner, numbers = pattern.blocks
        block = runs(changes(numbers), torch.arange(numbers.shape[1], device=slots.device), numbers.shape[1])
        block, band = (block[:, slots] - kv_offset).clamp(0, keys), reach(place, inner, keys)
        both = torch.stack([block[..., 0].minimum(band[:, 0]), block[..., 1].maximum(band[:, 1])], -1)
        bounds = both.where(numbers[:, slots, None] >= 0, band).expand(batch, queries, 2)

    # The keys before the first query's sequence, and a static cache's empty slots, are left out as padding is.
    real_k = None if padding is None else padding[:, kv_offset:]
    is_cached, first, reopens = spare != 0 or keys > queries, None, None if opens is None else opens[:, :1]
    if pattern.chunks is not None:
        origin = pattern.chunks[1][:, None] if pattern.positions is None else slots - pattern.positions
        into = _samples.chunk_places(slots, origin, opens if pattern.positions is None else None, pattern.chunks[0])
        first, opens = place[:1] - into[:, :1], into == 0 if opens is None else opens | (into == 0)
    elif reopens is not None:
        first = place[:1].where(reopens, 0)
    if first is not None and is_cached:
        real_k = _within(real_k, torch.arange(keys, device=place.device) >= first, batch)
    has_empty_slots = window[1] == 0 and (spare is None or spare > 0)
    if has_empty_slots:
        real_k = _within(real_k, torch.arange(keys, device=place.device) <= place[-1:], batch)
    if window != FULL and spare != 0 and not has_empty_slots:
        # harken lays a window around the last key, which is not the last query's own here.
        bounds, window = Sight(request.size, place, window, bounds).ranges(), FULL
    opens = None if opens is None or queries == 1 else pad(opens[:, 1:], (1, 0))

    sight = Sight(request.size, place, window, bounds, opens, real_k, request.values)
    layout = _packing.lay_out(sight, is_padded=padding is not None)
    hides_dropped = bounds is not None or 0 <= window[0] <= keys - queries
    if request.is_anchored and kv_offset > 0 and hides_dropped and pattern.chunks is None:
        dropped = slots.new_ones(batch, kv_offset, dtype=torch.bool) if padding is None else padding[:, :kv_offset]
        layout = replace(layout, form=_packing.anchor(sight, dropped if reopens is None else dropped & ~reopens))
    return replace(layout, has_dropped_keys=kv_offset > 0, float_type=request.float_type, is_boolean=request.is_boolean)


def _within(real: Tensor | None, kept: Tensor, batch: int) -> Tensor:
    return kept.expand(batch, -1) if real is None else real & kept
