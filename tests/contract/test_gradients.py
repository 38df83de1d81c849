"""The backward pass, against autograd through plain attention in float64."""

from dataclasses import replace

import pytest
import torch

import harken
from contract.calls import (
    INF,
    MIXED,
    dense,
    every_option,
    packed,
    paged,
    random_batch,
    same_bits,
    sinks,
    slopes,
    to_device,
)
from contract.gradients import assert_close, check_gradients, gradients, incoming, plain_gradients

OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "window": {"window_size": (40, 7)},
    "own-key-alone": {"window_size": (0, 0)},
    "softcap": {"softcap": 1.5},
    "alibi": {"alibi_slopes": slopes(len(MIXED), 4), "causal": True},
    "sinks": {"learnable_sink": sinks(4), "causal": True},
    "zero-scale": {"softmax_scale": 0.0},
    "negative-scale": {"softmax_scale": -0.2},
    "all": every_option(),
}


@pytest.mark.parametrize("through_lse", [False, True], ids=["out", "out-and-lse"])
@pytest.mark.parametrize("options", OPTIONS)
def test_options(trainer, options, through_lse):
    batch = random_batch(trainer, **OPTIONS[options])
    check_gradients(trainer, batch, packed(batch, gap=3, padding=5), through_lse)


@pytest.mark.smoke
@pytest.mark.parametrize(
    "dims", [(1, 1), (7, 40), (59, 111), (96, 96), (128, 128), (192, 128), (64, 256), (256, 256)], ids=str
)
def test_head_sizes(trainer, dims):
    check_gradients(trainer, random_batch(trainer, [(37, 37), (50, 141)], (3, 1), dims, causal=True))


@pytest.mark.smoke
@pytest.mark.parametrize("heads", [(1, 1), (5, 5), (7, 1), (12, 3)], ids=str)
def test_grouped_heads_in_a_dense_batch(trainer, heads):
    batch = random_batch(trainer, [(75, 131)] * 2, heads, (32, 32), **every_option(heads[0]))
    check_gradients(trainer, batch, dense(batch), through_lse=True)


@pytest.mark.parametrize("options", ["plain", "causal", "window"])
def test_one_long_head(trainer, options):
    check_gradients(trainer, random_batch(trainer, [(801, 1100)], (1, 1), (32, 32), **OPTIONS[options]))


@pytest.mark.parametrize("lengths", [[(0, 0)], [(0, 5)], [(5, 0)]], ids=str)
@pytest.mark.parametrize("layout", [packed, dense])
def test_without_queries_or_keys_all_gradients_are_zero(trainer, lengths, layout):
    batch = random_batch(trainer, lengths, learnable_sink=sinks(4))
    found = gradients(trainer, layout(batch), incoming(batch)[0])
    assert not any(gradient.any() for gradient in found.values())


def test_unseen_keys_and_blind_queries_get_exactly_zero(trainer):
    batch = random_batch(trainer, [(5, 300), (300, 5)], window_size=(10, 0))
    found = check_gradients(trainer, batch)
    assert not any(found[name][:285].any() for name in "kv")
    assert not found["q"][5:300].any()


@pytest.mark.parametrize("score", [-1e30, -3e4, 3e4, 1e30])
def test_extreme_scores_give_finite_gradients(trainer, score):
    batch = random_batch(trainer, [(1, 1), (20, 150)], dims=(16, 16), softmax_scale=score / 16, causal=True)
    batch = replace(batch, q=torch.ones_like(batch.q), k=torch.ones_like(batch.k))
    found = gradients(trainer, packed(batch), incoming(batch)[0] * 0)
    assert not any(gradient.any() for gradient in found.values())

    # The scale multiplies dq and dk, so here the size of the scores comes from a bias.
    batch = random_batch(trainer, [(1, 1), (150, 20)], alibi_slopes=torch.full((4,), -score / 150))
    assert all(gradient.isfinite().all() for gradient in gradients(trainer, packed(batch), *incoming(batch)).values())


def test_very_negative_scores_lose_no_accuracy(trainer):
    batch = random_batch(trainer, [(40, 90)], dims=(17, 16), softmax_scale=0.25)
    batch.q[..., 0], batch.k[..., 0] = 20, -20
    want = plain_gradients(batch, incoming(batch)[0])
    found = gradients(trainer, packed(batch), incoming(batch)[0])
    for gradient in (found, want):  # That column has no zero mean, so its bound is another.
        gradient["q"], gradient["k"] = gradient["q"][..., 1:], gradient["k"][..., 1:]
    assert_close(trainer, batch, found, want)


@pytest.mark.parametrize("shifted", "qkv")
def test_inputs_with_a_mean_lose_no_more_than_in_plain_attention(trainer, shifted):
    batch = random_batch(trainer, [(150, 150)], causal=True)
    batch = replace(batch, **{shifted: getattr(batch, shifted) + 3})
    dout = incoming(batch)[0]
    found, want = gradients(trainer, packed(batch), dout), plain_gradients(batch, dout)
    plain = plain_gradients(batch, dout, dtype=trainer.dtype)
    for name in "qkv":
        assert (found[name] - want[name]).norm() <= 2 * (plain[name] - want[name]).norm(), name


def test_strided_inputs_and_incoming_gradients_change_no_bit(trainer):
    batch = random_batch(trainer, [(40, 70), (3, 9)], causal=True)
    call, dout = packed(batch), incoming(batch)[0][:1].expand(43, -1, -1)
    want = gradients(trainer, call, dout)
    leaves = {name: call[name].permute(2, 1, 0).contiguous().permute(2, 1, 0) for name in "qkv"}
    leaves = {name: leaf.to(trainer.device).requires_grad_() for name, leaf in leaves.items()}
    out = harken.flash_attn_varlen_func(**to_device(trainer, call | {"out": None}) | leaves)
    out.backward(dout[:1].mT.contiguous().mT.to(trainer.device).expand_as(out))
    assert all(same_bits(leaves[name].grad.cpu(), want[name]) for name in "qkv")


def test_deterministic_gradients_repeat(trainer):
    batch = random_batch(trainer, [(300, 300), (20, 500)], deterministic=True, **every_option())
    first, second = (gradients(trainer, packed(batch), *incoming(batch)) for _ in range(2))
    assert all(same_bits(first[name], second[name]) for name in first)


@pytest.mark.parametrize("empty_side", [False, True])
def test_gradients_through_a_merge(trainer, empty_side):
    batch = random_batch(trainer, [(30, 100)])
    q, k, v = (x[None].to(trainer.device).requires_grad_() for x in (batch.q, batch.k, batch.v))
    cut, options = 0 if empty_side else 33, {"return_softmax_lse": True, "provider": trainer.provider}
    out_a, lse_a = harken.flash_attn_func(q, k[:, :cut], v[:, :cut], **options)
    out_a = out_a + torch.where(lse_a == -INF, torch.nan, 0).mT[..., None].to(out_a.dtype)
    second = harken.flash_attn_func(q, k[:, cut:], v[:, cut:], **options)
    results = harken.merge_attn_states(out_a, lse_a, *second, provider=trainer.provider)
    torch.autograd.backward(results, [x[None].to(trainer.device) for x in incoming(batch)])
    found = {"q": q.grad[0].cpu(), "k": k.grad[0].cpu(), "v": v.grad[0].cpu()}
    assert_close(trainer, batch, found, plain_gradients(batch, *incoming(batch)))


def test_a_paged_call_has_no_gradient(trainer):
    batch = random_batch(trainer, [(5, 9)])
    with pytest.raises(harken.Unsupported, match=r"^q requires a gradient.*without pages"):
        gradients(trainer, paged(batch), incoming(batch)[0])


def test_the_check_catches_a_small_error_in_each_gradient(trainer):
    batch = random_batch(trainer, [(20, 30), (70, 70)], learnable_sink=torch.full((4,), 4.0))
    want = plain_gradients(batch, *incoming(batch))
    right = {name: gradient.to(trainer.dtype) for name, gradient in want.items()}
    assert_close(trainer, batch, right, want)
    for name in right:
        with pytest.raises(AssertionError):
            assert_close(trainer, batch, right | {name: right[name] * 1.04}, want)
