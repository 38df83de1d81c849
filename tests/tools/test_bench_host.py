"""`harken bench --host-time`. No test here depends on how long a call takes."""

import re
from functools import partial

import pytest
import torch

import harken
from harken.bench import host, timing

CALLS = ["dense", "packed", "paged", "cache read", "cache append", "cache append with RoPE"]
GPU_IS_SERVED = torch.cuda.is_available() and len(harken.devices()) > 1


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(timing, "FLUSH_BYTES", 1 << 20)
    monkeypatch.setattr(host, "BATCHES", 2)
    stream = torch.cuda.current_stream() if GPU_IS_SERVED else None
    yield
    if stream is not None:  # The command makes a stream of its own the current one.
        torch.cuda.set_stream(stream)


def read_table(out):
    """Each call's provider and time."""
    rows = [re.split(r"\s{2,}", line.strip()) for line in out.splitlines()]
    return {row[0]: row[1:] for row in rows if row[0] in CALLS}


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * GPU_IS_SERVED])
def test_every_call_gets_a_time(harken_command, device):
    run = harken_command("bench", "--host-time", f"--device={device}")
    assert run.status == 0, run.out
    table = read_table(run.out)
    assert list(table) == CALLS
    for provider, microseconds in table.values():
        assert (provider in ("cpu", "reference")) == (device == "cpu")
        assert float(microseconds) > 0


def test_a_time_is_the_quickest_batch_over_its_number_of_calls(harken_command, monkeypatch):
    monkeypatch.setattr(host.timeit, "repeat", lambda *_, number, **__: [number * s for s in (9e-6, 7e-6, 30e-6)])
    monkeypatch.setenv("HARKEN_PROVIDER", "reference")
    run = harken_command("bench", "--host-time", "--device=cpu")
    assert read_table(run.out) == {name: ["reference", "7.0"] for name in CALLS}


def test_a_call_that_stores_nothing_is_wrong_and_gets_no_time(harken_command, monkeypatch):
    def without_storing(inputs):
        return partial(host._cache_append(inputs), k=None, v=None, cache_seqlens=inputs.seqused_k)

    monkeypatch.setattr(host, "_cache_append_with_rope", without_storing)
    run = harken_command("bench", "--host-time", "--device=cpu")
    assert run.status == 1
    assert [name for name, (_, time) in read_table(run.out).items() if time == "wrong"] == ["cache append with RoPE"]
    assert "not finite" in run.out


@pytest.mark.parametrize("option", ["--suite=dense", "--causal", "--csv=out.csv"])
def test_other_options_are_refused(harken_command, option):
    assert harken_command("bench", "--host-time", option).is_refusal("no option but --device")
