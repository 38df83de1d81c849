"""On chips with less shared memory, ampere picks other kernels and runs fewer blocks. That changes no bit."""

import pytest
import torch

import harken
from contract.calls import dense, packed, paged, random_batch, run
from contract.formula import check
from contract.fp8 import fp8_batch
from contract.masks import with_ranges
from contract.prefixes import paged_with_prefixes, with_prefixes

VARIABLE = "HARKEN_AMPERE_SHARED_KB"
CHIPS = (100, 164)  # KB on a multiprocessor of sm_86, sm_89 and sm_120, and of sm_80.
# A decode that is split, a prefill with chunks, and sequences of under one tile.
LENGTHS = [(1, 2500), (300, 4500), (0, 3), (7, 7), (90, 40)]


@pytest.fixture(params=[(64, 64), (80, 80), (128, 128), (192, 128), (256, 256)], ids=str)
def dims(request):
    return request.param


def own_kilobytes():
    return torch.cuda.get_device_properties(0).shared_memory_per_multiprocessor // 1024


def assert_same_on_every_chip(monkeypatch, target, call, want):
    for kilobytes in CHIPS:
        monkeypatch.setenv(VARIABLE, str(min(kilobytes, own_kilobytes())))
        assert run(target, call).same_bits(want), kilobytes


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (70, 0)}], ids=str)
def test_dense(monkeypatch, ampere, dims, options):
    batch = random_batch(ampere, [(200, 330)] * 2, (3, 1), dims, **options)
    assert_same_on_every_chip(monkeypatch, ampere, dense(batch), check(ampere, batch, dense(batch)))


@pytest.mark.parametrize("invariance", ["batch", "token"])
def test_mixed_batches(monkeypatch, ampere, dims, invariance):
    batch = random_batch(ampere, LENGTHS + [(1, 70)] * 300, (3, 1), dims, causal=True, invariance=invariance)
    want = check(ampere, batch)
    for call in (packed(batch), paged(batch)):
        assert_same_on_every_chip(monkeypatch, ampere, call, want)


def test_ranges(monkeypatch, ampere, dims):
    batch = with_ranges(random_batch(ampere, LENGTHS, (3, 1), dims))
    assert_same_on_every_chip(monkeypatch, ampere, paged(batch), check(ampere, batch))


def test_fp8(monkeypatch, ampere, dims):
    batch = fp8_batch(ampere, "e4m3", LENGTHS, (3, 1), dims, causal=True)
    assert_same_on_every_chip(monkeypatch, ampere, paged(batch), check(ampere, batch))


def test_shared_prefixes(monkeypatch, ampere, dims):
    """The requests that share have more rows than one job."""
    prefixes = [(1100, tuple(range(20)))]
    batch = random_batch(ampere, [(1, 1200 + 9 * index) for index in range(22)], (8, 1), dims)
    call = paged_with_prefixes(with_prefixes(batch, prefixes), prefixes)
    assert_same_on_every_chip(monkeypatch, ampere, call | {"share_prefixes": True}, check(ampere, batch, call))


@pytest.mark.parametrize("value", ["99", "1000", "-100", "100k", "small"])
def test_a_size_that_cannot_be_forced_is_an_error(monkeypatch, ampere, value):
    monkeypatch.setenv(VARIABLE, value)
    with pytest.raises(harken.InvalidArgument, match=f'{VARIABLE} is "{value}"; expected a number from 100 to'):
        run(ampere, packed(random_batch(ampere)))
