"""Control blocks and contexts, with streams and contexts made by the driver. Collected only where tensor cores run."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import torch

import harken
from contract.calls import NAN, packed, random_batch, to_device
from contract.formula import check

SPLIT_BATCH = [(1, 3000), (1, 700)]  # Its chunks count themselves in the control block.
BUSY_CYCLES = 200_000_000
NON_BLOCKING = 1


def driver(name, *arguments):
    assert getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments) == 0, name


def made_by(name, *arguments):
    handle = ctypes.c_void_p()
    driver(name, ctypes.byref(handle), *arguments)
    return handle


@contextmanager
def new_stream():
    """PyTorch's own come from a small pool."""
    handle = made_by("cuStreamCreate", NON_BLOCKING)
    yield torch.cuda.ExternalStream(handle.value)
    driver("cuStreamDestroy_v2", handle)


def prepared(target, lengths=SPLIT_BATCH):
    batch = random_batch(target, lengths)
    call = to_device(target, packed(batch))
    return call, check(target, batch).out.to(target.device)


def free_bytes():
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def test_more_streams_at_once_than_keep_a_control_block(gpu_trainer):
    call, right = prepared(gpu_trainer)
    outs = call["out"].new_full((100, 3, *right.shape), NAN)
    torch.cuda._sleep(BUSY_CYCLES)
    gate = torch.cuda.current_stream().record_event()
    with ExitStack() as streams:
        for own in outs:
            with torch.cuda.stream(streams.enter_context(new_stream())):
                gate.wait()
                for out in own:
                    harken.flash_attn_varlen_func(**call | {"out": out})
        free_bytes()
    assert (outs == right).all()


def test_destroyed_streams_and_graphs_hold_no_memory(gpu_trainer):
    call, right = prepared(gpu_trainer, [(200, 300)] * 2)  # It needs no workspace.

    def use_and_drop(times):
        for _ in range(times):
            with new_stream() as stream, torch.cuda.stream(stream):
                harken.flash_attn_varlen_func(**call)
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin()
                harken.flash_attn_varlen_func(**call)
                graph.capture_end()
                graph.replay()
                stream.synchronize()
        return free_bytes()

    before = use_and_drop(300)  # The first streams and graphs keep their blocks.
    assert before - use_and_drop(600) <= 2**22  # A block for each stream, or each graph, would take 9 MiB.
    assert torch.equal(call["out"], right)


def test_many_graphs_replayed_at_once(gpu_trainer):
    call, right = prepared(gpu_trainer, [(200, 600)] * 20)
    outs = call["out"].new_full((150, *right.shape), NAN)
    graphs = [torch.cuda.CUDAGraph() for _ in outs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for graph, out in zip(graphs, outs, strict=True):
            graph.capture_begin()
            harken.flash_attn_varlen_func(**call | {"out": out})
            graph.capture_end()
    for graph in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
    torch.cuda.synchronize()
    assert (outs == right).all()


def test_first_calls_on_new_streams_while_another_thread_captures(gpu_trainer):
    call, right = prepared(gpu_trainer, [(200, 300)] * 2)  # PyTorch could not allocate a workspace meanwhile.
    captured = call | {"out": call["out"].clone()}

    def call_on(streams):
        for stream in streams:
            with torch.cuda.stream(stream):
                harken.flash_attn_varlen_func(**call)

    graph = torch.cuda.CUDAGraph()
    with ExitStack() as stack, ThreadPoolExecutor(1) as other_thread:
        streams = [stack.enter_context(new_stream()) for _ in range(200)]
        with torch.cuda.graph(graph):
            other_thread.submit(call_on, streams).result()
            harken.flash_attn_varlen_func(**captured)
        graph.replay()
        torch.cuda.synchronize()
    assert torch.equal(call["out"], right)
    assert torch.equal(captured["out"], right)


def test_a_call_leaves_the_thread_its_own_context(gpu_trainer):
    call, right = prepared(gpu_trainer, [(200, 600)] * 20)
    cache = call["k"].new_zeros(2, 1, 4, *call["k"].shape[1:])
    slots = torch.arange(4, device=gpu_trainer.device)

    def in_a_new_context():
        own = made_by("cuCtxCreate_v2", 0, 0)
        harken.flash_attn_varlen_func(**call)
        harken.reshape_and_cache_flash(call["k"], call["v"], *cache, slots)
        current = made_by("cuCtxGetCurrent")
        driver("cuCtxSynchronize")
        driver("cuCtxDestroy_v2", own)
        return current.value == own.value

    for _ in range(2):  # The first context's control blocks end with it.
        call["out"].fill_(NAN)
        torch.cuda.synchronize()
        with ThreadPoolExecutor(1) as new_thread:
            assert new_thread.submit(in_a_new_context).result()
        assert torch.equal(call["out"], right)
