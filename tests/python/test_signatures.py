"""Callers pass FlashAttention-2's arguments by position, and some inspect the signatures."""

import inspect

import numpy as np
import pytest

import harken

OPTIONS = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
DESCALES = "q_descale=None, k_descale=None, v_descale=None"
MASKS = "key_ranges=None, attn_mask=None, key_indices=None, index_block_size=(1, 1)"
SCORES = f"qv=None, {MASKS}, learnable_sink=None, {DESCALES}"
COMMON = f"{SCORES}, return_softmax_lse=False, invariance='batch', provider=None"
USED = "seqused_q=None, seqused_k=None"
LENGTHS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"(q, k, v, {OPTIONS}, out=None, *, {USED}, {COMMON})",
    "flash_attn_qkvpacked_func": f"(qkv, {OPTIONS}, out=None, *, {USED}, {COMMON})",
    "flash_attn_kvpacked_func": f"(q, kv, {OPTIONS}, out=None, *, {USED}, {COMMON})",
    "flash_attn_varlen_qkvpacked_func": f"(qkv, cu_seqlens, max_seqlen, {OPTIONS}, out=None, *, {USED}, {COMMON})",
    "flash_attn_varlen_kvpacked_func": f"(q, kv, {LENGTHS}, {OPTIONS}, out=None, *, {USED}, {COMMON})",
    "flash_attn_varlen_func": (
        f"(q, k, v, {LENGTHS}, {OPTIONS}, block_table=None, out=None, *, {USED}, v_block_table=None, "
        f"share_prefixes=False, {COMMON})"
    ),
}
SERVING_SIGNATURES = {
    "flash_attn_with_kvcache": (
        "(q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
        "cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
        "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
        "return_softmax_lse=False, out=None, *, v_block_table=None, share_prefixes=False, "
        f"{SCORES}, invariance='batch', provider=None)"
    ),
    "reshape_and_cache_flash": (
        "(key, value, key_cache, value_cache, slot_mapping, *, k_descale=None, v_descale=None, provider=None)"
    ),
    "merge_attn_states": "(out_a, lse_a, out_b, lse_b, *, provider=None)",
}


@pytest.mark.parametrize("name", SIGNATURES | SERVING_SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(getattr(harken, name)).parameters.values()
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    assert str(bare) == (SIGNATURES | SERVING_SIGNATURES)[name]
    assert name in harken.__all__


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_function_passes_on_every_option(name):
    qkv = np.random.default_rng(0).standard_normal((1, 6, 3, 2, 4), np.float32)
    tensors = {"qkv": qkv, "kv": qkv[:, :, 1:], "q": qkv[:, :, 0], "k": qkv[:, :, 1], "v": qkv[:, :, 2]}
    function = getattr(harken, name)
    arguments = []
    for parameter in inspect.signature(function).parameters:
        if parameter in tensors:
            arguments.append(tensors[parameter][0] if "varlen" in name else tensors[parameter])
        elif parameter.startswith(("cu_", "max_")):
            arguments.append(np.array([0, 6]) if parameter.startswith("cu_") else 6)
    options = {"softmax_scale": 0.3, "causal": True, "window_size": (2, 2), "softcap": 1.5}
    options |= {"alibi_slopes": np.float32([0.1, 0.2]), "learnable_sink": np.float32([1, 2])}
    options |= {"qv": qkv[:, ::-1, 0], "key_indices": np.arange(18).reshape(1, 6, 1, 3) % 7}
    want, want_lse = harken.flash_attn_func(*(tensors[x] for x in "qkv"), **options, return_softmax_lse=True)
    if "varlen" in name:
        options |= {name: options[name][0] for name in ("qv", "key_indices")}

    out, lse, s_dmask = function(*arguments, **options, return_attn_probs=True)
    np.testing.assert_array_equal(out.reshape(want.shape), want)
    np.testing.assert_array_equal(lse.reshape(want_lse.shape), want_lse)
    assert s_dmask is None
    assert function(*arguments, 0.5, return_attn_probs=True)[2].shape == (1, 2, 128, 128)
    assert function(*arguments, out=out) is out
    assert len(function(*arguments, return_softmax_lse=True)) == 2
    for refused in ({"dropout_p": 1.5}, {"invariance": "row"}, {"provider": "none"}, {"deterministic": "yes"}):
        with pytest.raises(harken.Error, match=next(iter(refused))):
            function(*arguments, **refused)
