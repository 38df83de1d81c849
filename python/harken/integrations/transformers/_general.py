"""Calls that sequences and a window cannot describe. They run dense, with key_ranges and attn_mask."""

from typing import Any

import torch
from torch import Tensor

from harken.integrations.transformers._layout import Layout, Packing


def masks(layout: Layout, position_bias: Tensor | None, device: torch.device) -> dict[str, Any]:
    """The arguments of `flash_attn_func` that stand for a layout and a bias."""
    ranges, mask = (layout.ranges, layout.mask) if layout.packing is None else _unpacked(layout, layout.packing)
    ranges, mask = (None if x is None else x.to(device) for x in (ranges, mask))
    if position_bias is not None and mask is not None:
        mask = position_bias.where(mask, -torch.inf) if mask.dtype == torch.bool else position_bias + mask
    elif position_bias is not None:
        mask = position_bias.contiguous()  # T5's has its heads innermost, which is slow to read for every sequence.
    return {
        "key_ranges": ranges,
        "attn_mask": mask,
        "window_size": layout.window if layout.packing is None else (-1, -1),
    }


def _unpacked(layout: Layout, packing: Packing) -> tuple[Tensor | None, Tensor | None]:
    """key_ranges, and a mask of the keys in use if some query sees keys on both sides of a hole."""
    (batch, row_q, row_k), (left, right), device = layout.extent, layout.window, packing.starts_q.device
    place = torch.arange(int(packing.starts_q[-1]), device=device)
    keys = torch.arange(batch * row_k, device=device) if packing.keys is None else packing.keys

    # Among the packed keys, each packed query sees those from low to high.
    sequence = torch.searchsorted(packing.starts_q, place, right=True) - 1
    low = packing.starts_k[sequence]
    high = low + (packing.starts_k.diff() if packing.lengths_k is None else packing.lengths_k)[sequence]
    diagonal = place + high - packing.starts_q[sequence + 1]
    low, high = (
        (low if left < 0 else low.maximum(diagonal - left)),
        (high if right < 0 else high.minimum(diagonal + right + 1)),
    )
    queries = (place if packing.queries is None else packing.queries[place])[low < high]
    low, high = low[low < high], high[low < high]

    first, end = keys[low] % row_k, keys[high - 1] % row_k + 1
    ranges = (
        first.new_zeros(batch * row_q, 2).index_copy(0, queries, torch.stack([first, end], 1)).view(batch, row_q, 2)
    )
    if (end - first == high - low).all():
        return ranges, None
    is_used = torch.zeros(batch * row_k, dtype=torch.bool, device=device)
    return ranges, is_used.index_fill(0, keys[: int(packing.starts_k[-1])], True).view(batch, 1, 1, row_k)
