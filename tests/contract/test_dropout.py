"""Dropout: s_dmask shows the mask, and plain attention under that mask is the expected result."""

import pytest
import torch

import harken
from contract.calls import dense, every_option, packed, paged, random_batch, run
from contract.dropout import assert_dropped_out, assert_signed_weights, with_s_dmask
from contract.gradients import assert_close, gradients, incoming, plain_gradients

OPTIONS = {"plain": {}, "causal": {"causal": True}, "all": every_option()}


def mask_of(target, lengths, heads=(4, 2), seed=0, dropout_p=0.5):
    batch = random_batch(target, lengths, heads, (8, 8), dropout_p=dropout_p)
    return ~with_s_dmask(target, packed(batch), seed)[2].signbit()


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("options", "dim"), [("plain", 64), ("causal", 64), ("all", 64), ("causal", 128), ("all", 256), ("all", 320)]
)
def test_out_and_gradients_use_the_mask_that_s_dmask_shows(trainer, options, dim):
    batch = random_batch(trainer, dims=(dim, dim), dropout_p=0.3, **OPTIONS[options])
    out, _, s_dmask = with_s_dmask(trainer, packed(batch))
    kept, (dout, dlse) = ~s_dmask.signbit(), incoming(batch)
    assert_dropped_out(trainer, batch, out, kept)
    torch.manual_seed(0)
    assert_close(
        trainer, batch, gradients(trainer, packed(batch), dout, dlse), plain_gradients(batch, dout, dlse, kept=kept)
    )


@pytest.mark.parametrize("options", OPTIONS)
def test_s_dmask_holds_the_unnormalised_weights(trainer, options):
    batch = random_batch(trainer, dropout_p=0.3, **OPTIONS[options])
    _, _, s_dmask = with_s_dmask(trainer, packed(batch))
    assert (s_dmask.shape, s_dmask.dtype) == ((7, 4, 256, 384), trainer.dtype)
    assert_signed_weights(trainer, batch, s_dmask)


def test_dropout_leaves_the_lse_alone(trainer):
    batch = random_batch(trainer, causal=True)
    assert torch.equal(run(trainer, packed(batch) | {"dropout_p": 0.5}).lse, run(trainer, packed(batch)).lse)


def test_every_layout_has_the_same_mask(trainer):
    batch = random_batch(trainer, [(3, 700)] * 2, dropout_p=0.2)
    first, *others = (with_s_dmask(trainer, layout(batch)) for layout in (packed, paged, dense))
    for out, _, s_dmask in others:
        assert torch.equal(s_dmask.signbit(), first[2].signbit())
        torch.testing.assert_close(out.flatten(0, -3), first[0])


def test_a_seed_repeats_and_each_call_draws_anew(trainer):
    call = packed(random_batch(trainer, [(20, 40)], dropout_p=0.5))
    torch.manual_seed(3)
    first, second = run(trainer, call), run(trainer, call)
    torch.manual_seed(3)
    assert run(trainer, call).same_bits(first)
    assert not second.same_bits(first)


@pytest.mark.parametrize("dropout_p", [0.001, 0.1, 0.5, 0.97])
def test_the_share_dropped(trainer, dropout_p):
    kept = mask_of(trainer, [(256, 256)], dropout_p=dropout_p)
    assert abs(1 - kept.double().mean() - dropout_p) < 5 * (dropout_p * (1 - dropout_p) / kept.numel()) ** 0.5


def test_no_two_places_or_seeds_are_correlated(trainer):
    signs = torch.stack([mask_of(trainer, [(128, 256)] * 2, seed=seed) for seed in (0, 1)]).double() * 2 - 1
    for axis, size in enumerate(signs.shape):
        for step in (step for step in (1, 2, 3, 4, 8, 16, 32, 64, 128) if step < size):
            products = signs.narrow(axis, step, size - step) * signs.narrow(axis, 0, size - step)
            assert products.mean().abs() < 5 * products.numel() ** -0.5, (axis, step)


def test_s_dmask_needs_the_true_maxima(trainer, monkeypatch):
    if trainer.on_gpu:
        monkeypatch.setenv("HARKEN_CHECK", "1")
    call = packed(random_batch(trainer, [(5, 200)], dropout_p=0.5))
    with pytest.raises(harken.InvalidArgument, match=r"s_dmask has shape \[1, 4, 128, 128\].*200 keys.*max_seqlen_k"):
        with_s_dmask(trainer, call | {"max_seqlen_k": 100})
    with pytest.raises(harken.InvalidArgument, match="max_seqlen_q is None"):
        with_s_dmask(trainer, call | {"max_seqlen_q": None})
    with pytest.raises(harken.InvalidArgument, match=f"max_seqlen_q is {2**40}"):
        with_s_dmask(trainer, call | {"max_seqlen_q": 2**40})
    assert with_s_dmask(trainer, call | {"max_seqlen_k": torch.tensor(200)})[2].shape == (1, 4, 128, 256)
