"""Batches that only decode. A GPU provider may pick its kernel by their size, and must give the same bits in each."""

import pytest
import torch

from contract.calls import INF, fetch, launch, packed, paged, random_batch, run, sinks, to_device
from contract.formula import assert_right
from contract.pieces import Pieces

# Each with the most queries of a request.
KINDS = {
    "128": (4, {"heads": (8, 2), "dims": (128, 128)}),
    "64-sinks": (2, {"heads": (14, 2), "dims": (64, 64), "learnable_sink": sinks(14) + 4}),
    "64-short-window": (1, {"heads": (16, 2), "dims": (64, 64), "window_size": (127, 0), "learnable_sink": sinks(16)}),
    "256-window-softcap": (3, {"heads": (5, 1), "dims": (256, 256), "window_size": (1500, 0), "softcap": 3.0}),
    "80-and-40": (1, {"heads": (16, 1), "dims": (80, 40)}),
    "64-rows": (4, {"heads": (16, 1), "dims": (128, 128)}),
    "28-rows-window": (4, {"heads": (7, 1), "dims": (64, 64), "window_size": (3000, 0)}),
    "40-rows-256": (4, {"heads": (10, 1), "dims": (256, 256)}),
}
KEYS = (0, 1, 129, 600, 700, 2049, 4500, 9000)
# hopper has one kernel for few requests, one for up to 256, and one for any number.
CROWDS = (1, 3, 8, 200, 300)


def decodes(gpu, kind, **options):
    queries, own = KINDS[kind]
    lengths = [(queries if index % 2 else 1, keys) for index, keys in enumerate(KEYS)]
    return random_batch(gpu, lengths, causal=True, **own, **options)


def kernel_names(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        launch(call)
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if "harken" in event.name]


@pytest.mark.parametrize(("invariance", "page_size"), [("batch", 16), ("batch", 1), ("token", 24)])
@pytest.mark.parametrize("kind", KINDS)
def test_the_same_bits_in_batches_of_any_size(gpu, kind, invariance, page_size):
    batch = decodes(gpu, kind, invariance=invariance)
    pieces, indices = Pieces(gpu, batch, page_size), list(range(len(KEYS)))
    whole = fetch(*launch(pieces.call))
    assert_right(gpu, batch, whole)
    assert run(gpu, packed(batch, gap=3)).same_bits(whole)
    orders = [[index] * copies for index in indices for copies in CROWDS]
    orders += [indices[::-1] * copies for copies in (1, 2, 12, 25)]
    assert not [(len(order), order[0]) for order in orders if not pieces.agree(pieces.whole(order), whole)]


@pytest.mark.parametrize(
    ("requests", "options", "is_small"),
    [(2, {}, True), (64, {"window_size": (127, 0)}, True), (200, {}, False), (2, {"heads": (64, 1)}, False)],
)
def test_few_decodes_get_hopper_s_small_kernel(gpu, requests, options, is_small):
    batch = random_batch(gpu, [(1, 300)] * requests, causal=True, **options)
    names = kernel_names(to_device(gpu, paged(batch, width=4096) | {"max_seqlen_k": 65_536}))
    assert names
    assert any("small_decode" in name for name in names) == (is_small and gpu.provider == "hopper")


@pytest.mark.parametrize("page_size", [16, 1])
@pytest.mark.parametrize("window", [-1, 1000])
@pytest.mark.parametrize("requests", [3, 140])
def test_a_bad_page_or_length_spoils_its_request_alone(gpu, requests, window, page_size):
    keys = 2500
    lengths = [(2, 40)] * (requests - 2) + [(2, keys), (1, 700)]
    batch = random_batch(gpu, lengths, causal=True, window_size=(window, 0))
    good = to_device(gpu, paged(batch, page_size, v_table=True))
    right = fetch(*launch(good))
    assert_right(gpu, batch, right)
    first_key, bad = 0 if window < 0 else keys - 2 - window, requests - 2
    faults = [
        (table, (bad, key // page_size), value)
        for table, value in (("block_table", -1), ("v_block_table", len(good["v"])))
        for key in (first_key, keys - 600, keys - 1)
    ]
    for argument, place, value in [*faults, ("seqused_k", bad, -1), ("seqused_k", bad, 2**20)]:
        call = good | {argument: good[argument].clone(), "out": torch.ones_like(good["out"])}
        call[argument][place] = value
        result, rows = fetch(*launch(call)), batch.q_rows(bad)
        assert all(values.isnan().all() for values in result.rows(rows)), (argument, place)
        for others in (slice(rows.start), slice(rows.stop, None)):
            assert result.rows(others).same_bits(right.rows(others)), (argument, place)


@pytest.mark.parametrize("window", [-1, 700])
def test_a_graph_follows_lengths_that_change_how_the_work_is_shared(gpu, window):
    def step(lengths, seed):
        batch = random_batch(gpu, lengths, heads=(16, 8), seed=seed, causal=True, window_size=(window, 0))
        return batch, paged(batch, padding=80 - len(batch.q), width=512, pages=1400) | {"max_seqlen_q": 1}

    call = to_device(gpu, step([(1, 5)] * 4, seed=0)[1])
    launch(call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = launch(call)
    steps = [
        [(1, 8192), (1, 3), (1, 8000), (1, 5000)],
        [(0, 0)] * 4,
        [(1, 2000), (0, 0), (0, 0), (0, 0)],
        [(1, 600)] * 4,
        [(20, 3000), (1, 0), (9, 1500), (1, 4000)],  # More queries than the hint says,
        [(1, 900), (70, 2500), (1, 30), (0, 9)],  # and a prefill.
        [(1, 5000)] * 4,
    ]
    for seed, lengths in enumerate(steps):
        batch, values = step(lengths, seed)
        for name, value in values.items():
            if isinstance(value, torch.Tensor):
                call[name].copy_(value)
        graph.replay()
        result = fetch(out, lse)
        assert_right(gpu, batch, result)
        assert result.same_bits(run(gpu, values | {"max_seqlen_q": 80})), lengths


@pytest.mark.parametrize("queries", [20, 150])
def test_an_infinite_value_spoils_the_same_rows_under_a_wrong_hint(gpu, queries):
    batch = random_batch(gpu, [(queries, 260)], causal=True)
    batch.v[-1] = INF
    right, hinted = (run(gpu, paged(batch) | {"max_seqlen_q": hint}) for hint in (queries, 1))
    assert not right.out.isfinite().all()
    assert torch.equal(right.out.isfinite(), hinted.out.isfinite())
