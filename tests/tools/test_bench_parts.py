"""The benchmark's arithmetic, and the paths that its small CPU runs do not reach."""

import csv
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from harken.bench import export, implementations, records, selection, table, timing
from harken.bench.cases import Case
from harken.bench.inputs import Inputs, Sample, WrongOutputError
from harken.bench.measure import judge, measure
from harken.bench.results import Latency, Result, Status, speed_up
from harken.terminal import open_console

CPU = torch.device("cpu")
RAGGED = Case("ragged", "test", [3, 1, 70], [40, 17, 65], 4, 2, 16, "packed", causal=True, window=(20, 0))
LATENT = Case("latent", "test", [2, 1], [40, 17], 4, 1, 24, "paged", 16, causal=True, head_dim_v=16, mla=True)
H100 = timing.Peak(790e12, 3e12)


def test_operations_and_bytes_match_the_records():
    recorded = records.load()
    files = "workloads.json", "models.json"
    workloads = [case for file in files for suite in selection.suites(file).values() for case in suite]
    assert [case.name for case in workloads] == list(recorded)
    for case in workloads:
        assert case.operations / 1e9 == pytest.approx(float(recorded[case.name]["gflop"]), abs=0.006)
        drawn = 1e-3 if case.topk else 0  # The record counts the distinct keys of one random draw.
        assert case.bytes / 1e6 == pytest.approx(float(recorded[case.name]["megabytes"]), abs=0.06, rel=drawn)


def test_keys_left_of_every_window_count_as_no_bytes():
    assert RAGGED.bytes == 2 * (74 * 4 + (23 + 17 + 65) * 2) * 16 * 2


def test_the_default_is_every_forward_suite():
    assert list(selection.select([], [], False)) == ["sweep", "dense", "varlen", "paged-prefill", "decode", "mixed"]


@pytest.mark.parametrize(
    "case", [RAGGED, replace(RAGGED, layout="paged", page_size=16), LATENT, replace(LATENT, topk=5)]
)
def test_the_sample_agrees_with_harken_and_holds_the_first_and_last_rows(case):
    inputs = Inputs(case, CPU)
    out, sample = implementations.LOADERS["harken"]()(inputs)(), Sample(inputs)
    sample.check(out)
    for row in (0, -1):
        spoiled = out.clone()
        spoiled[row, -1] *= 1.1
        with pytest.raises(WrongOutputError, match="times the bound"):
            sample.check(spoiled)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_attention_gets_a_bottom_right_mask(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    inputs = Inputs(replace(RAGGED, layout="dense", q_lens=[30], k_lens=[70]), CPU)
    Sample(inputs).check(implementations.LOADERS["flex_attention"]()(inputs)())


def test_pages_are_shuffled_and_not_shared():
    inputs = Inputs(replace(RAGGED, layout="paged", page_size=4), CPU)
    pages = [
        page for row, k in zip(inputs.block_table.tolist(), RAGGED.k_lens, strict=True) for page in row[: -(-k // 4)]
    ]
    assert pages != sorted(pages) == list(range(len(inputs.k_pages)))


def test_rounds_are_interleaved_and_the_median_of_their_medians_is_taken(monkeypatch):
    monkeypatch.setattr(timing, "FLUSH_BYTES", 4)
    clock, order = timing.Clock(CPU, "test"), []
    medians = iter([5.0, 1.0, 9.0, 2.0, 4.0, 3.0])
    monkeypatch.setattr(clock, "_round", lambda replay: [replay() or next(medians)] * 8 + [99.0])
    latencies = clock.time({name: lambda name=name: order.append(name) for name in "ab"})
    assert order == list("ababab")
    assert (latencies["a"].seconds, latencies["b"].seconds) == (5.0, 2.0)


@pytest.mark.parametrize(
    ("suite", "microseconds", "status"),
    [
        ("dense", 1325, Status.OK),
        ("dense", 1000, Status.IMPOSSIBLE),
        ("mixed", 660, Status.OK),
        ("mixed", 500, Status.IMPOSSIBLE),
    ],
)
def test_the_margin_admits_the_best_kernels_and_no_more(suite, microseconds, status):
    assert judge(selection.suites()[suite][-1], "peer", Latency(microseconds / 1e6), H100).status is status


def test_a_failure_of_harken_fails_the_run_and_a_peers_does_not():
    def broken(inputs):
        raise RuntimeError("out of memory")

    results = measure(RAGGED, {"harken": broken, "peer": broken}, timing.Clock(CPU, "test"), H100)
    assert [(result.status, result.fails_the_run) for result in results] == [
        (Status.FAILED, True),
        (Status.FAILED, False),
    ]


def test_an_absent_peer_is_listed_with_its_reason(monkeypatch):
    monkeypatch.setitem(implementations.LOADERS, "aiter", lambda: __import__("not_installed"))
    present, absent = implementations.load(["sdpa", "aiter"], [], torch.device("cuda"))
    assert list(present) == ["sdpa"]
    assert absent == {"aiter": "ModuleNotFoundError: No module named 'not_installed'"}


def rerun(suite, **slowdowns):
    """Results whose times are multiples of the recorded ones, harken's of FlashAttention-3's."""
    columns, recorded = {"harken": "fa3_us", "cudnn": "cudnn_us", "sdpa": "aten_us"}, records.load()
    return [
        Result(case, name, Status.OK, Latency(slowdown * float(recorded[case.name][columns[name]]) / 1e6, 0.0))
        for case in selection.suites()[suite]
        for name, slowdown in ({"harken": 1.0} | slowdowns).items()
    ]


@pytest.mark.parametrize(
    ("results", "device", "counts", "finding"),
    [
        (rerun("dense", cudnn=1.04, sdpa=0.96), records.RECORDED_ON, True, "cudnn is +4.0%"),
        (rerun("varlen", sdpa=1.0), records.RECORDED_ON, True, "sdpa is +0.0%"),
        (rerun("dense", cudnn=1.06, sdpa=1.0), records.RECORDED_ON, False, "cudnn is +6.0%"),
        (rerun("varlen", sdpa=0.94), records.RECORDED_ON, False, "sdpa is -6.0%"),
        (rerun("dense", sdpa=1.0), records.RECORDED_ON, False, "cudnn was not timed"),
        (rerun("varlen", sdpa=1.0), "NVIDIA H100 PCIe", False, "the records are of an NVIDIA H100 80GB HBM3"),
    ],
)
def test_a_recorded_time_counts_only_in_a_comparable_run(results, device, counts, finding):
    stand_ins = records.stand_ins(results, device)
    last = [result for result in results if result.implementation == "harken"][-1]
    assert stand_ins[-1].latency.seconds == last.latency.seconds
    assert stand_ins[-1].status is (Status.RECORDED if counts else Status.RECORDED_UNUSED)
    assert finding in stand_ins[-1].reason
    assert (speed_up(last, results + stand_ins) == 1.0) == counts


@pytest.mark.parametrize("name", ["harken", "harken_page_1", "harken_head_major"])
def test_a_latent_case_gives_harken_one_pool(name):
    _, k, v, *_ = implementations.LOADERS[name]()(Inputs(LATENT, CPU)).args
    assert (k.data_ptr(), k.stride()) == (v.data_ptr(), v.stride())


def test_the_best_recorded_peer_stands_in_where_none_is_called(capsys):
    suite = [
        result
        for case in selection.select(["mla"], [], False)["mla"]
        for result in (
            Result(case, "harken", Status.OK, Latency(100e-6, 0.0)),
            Result(case, "flash_attn_3", Status.UNSUPPORTED)
            if case.mla
            else Result(case, "flash_attn_3", Status.OK, Latency(1.0)),
        )
    ]
    results = records.completed(suite, records.RECORDED_ON)
    found = {x.case.name: speed_up(x, results) for x in results if x.implementation == "harken"}
    assert [found[name] for name in ("mla-h16-b64", "mla-h16-b4", "mla-h128-q2", "mla-prefill")] == pytest.approx(
        [1.766, 0.343, 3.365, 1e4]
    )
    table.print_suite(open_console(), results)
    assert "no time was recorded (mla-prefill)" in capsys.readouterr().out


def test_a_cascade_by_hand_is_the_best_recorded_peer_for_shared_prefixes():
    cases = selection.select(["shared-prefix"], [], False)["shared-prefix"]
    suite = [Result(case, "harken", Status.OK, Latency(100e-6, 0.0)) for case in cases]
    results = records.completed(suite, records.RECORDED_ON)
    assert [speed_up(result, results) for result in suite] == pytest.approx([1.68, 1.76, 2.12])


def test_text_that_looks_like_a_formula_stays_text(tmp_path):
    export.write_csv(tmp_path / "a.csv", [Result(RAGGED, "=cmd()", Status.FAILED, reason='-1,"2"')], {"device": "@x"})
    [row] = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert (row["implementation"], row["reason"], row["device"]) == ("'=cmd()", '\'-1,"2"', "'@x")


def test_a_failed_write_keeps_the_earlier_file(tmp_path, monkeypatch):
    def full_disk(path, content):
        path.write_text("half")
        raise OSError("No space left on device")

    (tmp_path / "a.csv").write_text("earlier")
    monkeypatch.setattr(Path, "write_bytes", full_disk)
    with pytest.raises(OSError, match="No space"):
        export.write_csv(tmp_path / "a.csv", rerun("varlen"), {})
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.csv", "earlier")]
