"""`harken bench --host-time`: how long a small eager call keeps the calling thread."""

import timeit
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import harken
from harken.bench.cases import Case
from harken.bench.inputs import Inputs, Sample, WrongOutputError
from harken.bench.timing import Clock
from harken.terminal import open_console, plain_table

BATCHES = 200
CALLS_IN_A_BATCH = 20  # So few that a GPU's launch queue never fills, which would make the host wait.
PAGE_SIZE = 16

# A GPU's decode is long enough for split-KV, so that it needs a workspace. On the CPU the calling thread also does the
# arithmetic, so there is as little of it as can be.
GPU_PREFILL = Case("prefill", "host", [16, 16], [64, 64], heads_q=8, heads_kv=2, head_dim=128, causal=True)
GPU_DECODE = replace(GPU_PREFILL, name="decode", q_lens=[1, 1], k_lens=[3000, 700])
CPU_CASE = Case("tiny", "host", [1, 1], [2, 2], heads_q=1, heads_kv=1, head_dim=16, causal=True)

EagerCall = partial[Any]


def _varlen(inputs: Inputs, k: torch.Tensor, v: torch.Tensor, **pages: Any) -> EagerCall:
    lengths = inputs.cu_seqlens_q, inputs.cu_seqlens_k, inputs.max_q, inputs.max_k
    return partial(harken.flash_attn_varlen_func, inputs.q, k, v, *lengths, causal=True, **pages)


def _cache_read(inputs: Inputs) -> EagerCall:
    return partial(
        harken.flash_attn_with_kvcache,
        inputs.q[:, None],
        inputs.k_pages,
        inputs.v_pages,
        cache_seqlens=inputs.seqused_k,
        block_table=inputs.block_table,
        causal=True,
    )


def _cache_append(inputs: Inputs) -> EagerCall:
    """Takes each sequence's last key and value out of the cache, so that only a call that stores them is right."""
    lengths = inputs.seqused_k - 1
    slots = inputs.block_table.gather(1, lengths.long()[:, None] // PAGE_SIZE), lengths[:, None] % PAGE_SIZE
    k, v = inputs.k_pages[slots], inputs.v_pages[slots]
    inputs.k_pages[slots] = inputs.v_pages[slots] = torch.nan
    return partial(_cache_read(inputs), k=k, v=v, cache_seqlens=lengths)


def _cache_append_with_rope(inputs: Inputs) -> EagerCall:
    """A rotation by zero takes as long as any other, and leaves the expected result as it is."""
    angles = inputs.q.new_zeros(inputs.max_k, inputs.case.head_dim // 2)
    return partial(_cache_append(inputs), rotary_cos=angles.cos(), rotary_sin=angles.sin())


def _calls(device: torch.device) -> Iterator[tuple[str, Inputs, EagerCall]]:
    prefill, decode = (CPU_CASE, CPU_CASE) if device.type == "cpu" else (GPU_PREFILL, GPU_DECODE)

    inputs = Inputs(prefill, device)
    yield "dense", inputs, partial(harken.flash_attn_func, inputs.q, inputs.k, inputs.v, causal=True)
    inputs = Inputs(replace(prefill, layout="packed"), device)
    yield "packed", inputs, _varlen(inputs, inputs.k, inputs.v)
    inputs = Inputs(replace(decode, layout="paged", page_size=PAGE_SIZE), device)
    yield "paged", inputs, _varlen(inputs, inputs.k_pages, inputs.v_pages, block_table=inputs.block_table)
    yield "cache read", inputs, _cache_read(inputs)
    yield "cache append", inputs, _cache_append(inputs)
    yield "cache append with RoPE", inputs, _cache_append_with_rope(inputs)


def _least_seconds(call: EagerCall, device: torch.device) -> float:
    """The quickest batch is the one that nothing else on the machine disturbed."""
    drain: Callable[[], None] = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    return min(timeit.repeat(call, setup=drain, number=CALLS_IN_A_BATCH, repeat=BATCHES)) / CALLS_IN_A_BATCH


def run(clock: Clock) -> bool:
    """Whether every call gave the right result. One that did not is not timed."""
    console = open_console()
    console.print(f"{clock.name}; harken {harken.__version__}, PyTorch {torch.__version__}")
    table = plain_table("call", "provider", "host µs", numbers={2})
    faults = []
    for name, inputs, call in _calls(clock.device):
        provider = harken.explain(call.func, *call.args, **call.keywords).provider
        try:
            Sample(inputs).check(call().view_as(inputs.q))
        except WrongOutputError as error:
            table.add_row(name, provider, "wrong")
            faults.append(f"{name}: {error}")
        else:
            table.add_row(name, provider, f"{_least_seconds(call, clock.device) * 1e6:.1f}")
    console.print(table)
    for fault in faults:
        console.print(fault)
    return not faults
