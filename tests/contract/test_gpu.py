"""Streams, graphs and memory. Collected only where a GPU provider is available."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch

import harken
from contract.caches import CACHES, appending, contiguous_cache, paged_cache, rotary_tables, run_cached, same_caches
from contract.calls import MIXED, NAN, dense, fetch, function_for, launch, packed, paged, random_batch, run, to_device
from contract.faults import CACHE_FAULTS, FAULTS
from contract.formula import assert_right, check
from contract.fp8 import fp8_batch
from contract.masks import heads_first, sharing_lists, with_blocks, with_mask, with_ranges, with_rows

NATIVE = ("hopper", "ampere", "portable")
BUSY_CYCLES = 400_000_000  # About 0.2 s.
BUSY_BATCH = [(200, 600)] * 40  # More work items than multiprocessors, so that the shared counter is in use.
SPLIT_BATCH = [(1, 3000), (1, 700)]  # So few that their keys are split, and the workspace is in use.


def capture(call, times=1, **graph_options):
    """A graph of a call that has run before, as PyTorch asks."""
    graph = torch.cuda.CUDAGraph(**graph_options)
    with torch.cuda.graph(graph):
        for _ in range(times):
            function_for(call)(**call)
    return graph


def count_nodes(graph):
    nodes = ctypes.c_size_t()
    driver = ctypes.CDLL("libcuda.so.1")
    assert driver.cuGraphGetNodes(ctypes.c_void_p(graph.raw_cuda_graph()), None, ctypes.byref(nodes)) == 0
    return nodes.value


def refill(call, values):
    for name, value in values.items():
        if isinstance(value, torch.Tensor):
            call[name].copy_(value)


def decode_step(batch):
    tables = rotary_tables(int(batch.k_lens.max()), batch.q.shape[2] // 2, batch.q.dtype)
    return appending(paged_cache(batch), 1) | tables


def test_float32_is_refused_by_name_or_goes_to_portable(gpu):
    call = to_device(gpu, packed(random_batch(replace(gpu, dtype=torch.float32)))) | {"provider": None}
    explanation = harken.explain(harken.flash_attn_varlen_func, **call)
    assert explanation.provider == "portable" or "portable" not in [provider.name for provider in harken.providers()]
    assert gpu.provider == "portable" or "float32" in explanation.refusals[gpu.provider]


def test_a_gpu_call_finds_the_best_provider_by_itself(gpu):
    call = to_device(gpu, packed(random_batch(replace(gpu, dtype=torch.bfloat16)))) | {"provider": None}
    best = next(provider.name for provider in harken.providers() if provider.available and provider.name in NATIVE)
    assert harken.explain(harken.flash_attn_varlen_func, **call).provider == best
    assert "cuda:0" in [device.name for device in harken.devices()]


def test_tensors_on_two_devices_are_refused(gpu):
    call = to_device(gpu, packed(random_batch(gpu)))
    with pytest.raises(harken.InvalidArgument, match="cu_seqlens_q is on cpu but q is on cuda:0"):
        launch(call | {"cu_seqlens_q": call["cu_seqlens_q"].cpu()})


@pytest.mark.parametrize("queries", [1, 64])
def test_a_graph_follows_masks_that_change_in_place(gpu, queries):
    def step(seed):
        batch = random_batch(gpu, [(130, 600)] * 2)
        batch = with_blocks(with_mask(with_ranges(batch), 600, torch.bool), 64, 9, queries=queries)
        batch = with_rows(batch, **{name: rows.roll(130 * seed, 0) for name, rows in batch.beside_q.items()})
        batch.beside_q["attn_mask"][..., 256 * seed : 256 * (seed + 1)] = False
        return batch, sharing_lists(heads_first(dense(batch)), queries)

    call = to_device(gpu, step(0)[1])
    launch(call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = launch(call)
    for batch, values in map(step, (1, 0)):
        refill(call, values)
        graph.replay()
        assert_right(gpu, batch, fetch(out, lse))


@pytest.mark.smoke
@pytest.mark.parametrize("fault", FAULTS)
def test_bad_values_give_nan_in_their_sequence_alone(gpu, fault):
    gpu = replace(gpu, formula_on_cpu=True)
    batch, good, bad = FAULTS[fault].plant(gpu)
    bad["out"] = torch.ones_like(bad["out"])
    result = run(gpu, bad)
    right = check(gpu, batch, good)
    for sequence in range(len(batch.q_lens)):
        rows = batch.q_rows(sequence)
        if sequence == FAULTS[fault].sequence:
            assert result.out[rows].isnan().all()
            assert result.lse[rows].isnan().all()
        else:
            assert result.rows(rows).same_bits(right.rows(rows)), sequence


@pytest.mark.smoke
@pytest.mark.parametrize("last", [0, 30])
def test_decreasing_queries_give_nan_in_the_rows_stepped_over(gpu, last):
    call = packed(random_batch(gpu, [(20, 30), (20, 30), (0, 30)]))
    call["cu_seqlens_q"][-1] = last
    result = run(gpu, call)
    assert result.out[:last].isfinite().all()
    assert result.out[last:40].isnan().all()


def test_a_split_decode_that_is_stepped_over_gives_nan(gpu):
    call = packed(random_batch(gpu, [(1, 20_000), (0, 30)], heads=(32, 4)))
    call["cu_seqlens_q"][-1] = 0
    assert run(gpu, call).out.isnan().all()


@pytest.mark.smoke
@pytest.mark.parametrize("fault", CACHE_FAULTS)
def test_bad_values_store_nothing_of_their_sequence(gpu, fault):
    _, good, bad = FAULTS[fault].plant(gpu)
    lengths = good["cache_seqlens"].clone()
    lengths[FAULTS[fault].sequence] = -1
    assert same_caches(run_cached(gpu, bad)[1], run_cached(gpu, good | {"cache_seqlens": lengths})[1])


def test_a_call_runs_on_the_current_stream_and_never_waits(gpu):
    batch = random_batch(gpu, causal=True)
    call = to_device(gpu, paged(batch) | {"max_seqlen_q": torch.tensor(140), "max_seqlen_k": torch.tensor(290)})
    q = call["q"].clone()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        launch(call)  # Loading a kernel may wait.
        call["q"].fill_(NAN)
        torch.cuda._sleep(BUSY_CYCLES)
        slept = torch.cuda.current_stream().record_event()
        call["q"].copy_(q)
        result = launch(call)
        assert not slept.query()
        assert_right(gpu, batch, fetch(*result))


def test_cache_operations_run_on_the_current_stream_and_never_wait(gpu):
    """Each needs the one before it: the keys of a prefix are scattered, one is appended, and the result is merged."""
    batch = random_batch(gpu, [(1, 40)])
    call = to_device(gpu, appending(contiguous_cache(batch), 1))
    prefix = [call[name][0, :39].clone() for name in CACHES]
    slots, no_keys = torch.arange(39, device="cuda"), torch.full((1, 4, 1), -torch.inf, device="cuda")

    def step():
        harken.reshape_and_cache_flash(*prefix, call["k_cache"], call["v_cache"], slots)
        out, lse = launch(call)
        return harken.merge_attn_states(out, lse, out, no_keys)

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()  # Loading a kernel may wait.
        call["out"].fill_(NAN)
        torch.cuda._sleep(BUSY_CYCLES)
        slept = torch.cuda.current_stream().record_event()
        call["k_cache"].fill_(NAN)
        result = step()
        assert not slept.query()
        assert_right(gpu, batch, fetch(*result))


@pytest.mark.parametrize("page_size", [16, 3])
def test_a_graph_replays_after_lengths_and_tables_change(gpu, page_size):
    def step(lengths, seed):
        batch = random_batch(gpu, lengths, seed=seed, causal=True)
        return batch, paged(batch, page_size, padding=400 - len(batch.q), width=480 // page_size, pages=1200)

    call = to_device(gpu, step(MIXED, seed=0)[1])
    launch(call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = launch(call)
    for seed, lengths in enumerate([MIXED[::-1], [(0, 0)] * 7, [(57, 480)] * 7, [(1, 0)] * 6 + [(394, 400)]]):
        batch, values = step(lengths, seed)
        refill(call, values)
        graph.replay()
        assert_right(gpu, batch, fetch(out, lse))


@pytest.mark.parametrize("lengths", [BUSY_BATCH, SPLIT_BATCH], ids=["prefill", "decode"])
def test_a_graph_follows_fp8_descales(gpu, lengths):
    batch = fp8_batch(gpu, "e4m3", lengths, dims=(128, 128), varied=True, causal=True)
    call = to_device(gpu, paged(batch))
    launch(call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = launch(call)
    batch.options |= {name: batch.options[name].flip(0) for name in ("k_descale", "v_descale")}
    refill(call, batch.options)
    graph.replay()
    assert_right(gpu, batch, fetch(out, lse))


@pytest.mark.parametrize("rotary", [False, True], ids=["plain", "rotary"])
def test_a_graph_of_a_cache_call_follows_lengths_from_padding_to_the_capacity(gpu, rotary):
    capacity = 4096
    tables = rotary_tables(capacity, 32, gpu.dtype) if rotary else {}

    def step(lengths, seed):
        batch = random_batch(gpu, [(1, length) for length in lengths], seed=seed)
        return batch, appending(paged_cache(batch, width=capacity // 16, pages=800), 1) | tables

    call = to_device(gpu, step([5, 9, 40], seed=0)[1])
    launch(call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = launch(call)
    for seed, lengths in enumerate([[capacity] * 3, [0, 0, 0], [1, 3000, 0], [700, 17, capacity]]):
        batch, values = step(lengths, seed)
        refill(call, values)
        graph.replay()
        eager, caches = run_cached(gpu, values)
        assert fetch(out, lse).same_bits(eager)
        assert same_caches(call, caches)
        if not rotary:
            assert_right(gpu, batch, eager)


@pytest.mark.parametrize(("layout", "kernels"), [(paged, 1), (paged_cache, 1), (decode_step, 2)])
def test_a_graph_holds_each_call_s_kernels_and_nothing_else(gpu, layout, kernels):
    call = to_device(gpu, layout(random_batch(gpu, SPLIT_BATCH)))
    launch(call)
    planning_and_combining = 2 * (gpu.provider == "portable")
    assert count_nodes(capture(call, times=3, keep_graph=True)) == 3 * (kernels + planning_and_combining)


@pytest.mark.parametrize(
    ("keys", "heads", "dim", "rule", "is_short"),
    [
        (700, (4, 2), 64, {}, True),
        (300, (4, 2), 128, {}, True),
        (1500, (4, 2), 64, {}, False),
        (700, (4, 2), 64, {"key_ranges": torch.tensor([5, 600]).repeat(2, 190, 1)}, True),
        (700, (4, 2), 64, {"attn_mask": torch.arange(700) < 600}, True),
        (1500, (4, 2), 64, {"attn_mask": torch.ones(190, 1500)}, True),
        (700, (6, 2), 64, {}, True),
        (700, (64, 64), 40, {}, False),
    ],
)
def test_dense_calls_with_few_keys_get_hopper_s_short_kernel(gpu, keys, heads, dim, rule, is_short):
    call = to_device(gpu, dense(random_batch(gpu, [(190, keys)] * 2, heads, (dim, dim))) | rule)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        launch(call)
        torch.cuda.synchronize()
    kernels = [event.name for event in profile.events() if "harken" in event.name]
    assert kernels
    assert any("forward_short" in name for name in kernels) == (is_short and gpu.provider == "hopper")


def test_empty_inputs_launch_nothing(gpu):
    batch = random_batch(gpu, [(0, 700)] * 2)
    calls = [to_device(gpu, layout(batch)) for layout in (dense, packed, paged, paged_cache)]
    calls.append(to_device(gpu, appending(contiguous_cache(random_batch(gpu, [])), 1) | rotary_tables(4, 8, gpu.dtype)))
    k, pool, table = calls[1]["k"], calls[2]["k"], calls[2]["block_table"]
    marker = torch.zeros(1, device="cuda")
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        marker.fill_(1)  # PyTorch warns of an empty graph.
        for call in calls:
            state = launch(call)
            harken.merge_attn_states(*state, *state)
        harken.reshape_and_cache_flash(k, k, pool, pool, table[0, :0])
    assert count_nodes(graph) == 1


@pytest.mark.parametrize("own_streams", [False, True], ids=["one-stream", "own-streams"])
def test_threads_share_no_workspace(gpu, own_streams):
    """Their turned queries differ, and wait in the workspace between a call's two kernels."""
    steps = [decode_step(random_batch(gpu, SPLIT_BATCH, seed=seed)) for seed in range(4)]
    wanted = [run(gpu, step).out for step in steps]

    def repeat(step, want):
        with torch.cuda.stream(torch.cuda.Stream()) if own_streams else nullcontext():
            call = to_device(gpu, step | {"out": None})
            outs = [harken.flash_attn_with_kvcache(**call) for _ in range(300)]
            return bool((torch.stack(outs).flatten(1, 2).cpu() == want).all())

    with ThreadPoolExecutor(len(steps)) as pool:
        assert all(pool.map(repeat, steps, wanted))


@pytest.mark.parametrize("lengths", [BUSY_BATCH, SPLIT_BATCH], ids=["prefill", "decode"])
def test_two_graphs_and_eager_calls_run_at_once(gpu, lengths):
    batches = [random_batch(gpu, lengths, seed=seed, causal=True) for seed in range(3)]
    rights = [check(gpu, batch).out.cuda() for batch in batches]
    calls = [to_device(gpu, packed(batch)) for batch in batches]
    jobs = [capture(calls[0]).replay, capture(calls[1]).replay, lambda: launch(calls[2])]
    streams = [torch.cuda.Stream() for _ in jobs]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(BUSY_CYCLES // 10)  # The host gets ahead, so that even short kernels overlap.
    misses = []
    for _ in range(30):
        for call, right, job, stream in zip(calls, rights, jobs, streams, strict=True):
            with torch.cuda.stream(stream):
                call["out"].fill_(NAN)
                job()
                misses.append((call["out"] != right).any())
    torch.cuda.synchronize()
    assert not torch.stack(misses).any()


def test_another_framework_s_tensors(gpu):
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack_device__ = tensor.__dlpack_device__
            self.tensor = tensor

        def __dlpack__(self, **request):
            assert request["stream"] == 1
            return self.tensor.__dlpack__(**request)

    batch = random_batch(gpu, causal=True)
    call = to_device(gpu, paged(batch))
    harken.flash_attn_varlen_func(**call | {name: Foreign(call[name]) for name in ("q", "k", "v", "out")})
    assert torch.equal(call["out"].cpu(), check(gpu, batch).out)


@pytest.mark.parametrize("page_size", [16, 3, None], ids=["pages-of-16", "pages-of-3", "packed"])
def test_keys_more_than_2_to_the_32_elements_into_their_pool(gpu, page_size):
    batch = random_batch(gpu, causal=True)
    call = to_device(gpu, paged(batch, page_size) if page_size else packed(batch))
    kv = torch.stack([call["k"], call["v"]], dim=1)
    skipped = 2**32 // kv[0].numel() + 1
    pool = kv.new_full((skipped + len(kv), *kv.shape[1:]), NAN)
    pool[skipped:] = kv
    call["block_table" if page_size else "cu_seqlens_k"] += skipped
    result = fetch(*launch(call | {"k": pool[:, 0], "v": pool[:, 1]}))
    del pool
    torch.cuda.empty_cache()
    assert_right(gpu, batch, result)


def test_storing_more_than_2_to_the_32_elements_into_a_pool(gpu):
    batch = random_batch(gpu, [(1, 40), (1, 17)])
    filled = paged_cache(batch)
    call = to_device(gpu, appending(filled, 1))
    kv = torch.stack([call[name] for name in CACHES], dim=1)
    skipped = 2**32 // kv[0].numel() + 1
    pool = kv.new_empty(skipped + len(kv), *kv.shape[1:])
    pool[skipped:] = kv
    launch(call | {"k_cache": pool[:, 0], "v_cache": pool[:, 1], "block_table": call["block_table"] + skipped})
    assert same_caches({"k_cache": pool[skipped:, 0], "v_cache": pool[skipped:, 1]}, filled)

    # With rows of one element, the numbers of the slots pass 2^31 too.
    pairs = pool.view(-1, 16, 2, 1, 1)
    rows = torch.tensor([3, 5], dtype=gpu.dtype, device="cuda").view(2, 1, 1, 1)
    last_slot = torch.tensor([len(pairs) * 16 - 1], device="cuda")
    harken.reshape_and_cache_flash(*rows, pairs[:, :, 0], pairs[:, :, 1], last_slot)
    assert pairs[-1, -1].flatten().tolist() == [3, 5]
    del pool, pairs
    torch.cuda.empty_cache()


def bytes_allocated_by(function):
    before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
    result = function()
    return torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before, result


def test_memory_grows_neither_with_the_scores_nor_with_the_keys(gpu):
    """The scores of the last call would fill 256 GiB."""
    workspaces = []
    for lengths in [(2**11, 2**11), (1, 2**17), (2**17, 2**17)]:
        batch = random_batch(gpu, [lengths], heads=(8, 1), dims=(16, 16))
        call = to_device(gpu, packed(batch))
        launch(call)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):  # The workspace that was kept is another stream's.
            size, (out, lse) = bytes_allocated_by(partial(launch, call))
        torch.cuda.synchronize()
        workspaces.append(size - lse.nbytes)
    assert 0 < max(workspaces) == workspaces[0] <= 2**26
    last_queries = replace(batch, q=batch.q[-8:], q_lens=torch.tensor([8]))
    assert_right(gpu, last_queries, fetch(out[-8:], lse[:, -8:]))


def test_a_repeated_decode_call_allocates_nothing(gpu):
    step = partial(harken.flash_attn_with_kvcache, **to_device(gpu, decode_step(random_batch(gpu, SPLIT_BATCH))))
    step()
    assert bytes_allocated_by(step)[0] == 0


if torch.cuda.device_count() > 1:

    def test_a_call_runs_on_its_tensors_device_and_leaves_the_current_one(gpu):
        second = replace(gpu, device="cuda:1")
        check(second, random_batch(second))
        assert torch.cuda.current_device() == 0
