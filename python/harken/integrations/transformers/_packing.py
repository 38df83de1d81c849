"""Turns a mask into sequences, so that a sequence's keys are counted from its first, whatever lies before it."""

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.utils.import_utils import is_tracing

from harken.integrations.transformers._layout import Layout, Packing, Span
from harken.integrations.transformers._sight import Sight, runs

# A graph cannot count its samples, so it leaves room for so many, and one more for every so many tokens. A kernel
# spends a little time on each, used or not.
ROOM, TOKENS_FOR_ROOM = 256, 32


def lay_out(sight: Sight, is_padded: bool, must_pack: bool = False) -> Layout:
    """The cheapest form. Without `is_padded`, `real_k` only cuts a cache down to one run of keys in each row."""
    (batch, queries, keys), real_k, opens = sight.extent, sight.real_k, sight.opens
    has_holes = is_left_padded = ends_early = is_padded
    sequences, longest = batch + ROOM + batch * queries // TOKENS_FOR_ROOM, queries
    if real_k is None:
        first = sight.place.new_zeros(batch)
        end = first + keys
    else:
        first = real_k.to(torch.uint8).argmax(1)
        end = first + real_k.sum(1)

    if (is_padded or opens is not None) and not is_tracing(sight.place):
        no = first.new_zeros(())
        facts = [
            no if real_k is None else (real_k & (torch.arange(keys, device=end.device) >= end[:, None])).any(),
            first.any(),
            (end - first < keys).any(),
            ((first < end) & (end <= sight.place[-1])).any(),
            no if opens is None else opens.sum(),
            no if opens is None else runs(opens, sight.place - sight.place[0], queries).diff().max(),
        ]
        # One transfer, as each waits for the GPU.
        holes, left, hides_keys, early, cuts, most = torch.stack([x.long() for x in facts]).tolist()
        has_holes, is_left_padded, ends_early = bool(holes), bool(left), bool(early)
        sequences, longest = batch + cuts, most or queries
        sight = sight._replace(real_k=real_k if hides_keys else None, opens=opens if cuts else None)

    # harken lays a window back from the last real key, and counts no padding. Its left side is then too wide at worst,
    # and stays, as bits depend on it. One query that sees all its keys needs no ranges, which would slow a decode.
    if (has_holes or ends_early) and (sight.window[0] >= 0 or (sight.window[1] >= 0 and queries > 1)):
        sight = sight._replace(bounds=sight.ranges(), window=(sight.window[0], -1))

    form: Packing | Span | None = None
    if sight.mask is not None:
        pass
    elif must_pack or has_holes or sight.opens is not None:
        form = _pack(sight, sequences, longest)
    # A decode step keeps its form when a static cache fills, or the compiled step would be compiled again.
    elif sight.real_k is not None or sight.bounds is not None or (real_k is not None and queries == 1):
        form = Span(first, end, None if sight.bounds is None else sight.bounds - first[:, None, None])
    return Layout(sight, form, has_holes, is_left_padded)


def anchor(sight: Sight, dropped: Tensor) -> Packing:
    """Token invariance after a sliding cache has dropped keys, of which `dropped`, [B, n], marks the real ones.

    Bits depend on a key's distance from its sequence's first. So each is replaced by a copy that no query sees.
    """
    (batch, queries, keys), count = sight.extent, dropped.shape[1]
    whole = sight._replace(
        extent=(batch, queries, count + keys),
        place=sight.place + count,
        bounds=None if sight.bounds is None else sight.bounds + count,
        real_k=torch.cat([dropped, dropped.new_ones(batch, keys) if sight.real_k is None else sight.real_k], 1),
    )
    packing = lay_out(whole, is_padded=True, must_pack=True).form
    assert isinstance(packing, Packing)
    rows, columns = _real_first(torch.ones_like(whole.real_k)) if packing.keys is None else packing.keys  # type: ignore[arg-type]
    return packing._replace(keys=torch.stack([rows, (columns - count).clamp(min=0)]))


def _pack(sight: Sight, sequences: int, longest: int) -> Packing:
    (batch, queries, keys), device = sight.extent, sight.place.device
    rows = torch.arange(batch + 1, device=device)
    starts_q, starts_k, number = rows * queries, rows * keys, rows[:-1, None]
    if sight.opens is not None:
        number = pad(sight.opens[:, 1:], (1, 0), value=True).flatten().cumsum(0) - 1
        if is_tracing(number):
            message = "position_ids pack more samples than a compiled graph has room for in harken"
            torch._assert_async(number[-1] < sequences, message)
        starts_q = torch.searchsorted(number, torch.arange(sequences + 1, device=device))
        column = starts_q % queries
        starts_k = starts_q // queries * keys + sight.place[column].where(column > 0, 0)
        number = number.view(batch, queries).clamp(max=sequences)

    order, ranges = None, None if sight.bounds is None else sight.ranges() + rows[:-1, None, None] * keys
    if sight.real_k is not None:
        order, before = _real_first(sight.real_k), pad(sight.real_k.flatten().cumsum(0), (1, 0))
        starts_k, ranges = before[starts_k], None if ranges is None else before[ranges]
    ranges = None if ranges is None else (ranges - starts_k[number][..., None]).flatten(0, 1)
    return Packing(starts_q, starts_k, longest, longest if keys == queries else keys, order, ranges)


def _real_first(real: Tensor) -> Tensor:
    order = (~real).flatten().to(torch.uint8).argsort(stable=True)
    return torch.stack([order // real.shape[1], order % real.shape[1]])
