"""FP8 in Python: its frameworks, its refusals, the compiler, and the helper that quantises."""

import ml_dtypes
import numpy as np
import pytest
import torch

import harken
from harken import InvalidArgument, Unsupported
from harken.torch import quantize_fp8

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def tensors(batch=2):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(batch, length, heads, 16, generator=generator) for length, heads in ((5, 4), (9, 2), (9, 2))]


def test_ml_dtypes_gives_pytorchs_bits():
    call = quantize_fp8(*tensors())
    arrays = {
        name: x.view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn) if name in "qkv" else x.numpy()
        for name, x in call.items()
    }
    out = harken.flash_attn_func(**arrays | {"q_descale": np.float32(0.25)})
    assert out.dtype == ml_dtypes.bfloat16
    assert np.array_equal(out.astype(np.float32), harken.flash_attn_func(**call | {"q_descale": 0.25}).float())

    q, k, v = tensors()
    out = harken.flash_attn_func(q.numpy(), *(x.numpy().astype(ml_dtypes.float8_e5m2) for x in (k, v)))
    assert np.array_equal(out, harken.flash_attn_func(q, k.to(E5M2), v.to(E5M2)))


def test_stacked_tensors():
    qkv = torch.stack([x[:, :5, :2] for x in tensors()], 2).to(E4M3)
    descales = {"q_descale": 0.5, "k_descale": 2, "v_descale": 3.0}
    want = harken.flash_attn_func(*qkv.unbind(2), **descales)
    assert torch.equal(harken.flash_attn_qkvpacked_func(qkv, **descales), want)
    assert torch.equal(harken.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], **descales), want)


Q, K, V = tensors()
REFUSED = [
    ({"v": V.to(E5M2)}, "v has dtype float8_e5m2 but k has dtype float8_e4m3fn"),
    ({"v": V}, "v has dtype float32 but k has dtype float8_e4m3fn"),
    ({"q": Q.to(E4M3), "k": K, "v": V}, "k has dtype float32 but q has dtype float8_e4m3fn"),
    ({"q": Q.to(E4M3), "k": K.to(E5M2), "v": V.to(E5M2)}, "k has dtype float8_e5m2 but q has dtype float8_e4m3fn"),
    ({"q": Q.to(E5M2), "k": K.to(E5M2), "v": V.to(E5M2)}, "q has dtype float8_e5m2; expected .* float8_e4m3fn"),
    ({"k": K.to(torch.float8_e4m3fnuz)}, "k has dtype float8_e4m3fnuz; expected"),
    ({"k": K.to(E4M3).view(torch.uint8)}, "k has dtype uint8; expected .*float8_e4m3fn"),
    ({"q": Q.to(E4M3), "out": Q.to(E4M3)}, "out has dtype float8_e4m3fn; expected float16, bfloat16 or float32"),
    ({"out": Q.bfloat16()}, "out has dtype bfloat16 but q has dtype float32"),
    ({"learnable_sink": torch.ones(4).to(E4M3)}, "learnable_sink has dtype float8_e4m3fn"),
    ({"q_descale": 1.0}, "q_descale is given, but q has dtype float32"),
    ({"k": K, "v": V, "v_descale": torch.ones(2)}, "v_descale is given, but v has dtype float32"),
    ({"k_descale": torch.ones(4)}, r"k_descale has shape \[4\]; expected one that broadcasts to \[2, 2\]"),
    ({"k_descale": torch.ones(3, 2)}, r"k_descale has shape \[3, 2\]"),
    ({"k_descale": torch.ones(1, 2, 2)}, r"k_descale has shape \[1, 2, 2\]"),
    ({"k_descale": torch.ones(2).half()}, "k_descale has dtype float16; expected float32"),
    ({"k_descale": torch.ones(2).double()}, "k_descale has dtype float64; expected float32"),
    ({"k_descale": float("nan")}, "k_descale is nan; expected a finite number"),
    ({"k_descale": 1e39}, "k_descale is inf; expected a finite number"),
    ({"k_descale": True}, "k_descale is True; expected a number"),
    ({"k_descale": [1.0, 2.0]}, r"k_descale is \[1.0, 2.0\]; expected a number or a float32 tensor"),
]


@pytest.mark.parametrize(("change", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_refused(change, message):
    with pytest.raises(InvalidArgument, match=f"^{message}"):
        harken.flash_attn_func(**{"q": Q, "k": K.to(E4M3), "v": V.to(E4M3)} | change)


def test_refused_writes():
    cache, slots = torch.zeros(2, 4, 2, 16).to(E4M3), torch.arange(3)
    call = {"key": K[0], "value": V[0], "key_cache": cache, "value_cache": cache.clone(), "slot_mapping": slots}
    one_cache = {"value": call["key"], "value_cache": cache}
    for change, message in [
        ({"key": K[0].to(E5M2), "value": V[0].to(E5M2)}, "key has dtype float8_e5m2 but key_cache has"),
        ({"value": V[0].to(E4M3)}, "value has dtype float8_e4m3fn but key has"),
        ({"value_cache": cache.float()}, "value_cache has dtype float32 but key_cache has"),
        ({"k_descale": 0.0}, "k_descale is 0; expected a finite number other than 0"),
        ({"v_descale": torch.ones(1, 2)}, r"v_descale has shape \[1, 2\]; expected one that broadcasts to \[2\]"),
        (one_cache | {"k_descale": 2.0, "v_descale": 3.0}, "key_cache overlaps value_cache"),
        (one_cache | {"k_descale": 2.0}, "key_cache overlaps value_cache"),
    ]:
        with pytest.raises(InvalidArgument, match=f"^{message}"):
            harken.reshape_and_cache_flash(**call | change)
    assert not cache.float().any()
    harken.reshape_and_cache_flash(**call | one_cache, k_descale=2.0, v_descale=2.0)
    assert torch.equal(cache[0, :3].float(), (K[0, :3] / 2).to(E4M3).float())
    with pytest.raises(InvalidArgument, match=r"^out_a has dtype float8_e4m3fn"):
        harken.merge_attn_states(*[Q.to(E4M3), torch.zeros(2, 4, 5)] * 2)


@pytest.mark.parametrize("watched", [False, True])
def test_there_are_no_gradients(watched):
    def loss(q):
        return harken.flash_attn_func(q, K.to(E4M3), V.to(E4M3)).sum()

    with pytest.raises(Unsupported, match="a call with FP8 tensors has no gradients"):
        torch.func.grad(loss)(Q) if watched else loss(Q.clone().requires_grad_())


def step(q, k, v, descale, number):
    """Every operator that takes descales."""
    k_cache, v_cache = torch.zeros(2, 2, 16, 2, 16).to(E4M3).unbind()
    descales = {"k_descale": descale, "v_descale": number}
    harken.reshape_and_cache_flash(k[0], v[0], k_cache, v_cache, torch.arange(9), **descales)
    appended = harken.flash_attn_with_kvcache(q, k_cache, v_cache, k[:, :2], v[:, :2], cache_seqlens=9, **descales)
    read = harken.flash_attn_with_kvcache(q.to(E4M3), k_cache, v_cache, q_descale=number, **descales)
    into = harken.flash_attn_func(q.to(E4M3), k_cache, v_cache, out=torch.empty_like(q), **descales)
    return appended, read, into, harken.flash_attn_func(**quantize_fp8(q, k, v)), k_cache.float()


def test_compiled_calls_give_the_same_bits():
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for number in (0.5, 0.03, 7.0):
        arguments = Q, K, V, torch.tensor([number, 2]), number
        torch.testing.assert_close(compiled(*arguments), step(*arguments), rtol=0, atol=0)


def test_quantize_gives_each_sequence_and_kv_head_the_whole_range():
    q, k, v = (x * torch.tensor([1e-3, 1e3])[:, None, None, None] for x in tensors())
    k[:, :, 1] *= 50
    v[0, :, 0] = 0
    call = quantize_fp8(q, k, v)
    for name, x in zip("qkv", (q, k, v), strict=True):
        stored = call[name].float().unflatten(2, (2, -1))
        assert stored.abs().amax((1, 3, 4)).tolist() == [[0 if name == "v" else 448, 448], [448, 448]]
        back = (stored * call[f"{name}_descale"][:, None, :, None, None]).flatten(2, 3)
        assert ((back - x).norm(dim=-1) <= 2**-4 * x.norm(dim=-1)).all()


def test_quantize_packed_sequences_as_if_alone():
    q, k, v = tensors()
    want = quantize_fp8(q, k, v)
    padded = [torch.cat([x.flatten(0, 1), torch.full_like(x[0], 1e9)]) for x in (q, k, v)]
    found = quantize_fp8(*padded, torch.tensor([0, 5, 5, 10]).int(), torch.tensor([0, 9, 9, 18]))
    for name in "qkv":
        assert torch.equal(found[name].float().unflatten(0, (3, -1))[:2], want[name].float())
        assert torch.equal(found[f"{name}_descale"][[0, 2]], want[f"{name}_descale"])
    with pytest.raises(InvalidArgument, match=r"^q has shape \[15, 4, 16\]; expected \[B, S, H, D\]"):
        quantize_fp8(*padded)
