"""The private forward and backward passes, called as context-parallel libraries call them."""

import pytest
import torch

from compat.plain import assert_lse, assert_near, compiled, expected, inputs
from harken import InvalidArgument

# In the order of the parameters.
PLAIN = {"dropout_p": 0.0, "softmax_scale": None, "causal": False, "window_size_left": -1, "window_size_right": -1}
PLAIN |= {"softcap": 0.0, "alibi_slopes": None}


@pytest.fixture
def passes(flash_attn):
    return flash_attn.flash_attn_interface


def spoilt(*tensors):
    return [torch.full_like(x, torch.nan) for x in tensors]


def both_passes(passes, q, k, v, dout, lengths=(), **options):
    """out, lse, dq, dk, dv, s_dmask and the backward pass's result. Every argument goes by position."""
    kind = "varlen_" if lengths else ""
    forward, backward = (getattr(passes, f"_wrapped_flash_attn_{kind}{name}") for name in ("forward", "backward"))
    values, gradients = list((PLAIN | options).values()), spoilt(q, k, v)
    out, lse, s_dmask, rng_state = forward(q, k, v, *lengths, *values, "dropout_p" in options)
    delta = backward(dout, q, k, v, out, lse, *gradients, *lengths, *values, True, rng_state)
    return out, lse, *gradients, s_dmask, delta


@pytest.mark.parametrize("mode", ["eager", "compiled"])
@pytest.mark.parametrize("packed", [False, True])
def test_every_option_reaches_both_passes(passes, device, packed, mode):
    starts = ([0, 7, 40], [0, 20, 60]) if packed else ()
    tensors = inputs((40,), (60,), device) if packed else inputs((2, 20), (2, 30), device)
    lengths = (*(torch.tensor(x, device=device) for x in starts), 33, 40) if packed else ()
    options = {"softmax_scale": 0.3, "softcap": 2.0, "alibi_slopes": torch.rand(4, device=device)}
    run = compiled(both_passes) if mode == "compiled" else both_passes
    out, lse, *gradients, s_dmask, delta = run(
        passes, *tensors, lengths, window_size_left=9, window_size_right=2, **options
    )
    want_out, want_lse, *want = expected(*tensors, *starts, window_size=(9, 2), **options)
    assert_near([out, *gradients, delta], [want_out, *want, (tensors[3].cpu() * want_out).sum(-1).mT])
    assert_lse(lse, want_lse)
    assert s_dmask.numel() == 0


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_rng_state_gives_the_backward_pass_the_same_mask(passes, device, mode):
    tensors = inputs((1, 20), (1, 30), device)
    run = compiled(both_passes) if mode == "compiled" else both_passes
    out, _, *gradients, s_dmask, _ = run(passes, *tensors, dropout_p=0.25)
    kept = ~s_dmask[0, :, :20, :30].signbit().cpu()
    assert 0.7 < kept.float().mean() < 0.8
    want_out, _, *want = expected(*tensors, kept=kept / 0.75)
    assert_near([out, *gradients], [want_out, *want])


def test_out_and_lse_merged_over_more_keys_are_used_as_given(passes, device):
    q, k, v, dout = inputs((2, 20), (2, 50), device)
    out, lse, *want = expected(q, k, v, dout)
    merged = out.to(q), lse.to(device, torch.float32)
    dqs, (dk, dv) = spoilt(q, q), spoilt(k, v)
    for dq, keys in zip(dqs, (slice(0, 13), slice(13, 50)), strict=True):
        block = q, k[:, keys], v[:, keys], *merged, dq, dk[:, keys], dv[:, keys]
        passes._flash_attn_backward(dout, *block, **PLAIN, deterministic=False)
    assert_near([dqs[0].float() + dqs[1], dk, dv], want)


def test_lse_may_come_back_as_a_transposed_view(passes, device):
    q, k, v, dout = inputs((2, 20), (2, 30), device)
    out, lse, _, _ = passes._flash_attn_forward(q, k, v, **PLAIN, return_softmax=False)
    gradients = spoilt(q, k, v)
    passes._flash_attn_backward(dout, q, k, v, out, lse.mT, *gradients, **PLAIN, deterministic=False)
    assert_near(gradients, expected(q, k, v, dout)[2:])


def test_they_record_no_gradient_and_fill_only_the_buffers_given(passes, device):
    q, k, v, dout = inputs((1, 20), (1, 20), device)
    out, lse, _, _ = passes._flash_attn_forward(q.requires_grad_(), k, v, **PLAIN, return_softmax=False)
    (dk,) = spoilt(k)
    passes._flash_attn_backward(dout, q, k, v, out, lse, None, dk, None, **PLAIN, deterministic=False)
    assert not out.requires_grad
    assert_near([dk], expected(q, k, v, dout)[3:4])


def test_buffers_that_overlap_are_refused_under_the_profiler(passes, device):
    q, k, v, dout = inputs((1, 20), (1, 20), device)
    out, lse, _, _ = passes._flash_attn_forward(q, k, v, **PLAIN, return_softmax=False)
    dq, dk = spoilt(q, k)
    for buffers, refusal in (((dq, dk, dk[:]), "dv overlaps dk"), ((dout[:], dk, None), "dq overlaps dout")):
        with torch.autograd.profiler.profile(), pytest.raises(InvalidArgument, match=refusal):
            passes._flash_attn_backward(dout, q, k, v, out, lse, *buffers, **PLAIN, deterministic=False)


def integers(device, *rows):
    return [torch.tensor(row, dtype=torch.int32, device=device) for row in rows]


def test_leftpad_k_and_seqused_k_cut_each_sequence_s_keys(passes, device):
    q, k, v, dout = inputs((10,), (50,), device)
    *starts, pads, ends = integers(device, [0, 4, 10], [0, 20, 50], [3, 11], [18, 30])
    out, *_ = passes._flash_attn_varlen_forward(
        q, k, v, *starts, 6, 30, 0.0, None, True, leftpad_k=pads, seqused_k=ends
    )
    seen = [*range(3, 18), *range(31, 50)]
    assert_near([out], expected(q, k[seen], v[seen], dout, [0, 4, 10], [0, 15, 34], causal=True)[:1])


def test_the_forward_pass_reads_pages(passes, device):
    q, k, v, dout = inputs((5,), (3, 8), device)
    *starts, table = integers(device, [0, 5], [0, 13], [[2, 0]])
    out, *_ = passes._flash_attn_varlen_forward(q, k, v, *starts, 5, 13, 0.0, None, True, block_table=table)
    keys, values = (x[[2, 0]].flatten(0, 1)[:13] for x in (k, v))
    assert_near([out], expected(q, keys, values, dout, [0, 5], [0, 13], causal=True)[:1])


def test_num_splits_comes_last_and_changes_nothing(passes, device):
    q, k, v, dout = inputs((5,), (40,), device)
    call = q, k, v, *integers(device, [0, 5], [0, 40]), 5, 40, *PLAIN.values()
    by_name = passes._flash_attn_varlen_forward(*call, num_splits=1)[0]
    assert_near([by_name], expected(q, k, v, dout, [0, 5], [0, 40])[:1])
    assert torch.equal(passes._flash_attn_varlen_forward(*call, False, None, None, None, False, 4)[0], by_name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dropout_p": 0.5}, "rng_state is None"),
        ({"dk": torch.ones(1, 6, 4, 32, dtype=torch.bfloat16)}, r"dk has shape \[1, 6, 4, 32\]"),
        ({"dv": torch.ones(1, 6, 2, 32)}, "dv has dtype float32"),
        ({"softcap": None}, "softcap is None"),
    ],
)
def test_a_wrong_backward_call_is_refused_before_it_writes(passes, change, message):
    q, k, v, dout = inputs((1, 6), (1, 6))
    out, lse, _, _ = passes._flash_attn_forward(q, k, v, **PLAIN, return_softmax=False)
    buffers = dict(zip(("dq", "dk", "dv"), spoilt(q, k, v), strict=True))
    with pytest.raises(InvalidArgument, match=message):
        passes._flash_attn_backward(dout, q, k, v, out, lse, **buffers | PLAIN | change, deterministic=False)
    assert all(x.isnan().all() for x in buffers.values())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"leftpad_k": torch.tensor([7])}, "leftpad_k has an entry that is negative or more"),
        ({"leftpad_k": torch.tensor([1, 1])}, r"leftpad_k has shape \[2\]; expected \[1\]"),
        ({"leftpad_k": torch.tensor([1]), "block_table": torch.tensor([[0]])}, "leftpad_k is for packed keys"),
        ({"cu_seqlens_q": None}, "cu_seqlens_q is None"),
        ({"num_splits": "many"}, "num_splits is"),
    ],
)
def test_wrong_lengths_are_refused(passes, change, message):
    starts = torch.tensor([0, 6])
    lengths = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": 6, "max_seqlen_k": 6}
    with pytest.raises(InvalidArgument, match=message):
        passes._flash_attn_varlen_forward(*inputs((6,), (6,))[:3], **lengths | PLAIN | change)
