"""Every way to a backward pass gives it the bits that rounding `out` dropped."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from means import HALVES, assert_accurate, gradients, inputs, shares_of_bound
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import attention
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint
from torch_calls import (
    assert_same_bits,
    fresh_compiler,  # noqa: F401 - A fixture.
    spy_on_passes,
)

import harken
from harken import _native, flash_attn_func
from harken.bench import backward
from harken.torch import _passes, _sdpa

HAS_GPU = any(provider.available for provider in harken.providers() if provider.name in ("hopper", "ampere"))
DEVICES = ["cpu", "cuda"] if HAS_GPU and torch.cuda.is_available() else ["cpu"]
aten = torch.ops.aten


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


def packed(q, k, v):
    starts = [torch.tensor([0, x.shape[1]], device=q.device) for x in (q, k)]
    return harken.flash_attn_varlen_kvpacked_func(q[0], torch.stack([k[0], v[0]], 1), *starts, 128, 2048)[None]


def operator(q, k, v):
    options = None, 0.0, False, -1, -1, 0, 0, 0.0, False, False, None
    return torch.ops.harken.attention(q, k, v, *[None] * 7, 0, 0, None, *options)[0]


def exported_without_gradients(q, k, v):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return flash_attn_func(q, k, v)

    with torch.no_grad():
        program = torch.export.export(Model(), (q.detach(), k.detach(), v.detach()))
    return program.module()(q, k, v)


def merged(q, k, v):
    parts = [flash_attn_func(q, k[:, x], v[:, x], return_softmax_lse=True) for x in (slice(700), slice(700, None))]
    return harken.merge_attn_states(*parts[0], *parts[1])[0]


ROUTES = {
    "eager": flash_attn_func,
    "out": lambda q, k, v: flash_attn_func(q, k, v, out=torch.empty_like(q)),
    "packed": packed,
    "checkpoint": lambda *qkv: checkpoint(flash_attn_func, *qkv, use_reentrant=False),
    "compiled": lambda *qkv: torch.compile(flash_attn_func, fullgraph=True)(*qkv),
    "vmap": lambda *qkv: torch.vmap(flash_attn_func)(*(x[None] for x in qkv))[0],
    "operator": operator,
    "exported": exported_without_gradients,
    "merged": merged,
}


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("route", ROUTES)
def test_gradients_meet_the_bound_where_keys_and_values_have_a_mean(route, dtype, device):
    assert_accurate(ROUTES[route], dtype, device)


def gradients_without_remainder(q, k, v, dout, out, lse):
    with torch.no_grad():
        call = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "dout": dout, "deterministic": True}
        return tuple(_passes.backward(call).values())


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_these_inputs_need_the_remainder(dtype):
    q, k, v, dout = inputs(dtype)
    found = gradients_without_remainder(q, k, v, dout, *flash_attn_func(q, k, v, return_softmax_lse=True))
    assert shares_of_bound(found, q, k, v, dout)[0] > 2


@pytest.fixture
def remainders(monkeypatch):
    """For each forward pass, whether it wrote a remainder."""
    found, run = [], _native.run

    def spy(framework_of, operation, call):
        results = run(framework_of, operation, call)
        if operation == _native.FORWARD:
            found.append("out_remainder" in call | results)
        return results

    monkeypatch.setattr(_native, "run", spy)
    return found


@pytest.mark.parametrize("route", ["eager", "compiled"])
def test_only_a_16_bit_call_with_gradients_keeps_one_and_it_runs_once(route, remainders):
    q, k, v, dout = inputs(torch.bfloat16, keys=16)
    gradients(ROUTES[route], q, k, v, dout)
    gradients(ROUTES[route], *inputs(torch.float32, keys=16))
    with torch.no_grad():
        ROUTES[route](q, k, v)
    assert remainders == [True, False, False]


def test_the_benchmark_times_the_backward_pass_that_autograd_runs(remainders):
    q, k, v, dout = inputs(torch.bfloat16)
    with torch.no_grad():
        call = backward.of(lambda x: partial(flash_attn_func, x.q, x.k, x.v), SimpleNamespace(q=q, k=k, v=v, dout=dout))
        found = call()
    assert remainders == [True]
    assert max(shares_of_bound(found, q, k, v, dout)) <= 1


@pytest.fixture
def flash(device):
    """aten's forward operator, with harken's kernels behind both passes."""
    activation = _sdpa.Activation(device.upper())
    yield lambda q, k, v, p=0.0: aten._flash_attention_forward(q, k, v, None, None, 128, k.shape[1], p, False, False)
    activation.remove()


def flash_backward(q, k, v, dout, out, lse, rng_state, unused):
    with torch.no_grad():
        lengths = None, None, 128, k.shape[1]
        return aten._flash_attention_backward(dout, q, k, v, out, lse, *lengths, 0.0, False, rng_state, unused)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("compiled", [False, True])
def test_atens_operators_carry_it(flash, compiled, dtype, device, remainders):
    def attend(q, k, v):
        if device == "cpu":
            return flash(q, k, v)[0]
        with attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION):
            heads_first = [x.transpose(1, 2) for x in (q, k, v)]
            return torch.nn.functional.scaled_dot_product_attention(*heads_first).transpose(1, 2)

    assert_accurate(torch.compile(attend, fullgraph=True) if compiled else attend, dtype, device)
    assert remainders == [True]


@pytest.mark.usefixtures("flash")
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("compiled", [False, True])
def test_varlen_attn_carries_it(compiled, dtype, device, remainders):
    starts = [torch.tensor([0, length], dtype=torch.int32, device=device) for length in (128, 2048)]

    def attend(q, k, v):
        return varlen_attn(q[0], k[0], v[0], *starts, 128, 2048)[None]

    assert_accurate(torch.compile(attend, fullgraph=True) if compiled else attend, dtype, device)
    assert remainders == [True]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_atens_operator_keeps_none_without_gradients(flash, mode, device, remainders):
    q, k, v, _ = inputs(torch.bfloat16, device, keys=16)
    with mode():
        flash(q, k, v)
    assert remainders == [False]


@pytest.fixture
def _deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("_deterministic")
@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_one_that_a_copy_of_unused_lost_is_made_again(flash, dropout_p, device, monkeypatch):
    tensors, passes = inputs(torch.bfloat16, device), spy_on_passes(monkeypatch)
    torch.manual_seed(0)
    with saved_tensors_hooks(torch.clone, lambda x: x):
        found = gradients(lambda *qkv: flash(*qkv, dropout_p)[0], *tensors)
    assert passes == ["forward", "forward", "backward"]
    torch.manual_seed(0)
    assert_same_bits(found, gradients(lambda *qkv: flash_attn_func(*qkv, dropout_p), *tensors))


@pytest.mark.usefixtures("_deterministic")
@pytest.mark.parametrize("carried", [True, False])
@pytest.mark.parametrize("change", ["merged", "merged_in_place", "other_values"])
def test_another_out_is_used_as_given(flash, change, carried, device):
    q, k, v, dout = inputs(torch.bfloat16, device)
    block = q, k[:, :1024], v[:, :1024]
    *own, rng_state, unused, _ = (x.detach() for x in flash(*block))
    with torch.no_grad():
        other = flash_attn_func(q, k, v, return_softmax_lse=True)
        if change == "merged_in_place":
            other = [mine.copy_(theirs) for mine, theirs in zip(own, other, strict=True)]
        elif change == "other_values":
            other = own[0] + 0.25, own[1]
    found = flash_backward(*block, dout, *other, rng_state, unused if carried else unused.clone())
    assert_same_bits(found, gradients_without_remainder(*block, dout, *other))
