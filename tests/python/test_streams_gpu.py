"""Streams, threads and graphs that come and go, on a GPU."""

import ctypes
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import torch

import harken
from harken._workspace import PER_THREAD_STREAM

HAS_GPU = any(provider.available for provider in harken.providers() if provider.name in ("hopper", "ampere"))
pytestmark = pytest.mark.skipif(not (HAS_GPU and torch.cuda.is_available()), reason="needs a tensor-core provider")
MIB = 2**20


class Decode:
    """So few queries and so many keys that they are split, and the control block and the workspace are in use."""

    def __init__(self, seed=0, repeats=1):
        options = {"device": "cuda", "dtype": torch.bfloat16, "generator": torch.Generator("cuda").manual_seed(seed)}
        self.q = torch.randn(2, 1, 8, 128, **options)
        self.k, self.v = torch.randn(2, 2, 20000, 1, 128, **options)
        self.right = harken.flash_attn_with_kvcache(self.q, self.k, self.v)
        self.outs = torch.full((repeats, *self.q.shape), torch.nan, device="cuda", dtype=torch.bfloat16)
        torch.cuda.synchronize()

    def __call__(self):
        for out in self.outs:
            harken.flash_attn_with_kvcache(self.q, self.k, self.v, out=out)

    def is_right(self):
        torch.cuda.synchronize()
        return bool((self.outs == self.right).all())


@pytest.mark.parametrize("handle", [PER_THREAD_STREAM, 0], ids=["per-thread", "default"])
def test_two_threads_on_one_stream_handle(handle):
    decodes, start = [Decode(seed, repeats=500) for seed in range(2)], threading.Barrier(2)

    def work(decode):
        with torch.cuda.stream(torch.cuda.ExternalStream(handle) if handle else torch.cuda.default_stream()):
            start.wait()
            torch.cuda._sleep(10**8)  # Both queues fill up, so that their kernels overlap.
            decode()
            torch.cuda.current_stream().synchronize()

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(work, decodes))
    assert all(decode.is_right() for decode in decodes)
    decodes[0].outs.fill_(torch.nan)
    decodes[0]()
    assert decodes[0].is_right()


def test_a_first_call_after_the_main_thread_has_ended():
    code = """
import threading, torch, harken
x = torch.ones(1, 3000, 1, 64, device="cuda", dtype=torch.bfloat16)
torch.cuda.synchronize()

def late():
    threading.main_thread().join()
    with torch.cuda.stream(torch.cuda.Stream()):
        print(harken.flash_attn_func(x[:, :1], x, x).unique().tolist(), flush=True)

threading.Thread(target=late).start()
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=300) == "[1.0]\n"


def memory_in_use():
    """By PyTorch's tensors, and by all else on the device."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return torch.cuda.memory_allocated(), total - free - torch.cuda.memory_reserved()


def assert_no_growth(repeat, count):
    """The first round fills whatever is bounded, the driver's own pools included."""
    repeat(count)
    before = memory_in_use()
    repeat(count)
    tensors, others = (after - earlier for after, earlier in zip(memory_in_use(), before, strict=True))
    assert tensors <= 2 * MIB  # The allocator may round the kept workspace differently.
    assert others <= 4 * MIB


@contextmanager
def new_stream():
    """PyTorch's own are 32, used in turn."""
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert driver.cuStreamCreate(ctypes.byref(handle), 1) == 0
    try:
        yield torch.cuda.ExternalStream(handle.value)
    finally:
        assert driver.cuStreamDestroy_v2(handle) == 0


def test_hundreds_of_streams_pin_no_memory():
    decode = Decode()

    def use_streams(count):
        for _ in range(count // 50):
            with ExitStack() as alive:
                for stream in [alive.enter_context(new_stream()) for _ in range(50)]:
                    with torch.cuda.stream(stream):
                        decode()
                assert decode.is_right()
                decode()  # Leaves nothing of PyTorch's on a stream that is about to go.
                memory_in_use()

    assert_no_growth(use_streams, 600)


def test_dropped_graphs_pin_no_memory():
    decode, stream = Decode(), torch.cuda.Stream()

    def use_graphs(count):
        for index in range(count):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(stream):
                graph.capture_begin()
                decode()
                graph.capture_end()
            decode.outs.fill_(torch.nan)
            graph.replay()
            assert decode.is_right()
            if index % 50 == 0:
                torch.cuda.empty_cache()

    assert_no_growth(use_graphs, 600)


def test_idle_threads_pin_no_memory():
    decode = Decode()
    with ExitStack() as alive:

        def use_threads(count):
            for _ in range(count):
                alive.enter_context(ThreadPoolExecutor(1)).submit(decode).result()

        assert_no_growth(use_threads, 50)
    assert decode.is_right()
