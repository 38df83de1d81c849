"""Which keys each query sees, told in tensors that grow with the tokens and not with their pairs."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from harken.integrations.transformers._patterns import FULL, Window

Shape = tuple[int, int, int]  # Batch, queries, keys.


class Sight(NamedTuple):
    """A key is visible if every rule that is not None allows it. Keys are counted as the layer is given them."""

    extent: Shape
    place: Tensor  # [Sq]: each query's own key.
    window: Window = FULL  # Around `place`.
    bounds: Tensor | None = None  # [B, Sq, 2]: a first key and an end.
    opens: Tensor | None = None  # [B, Sq]: the queries that start a sequence after another in their row.
    real_k: Tensor | None = None  # [B, Sk]
    mask: Tensor | None = None  # [B, 1, Sq, Sk], for a pattern that is not known.

    def ranges(self) -> Tensor:
        """[B, Sq, 2]: what the window, the bounds and the sequences leave."""
        batch, queries, keys = self.extent
        ranges = reach(self.place, self.window, keys).expand(batch, queries, 2)
        ranges = ranges if self.bounds is None else overlap(ranges, self.bounds)
        return ranges if self.opens is None else overlap(ranges, runs(self.opens, self.place, keys))

    def visible(self, rows: slice | None = None) -> Tensor:
        """[B, 1, Sq, Sk], as transformers would have made it."""
        rows = slice(None) if rows is None else rows  # PyTorch 2.11 cannot trace a slice as a default.
        ranges, key = self.ranges()[:, None, rows], torch.arange(self.extent[2], device=self.place.device)
        visible = (key >= ranges[..., :1]) & (key < ranges[..., 1:])
        visible = visible if self.real_k is None else visible & self.real_k[:, None, None]
        return visible if self.mask is None else visible & self.mask[:, :, rows]


def reach(place: Tensor, window: Window, keys: int) -> Tensor:
    """[Sq, 2]: a window as ranges."""
    left, right = window
    start = torch.zeros_like(place) if left < 0 else place - left
    end = torch.full_like(place, keys) if right < 0 else place + (right + 1)
    return torch.stack([start, end], -1).clamp(0, keys)


def overlap(a: Tensor, b: Tensor) -> Tensor:
    return torch.stack([a[..., 0].maximum(b[..., 0]), a[..., 1].minimum(b[..., 1])], -1)


def runs(opens: Tensor, place: Tensor, keys: int) -> Tensor:
    """[B, S, 2]: the run that each token is in, if runs start where `opens` is true."""
    following = pad(place.where(opens, keys)[:, 1:], (0, 1), value=keys)
    return torch.stack([place.where(opens, 0).cummax(1).values, following.flip(1).cummin(1).values.flip(1)], -1)


def changes(numbers: Tensor) -> Tensor:
    """[B, S]: where a number differs from the one before it."""
    return pad(numbers[:, 1:] != numbers[:, :-1], (1, 0))
