"""What the cpu provider promises beyond the contract: its choice of instructions, its threads and its memory."""

import os
import subprocess
import sys

import numpy as np
import pytest
from contract.instruction_sets import instruction_sets
from ml_dtypes import bfloat16, finfo

import harken

pytestmark = pytest.mark.skipif("cpu" not in [p.name for p in harken.providers()], reason="not in this build")

PRELUDE = """
import contextlib, os, resource, time
import harken, numpy

def tensor(length, heads=2):
    return numpy.random.default_rng(0).standard_normal((1, length, heads, 64), "float32")

def busy_threads(call):
    def ticks():
        found = {}
        for name in os.listdir("/proc/self/task"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # A smaller team's spare threads end.
                found[name] = int(open(f"/proc/self/task/{name}/stat").read().split()[13])
        return found

    call()
    before, start = ticks(), time.process_time()
    while time.process_time() < start + 1:
        call()
    return sum(now - before.get(name, 0) >= 5 for name, now in ticks().items())
"""


def run_python(code, first_import="harken", **variables):
    environment = os.environ | {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1"} | variables
    command = [sys.executable, "-c", f"import {first_import}{PRELUDE}{code}"]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, timeout=120, check=True).stdout


def test_it_is_the_default_and_names_the_best_instruction_set():
    x = np.ones((1, 4, 1, 8), np.float32)
    assert harken.explain(harken.flash_attn_func, x, x, x).provider == "cpu"
    assert f"instruction set {instruction_sets()[0]}" in harken.devices()[0].description


@pytest.mark.parametrize("name", instruction_sets())
def test_the_environment_overrides_the_instruction_set(name, monkeypatch):
    monkeypatch.setenv("HARKEN_CPU_ISA", name)
    assert f"instruction set {name}" in harken.devices()[0].description


def test_an_unknown_instruction_set_is_an_error(monkeypatch):
    monkeypatch.setenv("HARKEN_CPU_ISA", "mmx")
    x = np.ones((1, 4, 1, 8), np.float32)
    with pytest.raises(harken.InvalidArgument, match=r'HARKEN_CPU_ISA is "mmx"; expected .*baseline'):
        harken.flash_attn_func(x, x, x)


@pytest.mark.parametrize("queries", [2000, 1], ids=["prefill", "one-long-decode"])
@pytest.mark.parametrize("threads", ["1", "3"])
def test_threads_follow_omp_num_threads(threads, queries):
    code = f"""
q, k = tensor({queries}, 4), tensor({2000 if queries > 1 else 400_000}, 1)
print(busy_threads(lambda: harken.flash_attn_func(q, k, k)))
"""
    assert run_python(code, OMP_NUM_THREADS=threads).strip() == threads


@pytest.mark.parametrize("first", ["harken", "torch"])
def test_threads_follow_pytorch_whichever_loads_first(first):
    code = """
import torch
x = torch.from_numpy(tensor(2000))
for threads in (3, 1, 2):
    torch.set_num_threads(threads)
    print(busy_threads(lambda: harken.flash_attn_func(x, x, x)))
"""
    assert run_python(code, first).split() == ["3", "1", "2"]


def test_a_child_forked_after_a_threaded_call_gets_the_same_bits():
    code = """
x = tensor(1000)
want = harken.flash_attn_func(x, x, x)
assert len(os.listdir("/proc/self/task")) >= 3
if os.fork() == 0:
    os._exit(0 if (harken.flash_attn_func(x, x, x) == want).all() else 1)
print(os.wait()[1])
"""
    assert run_python(code, OMP_NUM_THREADS="3").strip() == "0"


def test_memory_does_not_grow_with_the_lengths():
    code = """
x = tensor(20_000, 1)
out = numpy.ones_like(x)
harken.flash_attn_func(x[:, :2000], x[:, :2000], x[:, :2000], causal=True, out=out[:, :2000])
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
harken.flash_attn_func(x, x, x, causal=True, out=out)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    assert int(run_python(code, OMP_NUM_THREADS="2")) < 2048  # KiB. One band of 384 rows' scores would be 30 MiB.


def test_the_backward_pass_needs_memory_linear_in_the_length():
    code = """
import resource, torch, harken
def step(length):
    x = torch.randn(1, length, 1, 16, requires_grad=True)
    harken.flash_attn_func(x, x, x, dropout_p=0.1, causal=True).sum().backward()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
before = step(2000)
print(step(20_000) - before)
"""
    assert int(run_python(code, OMP_NUM_THREADS="2")) < 32 * 1024  # KiB. A bit for each score would be 48 MiB.


@pytest.mark.parametrize("name", instruction_sets())
def test_values_at_both_ends_of_bfloat16(name, monkeypatch):
    monkeypatch.setenv("HARKEN_CPU_ISA", name)

    def mean(scores, values):
        q, k, v = (np.array(x, bfloat16).reshape(1, -1, 1, 1) for x in ([1], scores, values))
        return harken.flash_attn_func(q, k, v, softmax_scale=1.0).item()

    assert mean([-200] * 128 + [0] * 128, [1e28] * 128 + [2.0**-100] * 128) == 2.0**-100
    largest = float(finfo(bfloat16).max)
    assert mean([0] + [-0.6875] * 63, [largest] * 64) == largest  # These weights round upwards.


@pytest.mark.parametrize("option", ["key_ranges", "window_size"])
def test_requests_that_see_different_parts_of_a_prefix_share_it_with_the_same_bits(option):
    rng = np.random.default_rng(0)
    k, v, q = (rng.standard_normal((*shape, 32), np.float32) for shape in [(190, 16, 2)] * 2 + [(9, 2, 8)])
    table = np.int32([[*range(100), *range(own, own + 10)] for own in range(100, 190, 10)])
    lengths, firsts = 1760 - 17 * np.arange(9), np.array([0, 0, 0, 130, 130, 130, 600, 600, 1599])
    ranges = np.stack([firsts, lengths - firsts[::-1] // 2], 1)[:, None] + np.arange(2)[:, None]
    options = {"key_ranges": ranges, "window_size": (1610, 0)}
    v[2, 0] = np.nan  # Only some requests see it.
    call = {"cache_seqlens": lengths, "block_table": table, option: options[option], "provider": "cpu"}
    shared, apart = (harken.flash_attn_with_kvcache(q, k, v, **call, share_prefixes=x) for x in (True, False))
    assert 0 < np.isnan(apart).mean() < 1
    assert np.array_equal(shared, apart, equal_nan=True)
