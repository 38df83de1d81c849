"""Masks that go to harken as `attn_mask`: a caller's or a model's own, and any other beside a bias."""

from typing import NamedTuple

import torch
from torch import Tensor

from harken import InvalidArgument
from harken.integrations.transformers import _calls, _leaks, _samples
from harken.integrations.transformers._layout import Layout
from harken.integrations.transformers._sight import Shape, overlap

# An additive mask hides a key with its type's least value, or with anything as low as this.
HIDDEN = -1e9


class Masks(NamedTuple):
    mask: Tensor | None = None
    ranges: Tensor | None = None
    first: Tensor | None = None  # [B]: no query sees a key before this, so the row's bits need not depend on those.

    def biased(self, bias: Tensor | None) -> "Masks":
        if bias is None:
            return self
        bias = bias.contiguous()  # T5's has its heads innermost, which is slow to read.
        if self.mask is None:
            return self._replace(mask=bias)
        mask = self.mask.to(bias.device)
        return self._replace(mask=bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask)


def from_layout(layout: Layout) -> Masks:
    sight = layout.sight
    if layout.hides_nothing():
        return Masks()
    ranges, mask, first = sight.ranges(), sight.mask, None
    if sight.real_k is not None:
        real = sight.real_k.to(torch.uint8)
        first, end = real.argmax(1), (real.shape[1] - real.flip(1).argmax(1)) * real.amax(1)
        ranges = overlap(ranges, torch.stack([first, end], -1)[:, None])
        mask = sight.real_k[:, None, None] if mask is None and layout.has_holes else mask
    return Masks(mask, ranges, first if layout.is_left_padded else None)


def from_tensor(mask: Tensor, size: Shape, call: _calls.Call | None) -> Masks:
    """`call` is the model's, if the layer's keys are those of its own tokens."""
    batch, queries, keys = size
    if mask.ndim != 4 or any(mask.shape[axis] not in (1, whole) for axis, whole in zip((0, 2, 3), size, strict=True)):
        raise InvalidArgument(f"attention_mask has shape {list(mask.shape)}; expected [{batch}, 1, {queries}, {keys}]")
    if not mask.is_floating_point() and mask.dtype != torch.bool:
        raise InvalidArgument(f"attention_mask has 4 dimensions and dtype {mask.dtype}; expected bool or a float type")
    if call is not None and call.positions is not None and not (call.has_own_mask or _leaks.compresses(call.config)):
        _refuse_mixed_samples(mask, size, call.positions)
    if mask.is_floating_point():  # Only -inf lets harken skip a tile, and gives a hidden row zeros and no gradient.
        mask = mask.masked_fill(mask <= max(HIDDEN, torch.finfo(mask.dtype).min), -torch.inf)
        mask = mask.float() if mask.dtype == torch.float64 else mask
    if mask.shape[:2] != (batch, 1) or mask.requires_grad:  # Not padding, so not worth a search.
        return Masks(mask)
    seen = mask.any(2) if mask.dtype == torch.bool else mask.amax(2) != -torch.inf
    return Masks(mask, first=seen[:, 0].to(torch.uint8).argmax(1))


def _refuse_mixed_samples(mask: Tensor, size: Shape, positions: Tensor) -> None:
    _, queries, keys = size
    if keys >= queries > 1:
        visible = _samples.visible(mask).expand(size)
        real = visible.diagonal(keys - queries, 1, 2)
        if (opens := _samples.restarts(positions, size, real, cached=keys > queries)) is not None:
            _leaks.refuse_mask(visible, opens)
