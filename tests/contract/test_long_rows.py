"""Sums of millions of terms that share a sign, where roundings add up instead of cancelling."""

import math

import pytest
import torch

import harken
from contract.calls import dense, fetch, launch, packed, random_batch, run, to_device
from contract.formula import expected
from contract.gradients import incoming, plain_gradients
from harken.check import accuracy

PAGE = 1024
DECODE, CHUNK, PREFILL = (1, 2), (40, 1), (512, 32)  # Queries, and heads on the one KV head.


def assert_right_over_a_repeated_page(target, keys, rows, equal_weights=False, **options):
    """Repeating all keys changes no output, so a page's worth gives the answer."""
    batch = random_batch(target, [(rows[0], PAGE)], (rows[1], 1), (16, 16))
    batch.v += 4
    if equal_weights:
        batch.q.zero_()
        batch.v[:] = batch.v[0].clone()
    call = packed(batch) | {"k": batch.k[None], "v": batch.v[None], "cu_seqlens_k": None, "max_seqlen_k": keys}
    call |= {"block_table": torch.zeros(1, keys // PAGE, dtype=torch.int32), "seqused_k": torch.tensor([keys])}
    out, lse = run(target, call | options)
    want = expected(batch, target.device)
    want.spread[:] /= math.sqrt(keys / PAGE)
    assert accuracy.out_shares(out.double().numpy(), want, target.dtype_name).max() <= 1
    assert accuracy.lse_shares(lse.numpy(), want.lse + math.log(keys / PAGE)).max() <= 1


@pytest.mark.parametrize("equal_weights", [False, True], ids=["random", "equal"])
def test_a_decode_over_2_to_the_24_keys(target, equal_weights):
    # The reference and the emulator would take minutes.
    is_slow = target.provider == "reference" or (target.provider == "portable" and not target.on_gpu)
    assert_right_over_a_repeated_page(target, 2**17 if is_slow else 2**24, DECODE, equal_weights)


@pytest.mark.parametrize("invariance", ["batch", "token"])
@pytest.mark.parametrize("equal_weights", [False, True], ids=["random", "equal"])
@pytest.mark.parametrize(("keys", "rows"), [(2**24, DECODE), (2**22, CHUNK), (2**20, PREFILL)], ids=str)
def test_every_kind_of_call_on_a_gpu(gpu, keys, rows, equal_weights, invariance):
    assert_right_over_a_repeated_page(gpu, keys, rows, equal_weights, invariance=invariance)


def test_a_prefill_over_2_to_the_24_keys(gpu_trainer):
    assert_right_over_a_repeated_page(gpu_trainer, 2**24, PREFILL)


def test_a_long_row_has_the_same_bits_in_a_prefill_and_a_decode(gpu):
    batch = random_batch(gpu, [(100, 200_000)], (2, 1), (16, 16), causal=True, invariance="token")
    call = to_device(gpu, dense(batch))
    prefill = fetch(*launch(call))
    step = fetch(*launch(call | {"q": call["q"][:, -1:], "out": None}))
    assert step.same_bits(prefill.rows(slice(-1, None)))


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("keys", [100, 2**16], ids=["cut-into-parts", "whole-tiles"])
def test_the_gradients_of_keys_that_millions_of_rows_see(gpu_trainer, keys, deterministic):
    """With few keys the rows are shared out anyway, so that takes more of them."""
    repeats = 2**21 if keys == 100 else 2**16
    batch = random_batch(gpu_trainer, [(32, keys)], (1, 1), (8, 8), deterministic=deterministic)
    batch.q, batch.k, batch.v = (batch.q + 1) / 64, batch.k * 64, batch.v * 64  # Keeps all terms normal in float16.
    dout = (incoming(batch)[0] + 4) / repeats * keys
    want = plain_gradients(batch, dout, device=gpu_trainer.device)
    q, dout = (x[None].to(gpu_trainer.device).repeat(1, repeats, 1, 1) for x in (batch.q, dout))
    k, v = (x[None].to(gpu_trainer.device).requires_grad_() for x in (batch.k, batch.v))
    harken.flash_attn_func(q, k, v, deterministic=deterministic, provider=gpu_trainer.provider).backward(dout)
    for name, leaf in (("k", k), ("v", v)):
        error = (leaf.grad[0].cpu().double() / repeats - want[name]).norm()
        assert error <= 2 * accuracy.EPSILON[gpu_trainer.dtype_name] * want[name].norm(), name
