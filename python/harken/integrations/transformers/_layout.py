"""Restates a boolean attention mask as sequences and one window, or failing that as ranges of keys or a tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor

from harken import Unsupported

# A mask is read this many elements at a time, so that memory stays linear in length.
PIECE = 1 << 24

Shape = tuple[int, int, int]  # Batch, queries, keys.
Window = tuple[int, int]

_OUTSIDE = (
    "its attention mask outside transformers' attention interface, so harken cannot serve it; "
    'use attn_implementation="eager"'
)


class _NoAttribute(Unsupported, AttributeError):
    """Also an AttributeError, for code that only asks with `hasattr`."""


class Packing(NamedTuple):
    """The sequences of a batch whose rows are laid end to end."""

    queries: Tensor | None  # The tokens that take part, or None for all.
    keys: Tensor | None
    starts_q: Tensor
    starts_k: Tensor
    lengths_k: Tensor | None
    longest_q: int
    longest_k: int


@dataclass(frozen=True, eq=False)
class Layout:
    """What a model hands from layer to layer in place of a mask tensor."""

    extent: Shape
    window: Window
    packing: Packing | None = None  # None if every row is one whole sequence.
    spans: tuple[Tensor, Tensor] | None = None  # Each row's first key and end, if the row is one unbroken sequence.
    unread: Tensor | None = None  # The padding mask, if it was packed without a look at whether it hides anything.
    # If the mask was made with no positions in sight: from a layer's, the layout of their samples, if they mark any.
    split: Callable[[object], "Layout | None"] | None = None
    # For what has no sequences and window: the call's key_ranges or attn_mask.
    ranges: Tensor | None = None
    mask: Tensor | None = None

    ndim: ClassVar[int] = 4  # By this transformers tells a finished mask from a padding mask.

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.extent[0], 1, self.extent[1], self.extent[2]

    def __getitem__(self, _: object) -> NoReturn:
        raise Unsupported(f"this model indexes {_OUTSIDE}")

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoAttribute(f"this model reads .{name} of {_OUTSIDE}")

    def _compute(self, *_: object) -> NoReturn:
        raise Unsupported(f"this model computes with {_OUTSIDE}")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __neg__ = __setitem__ = _compute
    __and__ = __rand__ = __or__ = __ror__ = __invert__ = __lt__ = __le__ = __gt__ = __ge__ = _compute

    def __eq__(self, other: object) -> bool:
        """A plain False for `mask == 0` would hide nothing, without a word."""
        return self._compute() if isinstance(other, int | float) else self is other

    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(cls, function: Any, *_: object, **__: object) -> NoReturn:
        raise Unsupported(f"this model calls {function.__name__} on {_OUTSIDE}")


class _Sight(NamedTuple):
    """For each query, [B, Sq], the first and last key that it sees and how many; and which keys are seen, [B, Sk]."""

    first: Tensor
    last: Tensor
    number: Tensor
    seen: Tensor


def describe(size: Shape, read: Callable[[int, int], Tensor], real_queries: Tensor | None = None) -> Layout:
    """`read(start, stop)` is the mask of those queries, [B, stop - start, Sk].

    The layout shows each query exactly the keys that the mask does, but none to those outside `real_queries`, [B, Sq].
    """

    def read_real(start: int, stop: int) -> Tensor:
        return read(start, stop) if real_queries is None else read(start, stop) & real_queries[:, start:stop, None]

    sight = _survey(size, read_real)
    live = sight.number > 0
    if (fit := _fit(size, sight, live)) is not None:
        return fit
    if ((sight.last + 1 - sight.first == sight.number) | ~live).all():
        return Layout(size, (-1, -1), ranges=torch.stack([sight.first, sight.first + sight.number], 2))
    return Layout(size, (-1, -1), mask=read_real(0, size[1])[:, None])


def _survey(size: Shape, read: Callable[[int, int], Tensor]) -> _Sight:
    batch, queries, keys = size
    stride = max(1, PIECE // (batch * keys))
    pieces, seen = [], None
    for start in range(0, queries, stride):
        mask = read(start, min(start + stride, queries)).view(torch.uint8)
        pieces.append(torch.stack([mask.argmax(2), keys - 1 - mask.flip(2).argmax(2), mask.sum(2, dtype=torch.int32)]))
        seen = mask.amax(1) if seen is None else seen | mask.amax(1)
    first, last, number = torch.cat(pieces, 2)
    return _Sight(first, last, number, torch.as_tensor(seen).bool())


def _fit(size: Shape, sight: _Sight, live: Tensor) -> Layout | None:
    """The sequences and window that serve the live queries, if any do."""
    batch, row_q, row_k = size
    queries, keys = live.flatten().nonzero()[:, 0], sight.seen.flatten().nonzero()[:, 0]
    total = len(queries)
    if total == 0:
        no_sequence = queries.new_zeros(2)
        return Layout(size, (-1, -1), Packing(queries, keys, no_sequence, no_sequence, None, 0, 0))

    # With unseen keys left out, a query must see one run of keys, from low to high.
    rank = sight.seen.flatten().cumsum(0).view(batch, row_k)
    low = rank.gather(1, sight.first).flatten()[queries] - 1
    high = rank.gather(1, sight.last).flatten()[queries]
    unbroken = high - low == sight.number.flatten()[queries]

    # A query that shares no key with the one before it opens a sequence.
    opens = torch.cat([live.new_ones(1), low[1:] >= high[:-1]])
    sequence = opens.cumsum(0) - 1
    starts_q = torch.cat([opens.nonzero()[:, 0], low.new_full((1,), total)])
    starts_k, ends_k = low[starts_q[:-1]], high[starts_q[1:] - 1]

    # A sequence's last query lines up with its last key. The widest reach from there is the only possible window.
    start, end = starts_k[sequence], ends_k[sequence]
    diagonal = end - starts_q[1:][sequence] + torch.arange(total, device=live.device)
    left, right = (diagonal - low).max(), (high - 1 - diagonal).max()
    fits = unbroken & (low == start.maximum(diagonal - left)) & (high == end.minimum(diagonal + right + 1))

    lengths_k = ends_k - starts_k
    first_keys, ends = keys[starts_k] % row_k, keys[ends_k - 1] % row_k + 1
    facts = [
        fits.all(),
        left.where((low != start).any(), -1),
        right.where((high != end).any() | (right == 0), -1),  # A decode step is causal, as token invariance needs.
        starts_q.diff().max(),
        lengths_k.max(),
        (ends - first_keys == lengths_k).all(),
    ]
    # One transfer, as each waits for the GPU.
    all_fit, left_bound, right_bound, longest_q, longest_k, no_holes = torch.stack([x.long() for x in facts]).tolist()
    if not all_fit:
        return None

    window = left_bound, right_bound
    all_queries, all_keys = total == batch * row_q, len(keys) == batch * row_k
    whole_rows = all_queries and len(starts_k) == batch and no_holes
    # A decode step keeps its spans when a static cache fills, or the compiled step would be compiled again.
    if whole_rows and all_keys and row_q > 1:
        return Layout(size, window)
    packing = Packing(
        None if all_queries else queries,
        None if all_keys else keys,
        starts_q,
        torch.cat([starts_k, ends_k[-1:]]),
        lengths_k,
        longest_q,
        longest_k,
    )
    return Layout(size, window, packing, (first_keys, ends) if whole_rows else None)
