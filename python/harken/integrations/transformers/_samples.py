"""Finds the samples that `position_ids` pack into a row, and keeps them apart."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from harken.integrations.transformers._layout import Layout, Packing, Shape, Window

# A graph cannot count its samples, so it leaves room for so many, and one more for every so many tokens. A kernel
# spends a little time on each, used or not.
ROOM, TOKENS_FOR_ROOM = 256, 32


def restarts(positions: object, size: Shape, real: Tensor | None, cached: bool) -> Tensor | None:
    """[B, Sq]: the tokens that open a sample after another. None if these are not the queries' positions.

    A sample opens at the row's lowest unpadded position, which is 0 in most models and 2 in RoBERTa. After cached
    tokens that lowest position is not in sight, and is taken for 0.
    """
    batch, queries, _ = size
    if not isinstance(positions, Tensor) or queries < 2 or positions.shape[-2:] not in ((batch, queries), (1, queries)):
        return None
    if positions.ndim == 2:
        axes = positions[None]
    elif positions.ndim == 3 and len(positions) >= 3:
        # M-RoPE has time, height and width, of which an image repeats each. A further axis before them counts tokens.
        axes = positions[:1] if len(positions) > 3 else positions
    else:
        return None
    real = torch.ones(batch, queries, dtype=torch.bool, device=axes.device) if real is None else real
    axes = axes.to(real.device)
    lowest = 0 if cached else axes.where(real, axes.amax()).amin((0, 2))[:, None]
    opens: Tensor = (axes == lowest).all(0) & real
    return opens if cached else opens & (real.cumsum(1) > 1)


def pack(size: Shape, window: Window, real: Tensor | None, opens: Tensor | None, traced: bool) -> Layout:
    """A layout without a look at any mask. Padding is sorted to the end, outside every sequence.

    `real` is [B, Sk]. If `traced`, no shape depends on a value, so a graph can hold this.
    """
    batch, queries, keys = size
    if opens is None:
        assert real is not None
        rows = torch.arange(batch + 1, device=real.device)
        starts_q, starts_k = rows * queries, rows * keys
    else:
        number = pad(opens[:, 1:], (1, 0), value=True).flatten().cumsum(0)
        room = batch + ROOM + batch * queries // TOKENS_FOR_ROOM if traced else int(number[-1])
        if traced:
            torch._assert_async(
                number[-1] <= room, "position_ids pack more samples than a compiled graph has room for in harken"
            )
        starts_q = starts_k = torch.searchsorted(number, torch.arange(1, room + 2, device=opens.device))
        if not traced:
            queries = keys = int(starts_q.diff().max())
    if real is None:
        return Layout(size, window, Packing(None, None, starts_q, starts_k, None, queries, keys))
    order = (~real).flatten().to(torch.uint8).argsort(stable=True)
    starts_k = pad(real.flatten().cumsum(0), (1, 0))[starts_k]
    if window[1] == 0:
        return Layout(size, window, Packing(order, order, starts_k, starts_k, None, queries, keys), unread=real)
    return Layout(size, window, Packing(None, order, starts_q, starts_k, None, queries, keys), unread=real)


def apart(
    mask_function: Callable[..., Any], opens: Tensor, offset: int, end: int, padding: Tensor | None, chunk: int | None
) -> Callable[..., Any]:
    """The mask function within samples, for `end` tokens of which the queries begin at `offset`.

    With `chunk`, the function is a causal one in chunks of that size. Those begin anew with each sample.
    """
    opens = pad(opens, (offset, max(0, end - offset - opens.shape[1])))
    if chunk is not None:
        places = torch.arange(opens.shape[1], device=opens.device)
        first = 0 if padding is None else padding.to(torch.uint8).argmax(1, keepdim=True)
        opens = (places - places.where(opens, first).cummax(1).values) % chunk == 0
    number = opens.cumsum(1)

    def within(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Any:
        visible = mask_function(row, head, query, key) if chunk is None else key <= query
        return visible & (number[row, query] == number[row, key])

    return within
