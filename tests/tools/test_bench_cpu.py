"""The CPU suites, and the ways in which SDPA does their jobs."""

import csv
from dataclasses import replace

import pytest
import torch

from harken.bench import cases, cpu_sdpa, implementations, selection, timing
from harken.bench.backward import GradientSample
from harken.bench.cases import Case, Sharing
from harken.bench.inputs import Inputs, Sample
from harken.bench.results import Latency, Result, Status, speed_up

CPU = torch.device("cpu")
PROMPTS = Case("prompts", "test", [30, 41, 35], [30, 41, 35], 4, 2, 16, "packed", causal=True)
DECODE = replace(PROMPTS, layout="paged", page_size=4, q_lens=[1, 1, 1])
CASES = {
    "dense": (replace(PROMPTS, layout="dense", q_lens=[30] * 2, k_lens=[30] * 2), 1),
    "dense-chunk": (replace(PROMPTS, layout="dense", q_lens=[9] * 2, k_lens=[30] * 2), 1),
    "causal": (PROMPTS, 2),
    "full": (replace(PROMPTS, causal=False), 2),
    "window": (replace(PROMPTS, window=(7, 0)), 2),
    "too-skewed-to-pad": (replace(PROMPTS, q_lens=[2, 50, 3], k_lens=[2, 50, 3]), 1),
    "decode": (DECODE, 4),
    "decode-window": (replace(DECODE, window=(7, 0)), 4),
    "one-decode": (replace(DECODE, q_lens=[1], k_lens=[33]), 2),
    "mixed": (replace(DECODE, q_lens=[20, 30, 25]), 4),
}


@pytest.mark.parametrize("dtype", cases.ELEMENT_BYTES)
@pytest.mark.parametrize(("case", "count"), CASES.values(), ids=CASES)
def test_every_way_gives_the_right_result(case, count, dtype):
    inputs = Inputs(replace(case, dtype=dtype), CPU)
    ways, sample = list(cpu_sdpa.ways(inputs)), Sample(inputs)
    assert len(ways) == count
    for way in [*ways, *cpu_sdpa.ways(inputs, reads_pages=False)]:
        sample.check(way())


@pytest.mark.parametrize("name", ["dense", "dense-chunk", "causal", "full", "window"])
def test_every_way_gives_the_right_gradients(name):
    case, count = CASES[name]
    inputs = Inputs(replace(case, backward=True), CPU)
    ways, sample = list(cpu_sdpa.ways(inputs)), GradientSample(inputs)
    assert len(ways) == count
    for way in ways:
        sample.check(way())


def test_only_the_unpaged_peer_is_spared_the_pages():
    inputs = Inputs(DECODE, CPU)
    ways, unpaged = list(cpu_sdpa.ways(inputs)), cpu_sdpa.fastest_unpaged(inputs)
    inputs.v_pages.zero_()
    assert not any(way().any() for way in ways)
    assert unpaged().any()
    assert list(implementations.load([], [], CPU)[0]) == ["harken", "sdpa"]
    assert list(implementations.load(["sdpa_unpaged"], [], CPU)[0]) == ["sdpa_unpaged"]


def test_the_fastest_way_wins_despite_a_slow_start(monkeypatch):
    trials = {"steady": iter([2] * 5), "warming": iter([9, 2.5, 1, 1, 1]), "slow": iter([9, 9])}
    monkeypatch.setattr(cpu_sdpa, "ways", lambda _: trials)
    monkeypatch.setattr(cpu_sdpa, "_seconds", lambda name: next(trials[name]))
    assert cpu_sdpa.fastest(None) == "warming"


def test_cpu_suites_come_in_every_type_and_decode_caches_are_large():
    selected = selection.select(["cpu-decode"], [], False)
    assert list(selected) == ["cpu-decode-float32", "cpu-decode-bfloat16", "cpu-decode-float16"]
    for wide, narrow, _ in zip(*selected.values(), strict=True):
        assert wide.bytes == 2 * narrow.bytes > 200 << 20


def test_a_run_picks_types_and_cases(harken_command, monkeypatch):
    monkeypatch.setattr(timing, "FLUSH_BYTES", 1 << 20)
    monkeypatch.setattr(timing, "REST_SECONDS", 0.0)
    monkeypatch.setattr(timing.Clock, "measure_peak", lambda _: timing.Peak(1e15, 1e13))
    shapes = ["--shape=1,2,48,48,16", "--shape=1,3,48,48,16"]
    run = harken_command("bench", "--device=cpu", *shapes, "--case=h3", "--dtype=float32,float16", "--csv=out.csv")
    assert run.status == 0, run.out
    with open("out.csv", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["implementation"] == "harken"]
    assert [row["case"] for row in rows] == ["b1-h3-q48-k48-d16-float32", "b1-h3-q48-k48-d16-float16"]
    for row, size in zip(rows, (4, 2), strict=True):
        assert float(row["read_share"]) == pytest.approx(
            4 * 3 * 48 * 16 * size / float(row["latency_us"]) / 1e7, rel=1e-4
        )


def test_variants_of_harken_get_other_arguments_and_the_same_answer():
    inputs = Inputs(DECODE, CPU)
    names = [name for name in implementations.VARIANTS if name not in ("harken_wide", "harken_unshared")]
    variants = implementations.load(names, [], CPU)[0]
    calls = {name.removeprefix("harken_"): prepare(inputs) for name, prepare in variants.items()}
    for call in calls.values():
        Sample(inputs).check(call())
    assert calls["token"].keywords["invariance"] == "token"
    assert calls["page_1"].args[1].shape == (sum(DECODE.k_lens), 1, 2, 16)
    assert calls["head_major"].args[1].transpose(1, 2).is_contiguous()
    assert calls["large_hints"].args[-2:] == (131_072, 131_072)
    assert calls["large_hints"].keywords["block_table"].shape == (3, 131_072 // 4)


@pytest.mark.parametrize("q_dtype", ["", "fp8"])
def test_fp8_cases_and_their_wide_variant_have_one_answer(q_dtype):
    inputs = Inputs(replace(DECODE, kv_dtype="fp8", q_dtype=q_dtype), CPU)
    calls = [prepare(inputs) for prepare in implementations.load(["harken", "harken_wide"], [], CPU)[0].values()]
    for call in calls:
        Sample(inputs).check(call())
    assert [[x.itemsize for x in call.args[:3]] for call in calls] == [[1 if q_dtype else 2, 1, 1], [2, 2, 2]]


@pytest.mark.parametrize("name", ["harken", "harken_unshared", "harken_page_1"])
def test_runs_of_requests_share_their_first_pages(name):
    inputs = Inputs(replace(DECODE, sharing=Sharing(2, 24)), CPU)
    call = implementations.LOADERS[name]()(inputs)
    Sample(inputs).check(call())
    assert call.keywords["share_prefixes"] == (name != "harken_unshared")
    table, pages = call.keywords["block_table"], 24 if name == "harken_page_1" else 6
    assert (table[0] == table[1]).cumprod(0).sum() == pages
    assert not (table[0, :pages] == table[2, :pages]).any()


@pytest.mark.parametrize(("window", "keys"), [((-1, -1), 106 - 24), ((19, 0), 60 - 3)])
def test_shared_keys_count_once(window, keys):
    assert replace(DECODE, sharing=Sharing(2, 24), window=window).bytes == 2 * (3 * 4 + keys * 2) * 16 * 2


def test_a_variant_is_no_peer():
    seconds = {"harken": 2.0, "harken_token": 1.0, "sdpa": 8.0, "harken_fork:attention": 6.0}
    results = [Result(DECODE, name, Status.OK, Latency(time)) for name, time in seconds.items()]
    assert speed_up(results[0], results) == 3
