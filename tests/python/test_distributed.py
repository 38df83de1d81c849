"""Context parallelism on gloo processes, against one process."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from means import HALVES, gradients, inputs, shares_of_bound
from ranks import on_ranks
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import harken
from harken.check.accuracy import EPSILON
from harken.distributed import context_parallel_attention

STARTS = torch.tensor([0, 1, 3, 3, 54, 55, 197, 202], dtype=torch.int32)  # Of 208 rows, so the last 6 are padding.


def compare(group, tokens, dtype, cu_seqlens=None, **options):
    generator = torch.Generator().manual_seed(0)
    q, k, v, dout = (
        torch.randn(*tokens, *shape, generator=generator).to(dtype) for shape in ((4, 24), (2, 24), (2, 16), (4, 16))
    )
    leaves = [x.float().requires_grad_() for x in (q, k, v)]
    whole = {"causal": True, "provider": "reference"} | options
    if cu_seqlens is None:
        want = harken.flash_attn_func(*leaves, **whole)
    else:
        want = harken.flash_attn_varlen_func(*leaves, cu_seqlens, cu_seqlens, None, None, **whole)
    wants = want, *torch.autograd.grad(want, leaves, dout.float())

    def shard(x):
        return x.detach()[..., dist.get_rank(group) :: dist.get_world_size(group), :, :]

    shards = [shard(x).requires_grad_() for x in (q, k, v)]
    out = context_parallel_attention(*shards, cu_seqlens, group=group, **options)
    for got, want in zip((out, *torch.autograd.grad(out, shards, shard(dout))), wants, strict=True):
        assert got.dtype == dtype
        size = max(shard(want).norm(), 0.1 * shard(wants[-1]).norm())
        assert (got - shard(want)).norm() <= EPSILON[str(dtype).removeprefix("torch.")] * size


def with_means(rank, size, dtype):
    whole, rows = inputs(dtype, queries=1024, keys=1024), slice(rank, None, size)
    shards = [x.detach()[:, rows].requires_grad_(x.requires_grad) for x in whole]
    attend = partial(context_parallel_attention, causal=False)
    found = gradients(attend, *shards)
    assert max(shares_of_bound(found, *whole, rows)) <= 1
    with FlopCounterMode(display=False) as counter:
        assert all(map(torch.equal, gradients(attend, *shards), found))
    assert counter.get_total_flops() == 7 * 2 * shards[0].numel() * 1024


def refusals(rank):
    x = torch.ones(6, 1, 8)
    with pytest.raises(harken.InvalidArgument, match=r"q is .*\[5, 1, 8\] on rank 1 but .*\[6, 1, 8\] on rank 0"):
        context_parallel_attention(*[x[rank:]] * 3, torch.tensor([0, 6]))
    with pytest.raises(harken.InvalidArgument, match=r"cu_seqlens\[2\] is 2; expected 3 to"):
        context_parallel_attention(x, x, x, torch.tensor([0, 3, 2, 6]))
    with pytest.raises(harken.InvalidArgument, match="requires_grad is True on rank 1 but False on rank 0"):
        context_parallel_attention(x.clone().requires_grad_(rank == 1), x, x, torch.tensor([0, 6]))
    with pytest.raises(harken.InvalidArgument, match="expected the same tokens"):
        context_parallel_attention(x, x[1:], x[1:], torch.tensor([0, 6]))
    with pytest.raises(harken.InvalidArgument, match="k has dtype float16 but q has dtype float32"):
        context_parallel_attention(x, x.half(), x, torch.tensor([0, 6]))
    with forward_ad.dual_level(), pytest.raises(harken.Unsupported, match=r"^v has a tangent"):
        context_parallel_attention(x, x, forward_ad.make_dual(x, x), torch.tensor([0, 6]))
    with pytest.raises(harken.Unsupported, match=r"transform of torch\.func"):
        torch.vmap(context_parallel_attention)(*[x[None, None]] * 3)


def on_each_rank(rank, size):
    refusals(rank)
    for dtype in (torch.float32, torch.bfloat16):
        compare(None, (2, 72), dtype)
        compare(None, (208,), dtype, STARTS)
    compare(None, (208,), torch.float32, STARTS, causal=False, softcap=2.0, softmax_scale=0.5)
    for dtype in HALVES:
        with_means(rank, size, dtype)
    compare(None, (1, size), torch.float32)
    odd_and_even = [dist.new_group(list(range(first, size, 2))) for first in (0, 1)]
    compare(odd_and_even[rank % 2], (208,), torch.float32, STARTS)


@pytest.mark.parametrize("size", [2, 4])
def test_output_and_gradients_match_one_process(size):
    on_ranks(on_each_rank, size)


def test_it_needs_a_process_group():
    x = torch.ones(1, 4, 1, 8)
    with pytest.raises(harken.InvalidArgument, match="init_process_group"):
        context_parallel_attention(x, x, x)
