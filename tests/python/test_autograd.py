"""How the functions behave inside PyTorch's autograd. tests/contract checks the gradients' values."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import harken
from harken import _native, flash_attn_func

STARTS = torch.tensor([0, 5, 12])


@pytest.fixture
def qkv():
    return torch.randn(1, 12, 3, 2, 8, generator=torch.Generator().manual_seed(0)).requires_grad_()


def gradient(out, leaf):
    return torch.autograd.grad(out.square().sum(), leaf)[0]


def test_stacked_forms_have_the_gradients_of_their_slices(qkv):
    want = gradient(flash_attn_func(*qkv.unbind(2)), qkv)
    assert torch.equal(gradient(harken.flash_attn_qkvpacked_func(qkv), qkv), want)
    assert torch.equal(gradient(harken.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:]), qkv), want)

    lengths = STARTS, STARTS, 7, 7
    want = gradient(harken.flash_attn_varlen_func(*qkv[0].unbind(1), *lengths), qkv)
    assert torch.equal(gradient(harken.flash_attn_varlen_qkvpacked_func(qkv[0], STARTS.numpy(), 7), qkv), want)
    assert torch.equal(
        gradient(harken.flash_attn_varlen_kvpacked_func(qkv[0, :, 0], qkv[0, :, 1:], *lengths), qkv), want
    )


@pytest.mark.parametrize("place", range(4))
def test_any_one_input_may_require_a_gradient(qkv, place):
    def gradient_given(wanted):
        inputs = [x.detach().requires_grad_(i in wanted) for i, x in enumerate([*qkv.unbind(2), torch.ones(2).half()])]
        return gradient(flash_attn_func(*inputs[:3], learnable_sink=inputs[3]), inputs[place])

    assert torch.equal(gradient_given({place}), gradient_given(range(4)))
    assert gradient_given({place}).all()


def test_a_loss_on_the_lse_alone(qkv):
    q, k, v = qkv.unbind(2)
    want = gradient((torch.einsum("bihd,bjhd->bhij", q, k) / 8**0.5).logsumexp(-1), qkv)
    torch.testing.assert_close(gradient(flash_attn_func(q, k, v, return_softmax_lse=True)[1], qkv), want)


def test_out_carries_the_gradient(qkv):
    memory = torch.zeros(2, 12, 2, 8)
    out = memory[1:]
    assert flash_attn_func(*qkv.unbind(2), out=out) is out
    assert torch.equal(gradient(memory, qkv), gradient(flash_attn_func(*qkv.unbind(2)), qkv))
    with pytest.raises(harken.InvalidArgument, match=r"out has shape \[2, 12, 2, 8\]"):
        flash_attn_func(*qkv.unbind(2), out=torch.zeros(2, 12, 2, 8))
    with pytest.raises(harken.InvalidArgument, match="out is of type ndarray"):
        flash_attn_func(*qkv.unbind(2), out=np.zeros((1, 12, 2, 8), np.float32))


@pytest.mark.parametrize("watcher", [nullcontext, torch.autograd.profiler.profile])
def test_out_may_not_be_an_input(qkv, watcher):
    q, k, v = (x.clone() for x in qkv.unbind(2))
    with watcher(), pytest.raises(harken.InvalidArgument, match="overlap"):
        flash_attn_func(q, k, v, out=k)
    assert torch.equal(k, qkv[:, :, 1])


@pytest.mark.parametrize("watcher", [nullcontext, torch.autograd.profiler.profile])
def test_pytorchs_switch_makes_the_backward_pass_deterministic(qkv, watcher, monkeypatch):
    with watcher():
        out = harken.flash_attn_qkvpacked_func(qkv).sum()
        asked = []
        monkeypatch.setattr(_native, "run", lambda *call: asked.append(call[-1].get("deterministic", False)))
        try:
            for mode in (True, False):
                torch.use_deterministic_algorithms(mode)
                out.backward(retain_graph=True)
        finally:
            torch.use_deterministic_algorithms(False)
    assert asked == [True, False]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout_mask(qkv, reentrant):
    def layers(x):
        first = harken.flash_attn_qkvpacked_func(x, 0.4)
        return flash_attn_func(first, x[:, :, 1], x[:, :, 2], 0.4)

    torch.manual_seed(0)
    want = gradient(layers(qkv), qkv)
    torch.manual_seed(0)
    checkpoint(layers, qkv, use_reentrant=reentrant).square().sum().backward()
    assert torch.equal(qkv.grad, want)


def test_calls_without_dropout_and_refused_ones_leave_the_generator_alone(qkv):
    before = torch.get_rng_state()
    harken.flash_attn_qkvpacked_func(qkv).sum().backward()
    harken.explain(harken.flash_attn_qkvpacked_func, qkv, 0.5)
    with pytest.raises(harken.InvalidArgument):
        harken.flash_attn_qkvpacked_func(qkv, 0.5, softcap=-1.0)
    assert torch.equal(torch.get_rng_state(), before)


def test_numpy_dropout_follows_numpys_generator(qkv):
    def draw(seed):
        np.random.seed(seed)
        return harken.flash_attn_qkvpacked_func(qkv.detach().numpy(), 0.5)

    assert (draw(0) == draw(0)).all()
    assert (draw(0) != draw(1)).any()


@pytest.mark.parametrize("training", [True, False])
def test_autocast_brings_mixed_inputs_to_its_type(qkv, training):
    q, k, v = qkv.unbind(2)
    want = flash_attn_func(q.bfloat16(), k.bfloat16(), v.bfloat16())
    with torch.autocast("cpu", torch.bfloat16), torch.set_grad_enabled(training):
        out = flash_attn_func(q, k, v.bfloat16())
        assert flash_attn_func(q, k, v, out=torch.empty(q.shape)).dtype == torch.float32
    assert out.dtype == torch.bfloat16
    assert torch.equal(out, want)
    assert not training or torch.equal(gradient(out, qkv), gradient(want, qkv))


def test_a_changed_input_is_an_error(qkv):
    starts = STARTS.clone()
    out = harken.flash_attn_varlen_qkvpacked_func(qkv[0], starts, 7)
    starts[1] = 6
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(out, qkv)


def merged(qkv):
    out, lse = qkv[:, :, 0], qkv[:, :, 1, :, 0].mT
    return harken.merge_attn_states(out, lse, 2 * out, -lse)[0]


@pytest.mark.parametrize("function", [harken.flash_attn_qkvpacked_func, merged])
@pytest.mark.parametrize("loss", [torch.sum, torch.norm])
def test_a_second_derivative_is_an_error(qkv, function, loss):
    (first,) = torch.autograd.grad(loss(function(qkv)), qkv, create_graph=True)
    assert torch.equal(first, torch.autograd.grad(loss(function(qkv)), qkv)[0])
    with pytest.raises(harken.Unsupported, match="no second derivatives"):
        torch.autograd.grad(first.square().sum() + qkv.sum(), qkv)


@pytest.mark.parametrize("watcher", [nullcontext, torch.autograd.profiler.profile])
def test_incoming_gradients_that_are_not_plain_memory(qkv, watcher):
    with watcher():
        out = harken.flash_attn_qkvpacked_func(qkv)
    assert not torch.autograd.grad(out.sgn().sum(), qkv, retain_graph=True)[0].any()
    dout = out.detach().relu()
    want = torch.autograd.grad(out, qkv, dout, retain_graph=True)[0]
    assert torch.equal(torch.autograd.grad(out, qkv, dout.to_sparse())[0], want)


def test_inference_mode_records_nothing_even_with_grad_enabled(qkv):
    with torch.inference_mode(), torch.enable_grad():
        assert not harken.flash_attn_qkvpacked_func(qkv).requires_grad


def test_gradients_that_harken_lacks_are_refused(qkv):
    q, k, v = qkv.unbind(2)
    with pytest.raises(harken.Unsupported, match=r"^alibi_slopes requires a gradient"):
        flash_attn_func(q, k, v, alibi_slopes=torch.ones(2, requires_grad=True))
    with pytest.raises(harken.Unsupported, match=r"^q requires a gradient"):
        harken.flash_attn_with_kvcache(q, k, v)
    with pytest.raises(harken.Unsupported, match=r"^k requires a gradient"):
        flash_attn_func(q.detach().numpy(), k, v)


def test_the_sink_of_a_row_without_keys_gets_the_gradient_of_its_lse(qkv):
    sink, nothing = torch.tensor([0.5, -3.0], requires_grad=True), torch.zeros(1, 0, 2, 8)
    _, lse = flash_attn_func(qkv[:, :, 0], nothing, nothing, learnable_sink=sink, return_softmax_lse=True)
    assert torch.autograd.grad(lse.sum(), sink)[0].tolist() == [12, 12]
