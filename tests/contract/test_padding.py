"""Sequences that use only their first rows give the bits of the same sequences without padding."""

from functools import partial

import pytest
import torch

import harken
from contract.calls import (
    INF,
    MIXED,
    every_option,
    function_for,
    packed,
    paged,
    random_batch,
    run,
    same_bits,
    sinks,
    slopes,
    to_device,
)
from contract.formula import assert_right
from contract.gradients import assert_close, gradients, incoming, plain_gradients
from contract.padding import padded_dense, padded_packed

EQUAL_QUERIES = [(40, keys) for keys in (1, 70, 0, 200, 39, 290, 40)]
# Lengths, and the layout.
LAYOUTS = {
    "dense-keys": (EQUAL_QUERIES, padded_dense),
    "dense-queries": ([(keys, queries) for queries, keys in EQUAL_QUERIES], partial(padded_dense, used=["seqused_q"])),
    "dense-both": (MIXED, partial(padded_dense, used=["seqused_q", "seqused_k"])),
    "packed-queries": (MIXED, padded_packed),
    "packed-both": (MIXED, partial(padded_packed, layout=partial(packed, gap=3))),
}
OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "sinks": {"learnable_sink": sinks(4), "causal": True},
    "alibi": {"alibi_slopes": slopes(len(MIXED), 4)},
    "all": every_option(),
}


def others(rows, places):
    """The rows that are not at these places."""
    return rows[torch.ones(len(rows), dtype=torch.bool).index_fill(0, places, False)]


def check_forward(target, batch, padded):
    result = run(target, padded.call)
    assert not others(result.out, padded.q_rows).any(), "padding is not zero"
    assert (others(result.lse, padded.q_rows) == -INF).all(), "the lse of padding is not -inf"
    assert_right(target, batch, result.rows(padded.q_rows))
    assert result.rows(padded.q_rows).same_bits(run(target, packed(batch)))


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_results(target, layout, options):
    lengths, pad = LAYOUTS[layout]
    batch = random_batch(target, lengths, **OPTIONS[options])
    check_forward(target, batch, pad(batch))


def test_paged_keys(target):
    batch = random_batch(target, causal=True)
    check_forward(target, batch, padded_packed(batch, paged))


@pytest.mark.smoke
@pytest.mark.parametrize("layout", ["dense-keys", "dense-both", "packed-both"])
def test_a_decode_that_splits_its_keys_with_strided_int64_lengths(target, layout):
    batch = random_batch(target, [(1, 2500), (1, 30), (1, 0)], causal=True)
    padded = LAYOUTS[layout][1](batch)
    padded.call |= {name: x.long().repeat_interleave(2)[::2] for name, x in padded.call.items() if "seqused" in name}
    check_forward(target, batch, padded)


def padded_gradients(target, padded, dout, dlse):
    """Those of the batch's own rows, once the others are seen to be zero."""
    call = to_device(target, padded.call | {"out": None})
    leaves = {name: call[name].requires_grad_() for name in ("q", "k", "v", "learnable_sink") if name in call}
    results = function_for(call)(**call, return_softmax_lse=True)
    incomings = [x.to(target.device) for x in (padded.spread(dout, "q"), padded.spread(dlse.T, "q").mT)]
    found = dict(
        zip(leaves, (x.cpu() for x in torch.autograd.grad(results, list(leaves.values()), incomings)), strict=True)
    )
    for name, places in (("q", padded.q_rows), ("k", padded.k_rows), ("v", padded.k_rows)):
        assert not others(found[name].flatten(0, -3), places).any(), f"d{name} is not zero in the padding"
        found[name] = found[name].flatten(0, -3)[places]
    return found


@pytest.mark.parametrize("options", ["plain", "sinks", "all"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients(trainer, layout, options):
    lengths, pad = LAYOUTS[layout]
    batch = random_batch(trainer, lengths, deterministic=True, **OPTIONS[options])
    dout, dlse = incoming(batch)
    found = padded_gradients(trainer, pad(batch), dout, dlse)
    assert_close(trainer, batch, found, plain_gradients(batch, dout, dlse))
    unpadded = gradients(trainer, packed(batch), dout, dlse)
    # On a GPU, how the other gradients' sums are cut into parts follows from the tensors' shapes.
    assert all(same_bits(found[name], unpadded[name]) for name in ("q" if trainer.on_gpu else found))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dropout_keeps_the_same_weights(trainer, layout):
    lengths, pad = LAYOUTS[layout]
    batch = random_batch(trainer, lengths, dropout_p=0.3, causal=True)
    padded, results = pad(batch), []
    for call in (padded.call, packed(batch)):
        torch.manual_seed(0)
        out, _, s_dmask = function_for(call)(**to_device(trainer, call), return_attn_probs=True)
        results.append((out.cpu().flatten(0, -3), s_dmask.cpu()))
    (out, s_dmask), (want_out, want_s_dmask) = results
    assert same_bits(out[padded.q_rows], want_out)
    assert same_bits(s_dmask[..., : want_s_dmask.shape[-2], : want_s_dmask.shape[-1]], want_s_dmask)
    assert s_dmask.count_nonzero() == want_s_dmask.count_nonzero()


def test_stacked_inputs_take_the_same_lengths(target):
    batch = random_batch(target, [(25, 40), (40, 13)], (2, 2), causal=True)
    call = to_device(target, padded_dense(batch, ["seqused_q", "seqused_k"]).call | {"out": None})
    q, k, v = (call.pop(name) for name in "qkv")
    want = harken.flash_attn_func(q, k, v, **call)
    assert same_bits(harken.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), **call), want)
    assert same_bits(harken.flash_attn_qkvpacked_func(torch.stack([q, k, v], 2), **call), want)
