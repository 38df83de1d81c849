"""Batches with key_ranges, attn_mask and lists of blocks."""

from dataclasses import replace

import torch

from contract.calls import INF, seeded
from contract.latent import with_indices


def with_rows(batch, **arguments):
    return replace(batch, beside_q=batch.beside_q | arguments)


def with_ranges(batch):
    """Stretches of 11 queries see about the same keys, in no order. Some ranges are empty, and some need clipping."""
    lengths, generator = batch.k_lens.repeat_interleave(batch.q_lens)[:, None], seeded(9)
    shares = torch.rand(len(lengths), 2, generator=generator)[torch.arange(len(lengths)) // 11]
    start = shares[:, :1] * 1.1 - 0.2 + torch.rand(lengths.shape, generator=generator) * 0.05
    ranges = (torch.cat([start, start + shares[:, 1:] * 0.7 + 0.05], 1) * lengths).int()
    ranges[5::7] = ranges[5::7].flip(1)
    return with_rows(batch, key_ranges=ranges)


def random_mask(shape, dtype, seed=10):
    """It hides single keys, and stretches of 50 that are as wide as a kernel's steps."""
    generator = seeded(seed)
    visible = torch.rand(shape, generator=generator) > 0.2
    if shape and shape[-1] > 50:
        visible &= (torch.rand(shape, generator=generator) > 0.4)[..., torch.arange(shape[-1]) // 50]
    if dtype == torch.bool:
        return visible
    return torch.randn(shape, generator=generator).masked_fill(~visible, -INF).to(dtype)


def with_mask(batch, width, dtype, heads=1):
    return with_rows(batch, attn_mask=random_mask((len(batch.q), heads, width), dtype))


def with_dense_mask(batch, mask):
    """For sequences of equal lengths, and a mask that broadcasts to [B, Hq, Sq, Sk]."""
    whole = mask.expand(len(batch.q_lens), batch.q.shape[1], batch.q_lens[0], batch.k_lens[0])
    return with_rows(batch, attn_mask=whole.transpose(1, 2).flatten(0, 1))


def with_blocks(batch, keys, entries, lists=1, queries=1):
    """So many neighbours share a list. Some blocks repeat, and some are outside the sequence."""
    sequence = torch.repeat_interleave(batch.q_lens)
    query = torch.cat([torch.arange(length) for length in batch.q_lens])
    shares = torch.rand(len(sequence), lists, entries, generator=seeded(11))[torch.arange(len(query)) - query % queries]
    blocks = (shares * (batch.k_lens[sequence, None, None] / keys + 2) - 1).floor().int()
    return with_indices(replace(batch, options=batch.options | {"index_block_size": (1, keys)}), blocks)


def sharing_lists(call, queries):
    """A call with dense queries, whose neighbours have the same lists, with one row for each such block."""
    return call | {
        "key_indices": call["key_indices"][:, ::queries],
        "index_block_size": (queries, call["index_block_size"][1]),
    }


def heads_first(call):
    """A batch keeps its mask query by query, and a call takes it head by head."""
    return call | {"attn_mask": call["attn_mask"].transpose(-3, -2)} if "attn_mask" in call else call
