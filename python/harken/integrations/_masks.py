"""Turns each form of mask that transformers has into a Layout."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers.masking_utils import (
    bidirectional_mask_function,
    causal_mask_function,
    prepare_padding_mask,
    sdpa_mask,
)

from harken import InvalidArgument, Unsupported
from harken.integrations._layout import Layout, Packing, Shape, describe

# An additive mask hides a key with its type's least value, or with anything as low as this.
HIDDEN = -1e9

# A layout depends on the mask's values, which torch.compile does not have.
_Function = TypeVar("_Function")
_never_traced: Callable[[_Function], _Function] = torch.compiler.disable


def from_function(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | Layout | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: object,  # Types and shortcuts for mask tensors. None changes which keys a query sees.
) -> Layout:
    """transformers' mask interface, called once in a forward pass for each kind of layer."""
    if isinstance(attention_mask, Layout):  # With a static cache, `generate` makes it ahead of the forward pass.
        return attention_mask
    if attention_mask is not None and attention_mask.ndim != 2:
        raise InvalidArgument(f"attention_mask has shape {list(attention_mask.shape)}; expected 2 or 4 dimensions")
    size = batch_size, q_length, kv_length
    padding = prepare_padding_mask(attention_mask, kv_length, kv_offset)

    # A static cache gives its length as a tensor.
    aligned = not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length
    causal = mask_function is causal_mask_function and aligned
    if causal or mask_function is bidirectional_mask_function:
        whole_prompt = q_length > 1 and (q_length == kv_length or not causal)  # Else packing would copy a cache.
        if torch.compiler.is_compiling() and whole_prompt and padding is not None and len(padding) == batch_size:
            return _pack_unread(size, causal, padding[:, kv_offset : kv_offset + kv_length].bool())
        if padding is None or padding.all():
            return Layout(size, (-1, 0 if causal else -1))
    return _evaluate(size, q_offset, kv_offset, mask_function, padding, use_vmap, device)


def _pack_unread(size: Shape, causal: bool, real: Tensor) -> Layout:
    """No shape depends on a value, so a graph can hold this: padding is sorted to the end, outside every sequence."""
    batch, queries, keys = size
    order = (~real).flatten().to(torch.uint8).argsort(stable=True)
    starts = torch.nn.functional.pad(real.sum(1).cumsum(0), (1, 0))
    if causal:
        return Layout(size, (-1, 0), Packing(order, order, starts, starts, None, queries, keys), unread=real)
    rows = torch.arange(batch + 1, device=real.device) * queries
    return Layout(size, (-1, -1), Packing(None, order, rows, starts, None, queries, keys), unread=real)


@_never_traced
def _evaluate(
    size: Shape,
    q_offset: int | Tensor,
    kv_offset: int,
    mask_function: Callable[..., Any],
    padding: Tensor | None,
    use_vmap: bool,
    device: torch.device | str,
) -> Layout:
    """A mask function may be any closure, so only its values tell what it is."""
    batch, queries, keys = size
    offset = int(q_offset)

    def read(start: int, stop: int, padding: Tensor | None = padding) -> Tensor:
        options: dict[str, Any] = {"allow_is_causal_skip": False, "use_vmap": use_vmap, "device": device}
        mask: Any = sdpa_mask(batch, stop - start, keys, offset + start, kv_offset, mask_function, padding, **options)
        return torch.as_tensor(mask[:, 0], dtype=torch.bool)

    covers_queries = padding is not None and padding.shape[1] >= offset + queries
    real_queries = padding[:, offset : offset + queries] if padding is not None and covers_queries else None
    try:
        return describe(size, read, real_queries)
    except Unsupported:
        # The padding is to blame if the mask is a window without it.
        if padding is None or describe(size, partial(read, padding=None)).window[0] < 0:
            raise
    raise Unsupported(
        "attention_mask has padding between real tokens inside a sliding window, which then holds fewer keys for some "
        'queries than for others; put all padding on the left, or use attn_implementation="sdpa" or "eager"'
    )


@_never_traced
def from_tensor(mask: Tensor, size: Shape) -> Layout:
    """A caller's own mask, boolean or additive, which transformers hands to every layer as it is."""
    batch, queries, keys = size
    if mask.ndim != 4 or any(mask.shape[axis] not in (1, whole) for axis, whole in zip((0, 2, 3), size, strict=True)):
        raise InvalidArgument(f"attention_mask has shape {list(mask.shape)}; expected [{batch}, 1, {queries}, {keys}]")
    if mask.is_floating_point():
        visible = mask == 0
        if mask.requires_grad or not (visible | (mask <= max(HIDDEN, torch.finfo(mask.dtype).min))).all():
            raise Unsupported("attention_mask adds a bias to the scores; harken can only show or hide a key")
    elif mask.dtype == torch.bool:
        visible = mask
    else:
        raise InvalidArgument(f"attention_mask has 4 dimensions and dtype {mask.dtype}; expected bool or a float type")
    if mask.shape[1] > 1 and (visible != visible[:, :1]).any():
        raise Unsupported("attention_mask differs from head to head; harken takes one mask for all heads")
    rows = visible[:, 0].expand(size)
    return describe(size, lambda start, stop: rows[:, start:stop])
