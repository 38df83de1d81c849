"""Refusals name their cause and write nothing. Bad lengths and tables do no harm."""

import re

import pytest
import torch

import harken
from contract.caches import appending, paged_cache, rotary_tables, same_caches
from contract.calls import TRAINING_PROVIDERS, launch, packed, paged, random_batch, run, to_device
from contract.faults import FAULTS
from contract.formula import assert_right, check

MISTAKES = {
    "alibi_slopes has shape [7]; expected [4] or [1, 4]": lambda call: {"alibi_slopes": torch.ones(7)},
    "learnable_sink has shape [2]; expected [4]": lambda call: {"learnable_sink": torch.ones(2)},
    "q has 3 heads, not a multiple of k's 2": lambda call: {"q": call["q"][:, :3]},
    "k has head size 8 but q has head size 64": lambda call: {"k": call["k"][..., :8]},
    "k has dtype float64; expected float16, bfloat16 or float32": lambda call: {"k": call["k"].double()},
    "v has shape [3, 16, 1, 64]; expected [3, 16, 2, 64]": lambda call: {"v": call["v"][:, :, :1]},
    "out has shape [4, 4, 64]; expected [5, 4, 64]": lambda call: {"out": call["out"][:4]},
    "seqused_k has shape [2]; expected [1]": lambda call: {"seqused_k": call["cu_seqlens_q"]},
    "block_table has dtype float32; expected int32 or int64": lambda call: {"block_table": torch.zeros(1, 2)},
    "cu_seqlens_k is missing": lambda call: {"seqused_k": None},
    "qv has shape [5, 4, 8]; expected [5, 4, 64]": lambda call: {"qv": call["q"][..., :8]},
    "key_indices has shape [5, 3, 2]; expected [5, H, n]": lambda call: {"key_indices": torch.zeros(5, 3, 2).int()},
    "softcap is -1": lambda call: {"softcap": -1.0},
}


def assert_refused(target, call, error, message):
    on_device = to_device(target, call)
    with pytest.raises(error, match=re.escape(message)):
        launch(on_device)
    assert on_device["out"].cpu().isnan().all()
    assert "k_cache" not in call or same_caches(on_device, call)


@pytest.mark.parametrize("message", MISTAKES)
def test_a_wrong_call_is_refused(target, message):
    call = paged(random_batch(target, [(5, 9)]))
    assert_refused(target, call | MISTAKES[message](call), harken.InvalidArgument, message)


@pytest.mark.parametrize(("dims", "message"), [((577, 64), "q has head size 577"), ((64, 513), "v has head size 513")])
def test_too_large_a_head_size_is_refused(target, dims, message):
    assert_refused(target, packed(random_batch(target, [(5, 9)], dims=dims)), harken.Unsupported, message)


def test_a_provider_that_cannot_train_says_so_before_it_runs(target):
    call = to_device(target, packed(random_batch(target, [(5, 9)])))
    for changes, cause in (
        ({"dropout_p": 0.1}, "dropout_p"),
        ({"q": call["q"].clone().requires_grad_()}, "no gradient"),
    ):
        explanation = harken.explain(harken.flash_attn_varlen_func, **call | changes)
        if target.provider in TRAINING_PROVIDERS:
            assert explanation.provider == target.provider
        else:
            assert cause in explanation.refusals[target.provider]
            with pytest.raises(harken.Unsupported, match=cause):
                launch(call | changes)
    assert call["out"].cpu().isnan().all()


@pytest.mark.parametrize("fault", FAULTS)
def test_bad_values_raise_on_the_cpu_and_under_harken_check(target, fault, monkeypatch):
    if target.on_gpu:
        monkeypatch.setenv("HARKEN_CHECK", "1")
    batch, good, bad = FAULTS[fault].plant(target)
    assert_refused(target, bad, harken.InvalidArgument, f"{FAULTS[fault].argument}[")
    if target.on_gpu:
        check(target, batch, good)


def test_a_position_past_the_rotary_tables_is_a_bad_length(target, monkeypatch):
    call = appending(paged_cache(random_batch(target, [(1, 9), (1, 10)])), 1) | rotary_tables(9, 8, target.dtype)
    if target.on_gpu:
        assert run(target, call).out.isnan().flatten(1).all(1).tolist() == [False, True]
        monkeypatch.setenv("HARKEN_CHECK", "1")
    message = "cache_seqlens[1] is 9; expected at most 8, as rotary_cos has 9 positions"
    assert_refused(target, call, harken.InvalidArgument, message)


@pytest.mark.smoke
@pytest.mark.parametrize("starts", [[0, 20, 10, 40], [40, 30, 20, 0], [0, 2**31 - 1, -(2**31), 40]], ids=str)
def test_decreasing_cu_seqlens_q_harms_nothing(target, starts):
    """Such sequences overlap, so no row has one right answer."""
    batch = random_batch(target, [(20, 30), (10, 30), (10, 30)])
    call = packed(batch) | {"cu_seqlens_q": torch.tensor(starts, dtype=torch.int32)}
    if target.on_gpu:
        run(target, call)
    else:
        assert_refused(target, call, harken.InvalidArgument, "cu_seqlens_q[")
    assert_right(target, batch, run(target, packed(batch)))


def test_native_providers_are_tested_wherever_they_can_run():
    """Or a broken driver path would leave the suite green."""
    gpus = [torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())]
    capable = {"hopper": (9, 0) in gpus, "ampere": any(gpu >= (8, 0) for gpu in gpus), "portable": bool(gpus)}
    for provider in harken.providers():
        assert provider.available or not capable.get(provider.name, provider.name in ("cpu", "reference")), provider
