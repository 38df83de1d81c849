"""providers(), devices() and explain()."""

import dataclasses
import re

import numpy as np
import pytest

import harken

X = np.ones((1, 3, 2, 4), np.float32)
NAMES = {provider.name for provider in harken.providers()}
ON_THE_CPU = [name for name in ("cpu", "reference") if name in NAMES]  # Best first.


def explain(**options):
    return harken.explain(harken.flash_attn_func, X, X, X, **options)


def test_providers_give_a_reason_when_unavailable():
    assert harken.Provider("reference", True, None) in harken.providers()
    assert all(provider.available != bool(provider.reason) for provider in harken.providers())
    with pytest.raises(dataclasses.FrozenInstanceError):
        harken.providers()[0].available = False


def test_devices_start_with_the_cpu():
    cpu, *gpus = harken.devices()
    assert cpu.name == "cpu"
    assert cpu.description
    assert [gpu.name for gpu in gpus] == [f"cuda:{index}" for index in range(len(gpus))]


def test_the_version_is_the_library_s():
    assert re.fullmatch(r"\d+\.\d+\.\d+", harken.__version__)


def test_explain_accounts_for_every_provider_and_writes_nothing():
    out = np.zeros_like(X)
    explanation = explain(out=out)
    assert explanation.provider == ON_THE_CPU[0]
    assert set(explanation.refusals) == NAMES - {ON_THE_CPU[0]}
    assert str(explanation).startswith(f"{ON_THE_CPU[0]} would run this call.")
    assert not out.any()


def test_explain_allocates_no_result():
    vast = np.broadcast_to(X[:, :1], (2**20, 2**20, 2, 4))
    assert harken.explain(harken.flash_attn_func, vast, vast, vast, return_softmax_lse=True).provider == ON_THE_CPU[0]


def test_explain_says_why_nobody_would_run_a_call():
    wide = np.ones((1, 2, 1, 600), np.float32)
    explanation = harken.explain(harken.flash_attn_func, wide, wide, wide)
    assert explanation.provider is None
    assert set(explanation.refusals) == NAMES
    assert "head size 600" in explanation.refusals["reference"]
    assert f"reference: {explanation.refusals['reference']}" in str(explanation)


def test_explain_raises_for_a_wrong_call_or_function():
    with pytest.raises(harken.InvalidArgument, match="softcap"):
        explain(softcap=-1.0)
    with pytest.raises(harken.InvalidArgument, match="function is"):
        harken.explain(print, X)


def test_a_named_provider_never_falls_back():
    for name in NAMES:
        if name in ON_THE_CPU:
            assert explain(provider=name).provider == name
            continue
        assert explain(provider=name).provider is None
        with pytest.raises(harken.Unsupported, match=name):
            harken.flash_attn_func(X, X, X, provider=name)


def test_the_argument_overrides_the_environment(monkeypatch):
    monkeypatch.setenv("HARKEN_PROVIDER", "fastest")
    with pytest.raises(harken.InvalidArgument, match='HARKEN_PROVIDER is "fastest"'):
        harken.flash_attn_func(X, X, X)
    np.testing.assert_array_equal(harken.flash_attn_func(X, X, X, provider="reference"), X)
