"""Token invariance under a sliding window, whose cache drops the keys that have left it."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from harken.integrations.transformers._layout import Layout, Packing


def anchor(layout: Layout, width: int, kv_offset: int, padding: Tensor | None) -> Layout:
    """Gives a step the window and the places of its keys that a whole prefill has, on which its bits depend.

    Tiles are counted from a sequence's first key. So each dropped key is replaced by a copy that no query sees.
    """
    _, _, row_k = layout.extent
    packing, window = layout.packing, (width - 1, 0)
    longest = row_k if packing is None else packing.longest_k
    if layout.window != window and (layout.window != (-1, 0) or longest > width):
        return layout  # The model has laid another pattern over the window.
    if packing is None:
        rows = torch.arange(layout.extent[0] + 1, device=None if padding is None else padding.device)
        packing = Packing(None, None, rows * layout.extent[1], rows * row_k, None, *layout.extent[1:])
    if longest < width:
        return Layout(layout.extent, window, layout.packing, layout.spans)

    starts = packing.starts_k
    keys = torch.arange(layout.extent[0] * row_k, device=starts.device) if packing.keys is None else packing.keys
    row, column = keys[starts[:-1]] // row_k, keys[starts[:-1]] % row_k + kv_offset
    dropped = column if padding is None else padding.cumsum(1)[row, column] - 1
    # Only a row's first sequence goes on from the cache, and only a full window hides what is put before it.
    goes_on = (row.diff(prepend=row[:1] - 1) > 0) & (starts.diff() - packing.starts_q.diff() == width - 1)
    dropped = dropped * goes_on
    most = int(dropped.max())
    if most == 0:
        return Layout(layout.extent, window, layout.packing, layout.spans)
    copies = torch.ones_like(keys).index_add(0, starts[:-1], dropped)
    starts = starts + pad(dropped.cumsum(0), (1, 0))
    lengthened = packing._replace(
        keys=keys.repeat_interleave(copies), starts_k=starts, lengths_k=None, longest_k=longest + most
    )
    return Layout(layout.extent, window, lengthened)
