"""FlashAttention-3's stand-in: its signatures, and every function but the cache call."""

import inspect

import pytest
import torch

import harken
from compat.plain import assert_lse, assert_near, compiled, expected, inputs

DESCALES = "q_descale=None k_descale=None v_descale=None"
MASK = "window_size=(-1,-1) attention_chunk=0"
OPTIONS = f"""softmax_scale=None causal=False qv=None {DESCALES} {MASK} softcap=0.0 num_splits=1 pack_gqa=None
    deterministic=False sm_margin=0 return_attn_probs=False"""
SIGNATURES = {
    "flash_attn_func": f"q k v {OPTIONS}",
    "flash_attn_qkvpacked_func": f"""qkv softmax_scale=None causal=False {DESCALES} {MASK} softcap=0.0
        deterministic=False num_heads_q=None sm_margin=0 return_attn_probs=False""",
    "flash_attn_varlen_func": f"""q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q=None
        seqused_k=None {OPTIONS}""",
    "flash_attn_with_kvcache": f"""q k_cache v_cache k=None v=None qv=None rotary_cos=None rotary_sin=None
        cache_seqlens=None cache_batch_idx=None cache_leftpad=None page_table=None cu_seqlens_q=None
        cu_seqlens_k_new=None max_seqlen_q=None rotary_seqlens=None {DESCALES} softmax_scale=None causal=False {MASK}
        softcap=0.0 rotary_interleaved=True scheduler_metadata=None num_splits=0 pack_gqa=None sm_margin=0
        return_softmax_lse=False""",
    "flash_attn_combine": "out_partial lse_partial out=None out_dtype=None",
    "get_scheduler_metadata": f"""batch_size max_seqlen_q max_seqlen_k num_heads_q num_heads_kv headdim cache_seqlens
        qkv_dtype=torch.bfloat16 headdim_v=None cu_seqlens_q=None cu_seqlens_k_new=None cache_leftpad=None
        page_size=None max_seqlen_k_new=0 causal=False {MASK} has_softcap=False num_splits=0 pack_gqa=None
        sm_margin=0""",
}
MASKS = [{}, {"causal": True, "window_size": (5, 3), "softmax_scale": 0.4, "softcap": 2.0}, {"window_size": (4, 2)}]
MODES = pytest.mark.parametrize("mode", [lambda function: function, compiled], ids=["eager", "compiled"])


@pytest.fixture(autouse=True)
def _no_compiled_graphs():
    torch.compiler.reset()


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(fa3, name):
    parameters = inspect.signature(getattr(fa3, name)).parameters.values()
    assert [str(x.replace(annotation=x.empty)).replace(" ", "") for x in parameters] == SIGNATURES[name].split()


def assert_trains(results, leaves, dout, want):
    out, lse = results
    assert_lse(lse, want[1])
    assert lse.is_contiguous()
    assert_near([out, *torch.autograd.grad(out, leaves, dout)], [want[0], *want[2:]])


@pytest.mark.parametrize(("options", "mode"), [*((x, lambda function: function) for x in MASKS), (MASKS[1], compiled)])
def test_dense(fa3, device, options, mode):
    *leaves, dout = (x.requires_grad_() for x in inputs((2, 19), (2, 30), device))
    results = mode(fa3.flash_attn_func)(*leaves, deterministic=True, return_attn_probs=True, **options)
    assert_trains(results, leaves, dout, expected(*leaves, dout, **options))
    assert torch.equal(fa3.flash_attn_func(*leaves, num_splits=7, pack_gqa=True, sm_margin=8, **options), results[0])


@MODES
@pytest.mark.parametrize("grouped", [False, True])
def test_qkv_in_one_tensor(fa3, device, grouped, mode):
    q, k, v, dout = inputs((2, 19), (2, 19), device)
    if not grouped:
        q, dout = q[:, :, :2], dout[:, :, :2]
    join, heads = (torch.cat, 4) if grouped else (torch.stack, None)
    qkv = join([q, k, v], 2).requires_grad_()
    results = mode(fa3.flash_attn_qkvpacked_func)(qkv, num_heads_q=heads, return_attn_probs=True, **MASKS[1])
    out, lse, *gradients = expected(q, k, v, dout, **MASKS[1])
    assert_trains(results, qkv, dout, [out, lse, join(gradients, 2)])


@pytest.mark.parametrize(("heads", "num_heads_q"), [((8,), None), ((8,), 3), ((8,), 8), ((8,), 0), ((3, 2), 4)])
def test_a_wrong_num_heads_q_is_refused(fa3, heads, num_heads_q):
    with pytest.raises(harken.InvalidArgument, match=f"num_heads_q is {num_heads_q}"):
        fa3.flash_attn_qkvpacked_func(torch.zeros(1, 5, *heads, 8), num_heads_q=num_heads_q)


@MODES
def test_packed(fa3, device, mode):
    *leaves, dout = (x.requires_grad_() for x in inputs((30,), (45,), device))
    starts = [0, 7, 30], [0, 20, 45]
    lengths = *(torch.tensor(x, dtype=torch.int32, device=device) for x in starts), 23, 25
    results = mode(fa3.flash_attn_varlen_func)(*leaves, *lengths, return_attn_probs=True, **MASKS[1])
    assert_trains(results, leaves, dout, expected(*leaves, dout, *starts, **MASKS[1]))


@pytest.mark.parametrize("packs_k", [False, True])
@pytest.mark.parametrize("packs_q", [False, True])
def test_used_rows_of_dense_or_packed_sides(fa3, device, packs_q, packs_k):
    q, k, v, dout = (x.requires_grad_() for x in inputs((2, 9), (2, 14), device))
    used = torch.tensor([[9, 4], [11, 6]], dtype=torch.int32, device=device)
    q_starts, k_starts = torch.tensor([[0, 9, 18], [0, 14, 28]], dtype=torch.int32, device=device)
    queries, q_starts, max_q = (q.flatten(0, 1), q_starts, 9) if packs_q else (q, None, None)
    *keys, k_starts, max_k = (k.flatten(0, 1), v.flatten(0, 1), k_starts, 14) if packs_k else (k, v, None, None)
    call = queries, *keys, q_starts, k_starts, max_q, max_k, *used, None, True
    out, lse = fa3.flash_attn_varlen_func(*call, return_attn_probs=True)
    assert (out.shape, lse.shape) == (queries.shape, (4, 18) if packs_q else (2, 4, 9))
    assert torch.equal(fa3.flash_attn_varlen_func(*call), out)
    out, lse = out.view_as(q), lse.view(4, 2, 9).transpose(0, 1) if packs_q else lse
    dq, dk, dv = torch.autograd.grad(out, (q, k, v), dout)
    for b, (rows, columns) in enumerate(used.T.tolist()):
        i, j = (slice(b, b + 1), slice(rows)), (slice(b, b + 1), slice(columns))
        want = expected(q[i], k[j], v[j], dout[i], causal=True)
        assert_near([out[i], dq[i], dk[j], dv[j]], [want[0], *want[2:]])
        assert_lse(lse.mT[i].mT, want[1])
        assert not any(x.any() for x in (out[b, rows:], dq[b, rows:], dk[b, columns:], dv[b, columns:]))


def test_a_row_without_keys_is_zero_and_its_lse_is_minus_infinity(fa3, device):
    q, k, v, _ = inputs((1, 5), (1, 2), device)
    out, lse = fa3.flash_attn_func(q, k, v, None, True, return_attn_probs=True)
    assert not out[:, :3].any()
    assert lse[0, 0].isneginf().tolist() == [True, True, True, False, False]


@pytest.mark.parametrize("function", list(SIGNATURES)[:4])
def test_a_negative_chunk_is_refused(fa3, function):
    x, starts = torch.zeros(1, 4, 2, 8), torch.tensor([0, 4])
    calls = {"flash_attn_qkvpacked_func": lambda x: [torch.stack([x] * 3, 2)]}
    calls["flash_attn_varlen_func"] = lambda x: [x[0], x[0], x[0], starts, starts, 4, 4]
    arguments = calls.get(function, lambda x: [x] * 3)
    with pytest.raises(harken.InvalidArgument, match=r"^attention_chunk is"):
        getattr(fa3, function)(*arguments(x), attention_chunk=-2)


@MODES
def test_qv_is_a_second_part_of_the_query(fa3, mode):
    q, k, v, qv = inputs((2, 5), (2, 9))
    joined = torch.cat([q, qv], -1), torch.cat([k, v], -1), torch.cat([v, v], -1)
    want = expected(*joined, joined[0], causal=True)[0][..., :32]
    assert_near([mode(fa3.flash_attn_func)(q, k, v, qv=qv, causal=True)], [want])
    varlen, keys = mode(fa3.flash_attn_varlen_func), (k.flatten(0, 1), v.flatten(0, 1))
    assert_near([varlen(q, *keys, None, torch.tensor([0, 9, 18]), None, 9, qv=qv, causal=True)], [want])


def test_fp8_inputs_and_their_descales(fa3, device):
    stored = torch.randn(3, 2, 6, 2, 32).to(torch.float8_e4m3fn)
    factors = torch.tensor([0.5, 0.3, 7])[:, None, None] * torch.tensor([[1, 2], [3, 4]])
    want = expected(*stored.float() * factors[:, :, None, :, None], stored[0].float(), causal=True)[0]
    options = {f"{name}_descale": x.to(device) for name, x in zip("qkv", factors, strict=True)} | {"causal": True}
    (q, k, v), starts = stored.to(device), torch.tensor([0, 6, 12], device=device)
    empty = {"k_cache": torch.zeros_like(k), "v_cache": torch.zeros_like(v), "cache_seqlens": 0, "k": k, "v": v}
    for out in (
        fa3.flash_attn_func(q, k, v, **options),
        fa3.flash_attn_qkvpacked_func(stored.to(device).movedim(0, 2), **options),
        fa3.flash_attn_varlen_func(q.flatten(0, 1), k, v, starts, None, 6, 6, **options),
        fa3.flash_attn_with_kvcache(q.flatten(0, 1), **empty, cu_seqlens_q=starts, max_seqlen_q=6, **options),
        fa3.flash_attn_with_kvcache(q, k, v, **options),
    ):
        assert out.dtype == torch.bfloat16
        assert_near([out.view_as(q)], [want])


@MODES
def test_combining_parts_of_the_keys_gives_attention_over_all(fa3, device, mode):
    q, k, v, dout = inputs((2, 5), (2, 30), device)
    parts = [fa3.flash_attn_func(q, k[:, i : i + 10], v[:, i : i + 10], return_attn_probs=True) for i in (0, 10, 20)]
    outs, lses = (torch.stack(x) for x in zip(*parts, strict=True))
    out, lse = mode(fa3.flash_attn_combine)(outs.float(), lses.mT, None, torch.bfloat16)
    want = expected(q, k, v, dout)
    assert out.dtype == torch.bfloat16
    assert_near([out], want[:1])
    assert_lse(lse, want[1].mT)
    assert lse.mT.is_contiguous()


@pytest.mark.parametrize(("parts", "out_dtype"), [(1, None), (6, None), (6, torch.float16)])
def test_combine_skips_empty_parts_and_fills_out(fa3, device, parts, out_dtype):
    outs, lses = torch.randn(parts, 2, 3, 3, 300), torch.randn(parts, 2, 3, 3) * 5
    lses[::2, 0], lses[:, 1, 2] = -torch.inf, -torch.inf
    want = (lses.double().softmax(0).nan_to_num()[..., None] * outs).sum(0)
    outs[lses.isneginf()] = torch.nan
    buffer = torch.full_like(outs[0], torch.nan, dtype=out_dtype, device=device)
    out, lse = fa3.flash_attn_combine(outs.to(device), lses.to(device), buffer, out_dtype)
    assert out is buffer
    assert_near([out], [want], out_dtype or torch.float32)
    assert_lse(lse, lses.logsumexp(0))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("out_partial", torch.zeros(2, 1, 5, 3, 8, dtype=torch.bfloat16)),
        ("lse_partial", torch.zeros(2, 1, 3, 5)),
        ("out", torch.zeros(2, 5, 3, 8)),
        ("out", torch.zeros(1, 5, 3, 8, dtype=torch.float16)),
        ("out_dtype", torch.int32),
    ],
)
def test_a_wrong_combine_is_refused(fa3, name, value):
    call = {"out_partial": torch.zeros(2, 1, 5, 3, 8), "lse_partial": torch.zeros(2, 1, 5, 3)}
    with pytest.raises(harken.InvalidArgument, match=f"^{name} "):
        fa3.flash_attn_combine(**call | {name: value})


@pytest.mark.parametrize("name", ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_qkvpacked_func"])
def test_harken_is_asked_for_deterministic_gradients_and_given_no_copies(fa3, monkeypatch, name):
    calls, x, starts = [], torch.zeros(1, 4, 3, 2, 8), torch.tensor([0, 4])
    arguments = {"flash_attn_func": x.unbind(2), "flash_attn_varlen_func": (*x[0].unbind(1), starts, starts, 4, 4)}
    monkeypatch.setattr(harken, name, lambda *args, **options: calls.append((args[0], options["deterministic"])))
    getattr(fa3, name)(*arguments.get(name, [x]), deterministic=True)
    assert [(first.data_ptr(), deterministic) for first, deterministic in calls] == [(x.data_ptr(), True)]
