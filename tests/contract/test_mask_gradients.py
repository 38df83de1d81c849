"""Training with key_ranges, attn_mask and lists of blocks."""

import pytest
import torch

from contract.calls import INF, dense, every_option, function_for, packed, random_batch, same_bits, seeded, to_device
from contract.dropout import assert_dropped_out, assert_signed_weights, with_s_dmask
from contract.gradients import (
    assert_close,
    check_gradients,
    gradients,
    incoming,
    plain_attention,
    plain_gradients,
    without_padding,
)
from contract.masks import (
    heads_first,
    random_mask,
    sharing_lists,
    with_blocks,
    with_dense_mask,
    with_mask,
    with_ranges,
    with_rows,
)
from contract.test_masks import DIMS, HEADS, LENGTHS, RULES
from harken.check.accuracy import EPSILON


@pytest.mark.parametrize("rule", RULES)
def test_gradients(trainer, rule):
    options = every_option() if rule in ("float", "with-blocks") else {}
    batch = RULES[rule](random_batch(trainer, LENGTHS, HEADS, DIMS, **options))
    check_gradients(trainer, batch, heads_first(packed(batch, gap=2, padding=3)), through_lse=True)


def test_gradients_with_blocks_of_queries(trainer):
    batch = with_blocks(random_batch(trainer, [(130, 200)], (2, 1), DIMS, causal=True), 48, 4, queries=100)
    check_gradients(trainer, batch, sharing_lists(dense(batch), 100))


def test_empty_rows_and_hidden_keys_have_gradients_of_zero(trainer):
    mask = torch.randn(30, 70, generator=seeded())
    mask[::3], mask[:, 5] = -INF, -INF
    batch = with_dense_mask(random_batch(trainer, [(30, 70)], HEADS, DIMS), mask)
    batch = with_rows(batch, key_ranges=torch.tensor([[0, 70], [9, 9], [3, 60]]).repeat(10, 1))
    found = check_gradients(trainer, batch, heads_first(dense(batch)), through_lse=True)
    assert found["q"].flatten(1).any(1).tolist() == [False, False, True] * 10
    assert not found["k"][5].any()
    assert not found["v"][5].any()


def test_gradients_are_finite_under_the_least_float(trainer):
    batch, mask = random_batch(trainer, [(4, 441)], HEADS, DIMS), torch.zeros(4, 441)
    mask[:, :128] = mask[3] = torch.finfo(mask.dtype).min
    found = gradients(trainer, dense(batch) | {"attn_mask": mask}, incoming(batch)[0])
    assert all(x.isfinite().all() for x in found.values())


def mask_gradient(trainer, batch, call, mask):
    """Only the mask requires one."""
    call, (dout, dlse) = to_device(trainer, call | {"attn_mask": mask, "out": None}), incoming(batch)
    leaf = call["attn_mask"].requires_grad_()
    torch.manual_seed(0)
    out, lse = function_for(call)(**call, return_softmax_lse=True)
    incomings = dout.view(out.shape), dlse.T.reshape(out.shape[:-1]).mT
    return torch.autograd.grad((out, lse), leaf, [x.to(trainer.device) for x in incomings])[0].cpu()


def assert_mask_gradient(trainer, found, batch, leaf, kept=None):
    """The batch's mask is made from `leaf`, in float64."""
    qkv, (dout, dlse) = (x.double() for x in (batch.q, batch.k, batch.v)), incoming(batch)
    out, lse = plain_attention(batch, *qkv, batch.options.get("learnable_sink"), kept)
    (want,) = torch.autograd.grad((out * dout).sum() + (lse * dlse).sum(), leaf)
    assert (found - want).norm() <= 2 * EPSILON[trainer.dtype_name] * want.norm()
    assert not found[want == 0].any()


@pytest.mark.parametrize("shape", [(2, 4, 9, 150), (1, 4, 9, 150), (2, 1, 1, 150), (9, 150), (4, 9, 1)], ids=str)
def test_a_mask_gets_its_gradient_summed_over_what_it_broadcasts_to(trainer, shape):
    batch = random_batch(trainer, [(9, 150)] * 2, HEADS, DIMS, **every_option(), deterministic=True)
    mask = random_mask(shape, trainer.dtype)
    leaf = mask.double().requires_grad_()
    found, again = (mask_gradient(trainer, batch, dense(batch), mask) for _ in range(2))
    assert_mask_gradient(trainer, found, with_dense_mask(batch, leaf), leaf)
    assert same_bits(found, again)


def test_dropout_and_the_gradient_of_a_packed_mask(trainer):
    batch = random_batch(trainer, [(5, 140), (19, 20)], HEADS, DIMS, dropout_p=0.3)
    kept = ~with_s_dmask(trainer, packed(batch))[2].signbit()
    batch = with_mask(with_ranges(batch), 100, torch.float32)
    batch = with_rows(batch, key_indices=torch.tensor([3, -1, 0, 2, 9]).expand(24, 1, 5))
    batch.options["index_block_size"] = (1, 40)
    call, dout = heads_first(packed(batch)), incoming(batch)[0]
    out, _, s_dmask = with_s_dmask(trainer, call)
    assert_signed_weights(trainer, batch, s_dmask)
    assert_dropped_out(trainer, batch, out, kept)
    torch.manual_seed(0)
    found = without_padding(batch, call, gradients(trainer, call, dout))
    assert_close(trainer, batch, found, plain_gradients(batch, dout, kept=kept))

    leaf = call["attn_mask"].double().requires_grad_()
    found = mask_gradient(trainer, batch, call, call["attn_mask"])
    assert_mask_gradient(trainer, found, with_rows(batch, attn_mask=leaf.transpose(0, 1)), leaf, kept)
