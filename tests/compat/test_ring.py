"""The real ring-flash-attn on two gloo processes, against one process."""

import sys
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks

from compat.plain import assert_near, expected, inputs

RANKS, TOKENS, STARTS = 2, 96, [0, 8, 60, 96]


def import_ring():
    """Version 0.1.8 needs two things that have nothing to do with attention, and that its other dependencies lost."""
    if not hasattr(torch.jit, "script"):
        torch.jit.script = lambda function: function
    sys.modules["ring_flash_attn.adapters"] = Mock()  # Its patch for transformers 4.
    import ring_flash_attn

    return ring_flash_attn


def contiguous(tokens):
    return tokens.chunk(RANKS)[dist.get_rank()]


def zigzag(tokens):
    pieces = tokens.chunk(2 * RANKS)
    return torch.cat([pieces[dist.get_rank()], pieces[-1 - dist.get_rank()]])


def striped(tokens):
    return tokens[dist.get_rank() :: RANKS]


def compare(attend, own, starts=None, causal=True):
    """`own` are this rank's tokens."""
    torch.manual_seed(0)
    shape = (2, TOKENS) if starts is None else (TOKENS,)
    whole = inputs(shape, shape)
    out, _, *gradients = expected(*whole, starts, starts, causal=causal)
    *shards, dout = (x.index_select(-3, own).requires_grad_() for x in whole)
    found = attend(*shards, causal=causal)
    want = [x.index_select(-3, own) for x in (out, *gradients)]
    assert_near([found, *torch.autograd.grad(found, shards, dout)], want)


def on_each_rank(rank, size):
    ring = import_ring()
    assert sys.modules["flash_attn"].HARKEN_STAND_IN
    tokens, starts = torch.arange(TOKENS), torch.tensor(STARTS, dtype=torch.int32)
    compare(ring.ring_flash_attn_func, contiguous(tokens), causal=False)
    compare(ring.ring_flash_attn_func, contiguous(tokens))
    compare(ring.zigzag_ring_flash_attn_func, zigzag(tokens))
    compare(ring.stripe_flash_attn_func, striped(tokens))
    for attend, cut in (
        (ring.ring_flash_attn_varlen_func, contiguous),
        (ring.zigzag_ring_flash_attn_varlen_func, zigzag),
    ):
        own = torch.cat([cut(tokens[start:end]) for start, end in pairwise(STARTS)])
        compare(partial(attend, cu_seqlens=starts // size, max_seqlen=int(starts.diff().max()) // size), own, STARTS)
    *lengths, keys = ring.llama3_flash_attn_prepare_cu_seqlens(starts, True, rank, size)

    def gathered(q, k, v, causal):
        return ring.llama3_flash_attn_varlen_func(q, k, v, *lengths, 1, keys, causal=causal)

    compare(gathered, contiguous(tokens), STARTS)


@pytest.mark.skipif(find_spec("ring_flash_attn") is None, reason="ring-flash-attn is not installed")
def test_output_and_gradients_match_one_process(flash_attn):
    on_ranks(on_each_rank, RANKS)
