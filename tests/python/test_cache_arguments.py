"""Wrong arguments to the cache call, scatter and merge are named, and nothing is written."""

import re

import numpy as np
import pytest
import torch

import harken


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def read_only(array):
    array.flags.writeable = False
    return array


def overlapping(*shape):
    return np.lib.stride_tricks.as_strided(ones(*shape), strides=[0] * len(shape))


def kvcache_call():
    caches = {name: np.zeros((2, 6, 1, 4), np.float32) for name in ("k_cache", "v_cache")}
    new = {"k": ones(2, 1, 1, 4), "v": ones(2, 1, 1, 4), "rotary_cos": ones(9, 2), "rotary_sin": ones(9, 2)}
    return {"q": ones(2, 1, 2, 4), **caches, **new, "cache_seqlens": np.int32([3, 5])}


def scatter_call():
    caches = {name: np.zeros((2, 6, 1, 4), np.float32) for name in ("key_cache", "value_cache")}
    return {"key": ones(3, 1, 4), "value": ones(3, 1, 4), **caches, "slot_mapping": np.int64([0, 7, 2])}


def merge_call():
    return {"out_a": ones(3, 2, 4), "lse_a": ones(2, 3), "out_b": ones(3, 2, 4), "lse_b": ones(2, 3)}


TABLE = np.int32([[0], [1]])
KVCACHE_MISTAKES = {
    "q has shape [2, 2, 4]; expected [batch, seqlen_q": {"q": ones(2, 2, 4)},
    "k_cache is missing": {"k_cache": None},
    "k_cache has batch size 1 but q has batch size 2": {"k_cache": ones(1, 6, 1, 4)},
    "k_cache is read-only": {"k_cache": read_only(ones(2, 6, 1, 4))},
    "v_cache has shape [2, 5, 1, 4]; expected [2, 6, 1, 4]": {"v_cache": ones(2, 5, 1, 4)},
    "v_cache has shape [2, 6, 1, 4] and strides": {"v_cache": overlapping(2, 6, 1, 4)},
    "k needs v": {"v": None},
    "qv has shape [2, 1, 2, 3]; expected [2, 1, 2, 4]": {"qv": ones(2, 1, 2, 3)},
    "qv has dtype float16 but q has dtype float32": {"qv": ones(2, 1, 2, 4, dtype=np.float16)},
    "key_indices has dtype float32; expected int32 or int64": {"key_indices": ones(2, 1, 1, 3)},
    "key_indices has shape [2, 1, 3]; expected [2 or 1, 1, H, n]": {"key_indices": ones(2, 1, 3, dtype=np.int32)},
    "key_indices has shape [3, 1, 1, 3]": {"key_indices": ones(3, 1, 1, 3, dtype=np.int32)},
    "key_indices has shape [2, 2, 1, 3]": {"key_indices": ones(2, 2, 1, 3, dtype=np.int32)},
    "key_indices has shape [2, 1, 0, 3]": {"key_indices": ones(2, 1, 0, 3, dtype=np.int32)},
    "v needs k": {"k": None},
    "k needs cache_seqlens": {"cache_seqlens": None},
    "k has shape [2, 1, 2, 4]; expected [2, 1, 1, 4]": {"k": ones(2, 1, 2, 4)},
    "k has dtype float16 but k_cache has dtype float32": {"k": ones(2, 1, 1, 4, dtype=np.float16)},
    "k has 7 new keys, but k_cache holds 6": {"k": ones(2, 7, 1, 4), "v": ones(2, 7, 1, 4)},
    "v has shape [2, 2, 1, 4]; expected [2, 1, 1, 4]": {"v": ones(2, 2, 1, 4)},
    "rotary_cos needs rotary_sin": {"rotary_sin": None},
    "rotary_sin needs rotary_cos": {"rotary_cos": None},
    "rotary_cos needs k": {"k": None, "v": None},
    "rotary_cos has shape [9, 4]; expected [positions, pairs] with at most 2 pairs": {"rotary_cos": ones(9, 4)},
    "rotary_cos has shape [0, 2]; expected at least 1 pos": {"rotary_cos": ones(0, 2), "rotary_sin": ones(0, 2)},
    "rotary_sin has shape [8, 2]; expected [9, 2]": {"rotary_sin": ones(8, 2)},
    "rotary_interleaved is 'no'": {"rotary_interleaved": "no"},
    "cache_seqlens is 6; expected at most 5, as k_cache holds 6 keys": {"cache_seqlens": 6},
    "cache_seqlens is 9223372036854775807; expected at most 5": {"cache_seqlens": 10**30},
    "cache_seqlens is 2.0; expected None, an integer or a tensor": {"cache_seqlens": 2.0},
    "cache_seqlens is True": {"cache_seqlens": True},
    "cache_seqlens has shape [1]; expected [2]": {"cache_seqlens": np.int32([3])},
    "cache_seqlens has dtype float32": {"cache_seqlens": ones(2)},
    "cache_batch_idx has shape [2, 1]; expected [2]": {"cache_batch_idx": TABLE},
    "cache_batch_idx is for a contiguous cache": {"cache_batch_idx": TABLE[:, 0], "block_table": TABLE},
    "cache_leftpad is for a contiguous cache": {"cache_leftpad": TABLE[:, 0], "block_table": TABLE},
    "block_table has shape [1, 1]; expected [2, width]": {"block_table": TABLE[:1]},
    "v_block_table needs block_table": {"v_block_table": TABLE},
    "num_splits is '2'": {"num_splits": "2"},
    "out has shape [2, 2, 4]; expected [2, 1, 2, 4]": {"out": ones(2, 2, 4)},
}
SCATTER_MISTAKES = {
    "key has shape [3, 4]; expected [tokens, heads, head_size]": {"key": ones(3, 4)},
    "key has 2 rows but slot_mapping has 3 slots": {"key": ones(2, 1, 4)},
    "value has 2 rows but slot_mapping has 3 slots": {"value": ones(2, 1, 4)},
    "value has shape [3, 2, 4]; expected [3, 1, 4]": {"value": ones(3, 2, 4)},
    "key_cache has shape [2, 6, 1, 8]; expected [2, 6, 1, 4]": {"key_cache": ones(2, 6, 1, 8)},
    "key_cache has shape [2, 6, 1, 4] and strides": {"key_cache": overlapping(2, 6, 1, 4)},
    "value_cache has shape [3, 4, 1, 4]; expected [2, 6, 1, 4]": {"value_cache": ones(3, 4, 1, 4)},
    "value_cache has dtype float16 but key_cache has dtype float32": {
        "value_cache": ones(2, 6, 1, 4, dtype=np.float16)
    },
    "value_cache is read-only": {"value_cache": read_only(ones(2, 6, 1, 4))},
    "value needs value_cache": {"value_cache": None},
    "value_cache needs value": {"value": None},
    "v_descale needs value_cache": {"value": None, "value_cache": None, "v_descale": 2.0},
    "slot_mapping has shape [2, 1]; expected [tokens]": {"slot_mapping": TABLE},
    "slot_mapping is of type list": {"slot_mapping": [0, 1, 2]},
    'provider is "fastest"': {"provider": "fastest"},
}
MERGE_MISTAKES = {
    "out_a has shape [3, 8]; expected [batch, seqlen_q, heads, head_size] or": {"out_a": ones(3, 8)},
    "lse_a has shape [2, 3]; expected [2, 1073741824]": {"out_a": np.broadcast_to(np.float32(1), (2**30, 2, 2**20))},
    "lse_a has shape [3, 2]; expected [2, 3]": {"lse_a": ones(3, 2)},
    "out_b has shape [1, 3, 2, 4]; expected [3, 2, 4]": {"out_b": ones(1, 3, 2, 4)},
    "out_b has dtype float16 but out_a has dtype float32": {"out_b": ones(3, 2, 4, dtype=np.float16)},
    "lse_b has dtype float16; expected float32": {"lse_b": ones(2, 3, dtype=np.float16)},
    "lse_b is missing": {"lse_b": None},
    "provider is 3": {"provider": 3},
}
MISTAKES = {
    message: (function, make_call, changes)
    for function, make_call, mistakes in [
        (harken.flash_attn_with_kvcache, kvcache_call, KVCACHE_MISTAKES),
        (harken.reshape_and_cache_flash, scatter_call, SCATTER_MISTAKES),
        (harken.merge_attn_states, merge_call, MERGE_MISTAKES),
    ]
    for message, changes in mistakes.items()
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_wrong_argument_is_named_first(message):
    function, make_call, changes = MISTAKES[message]
    call = make_call()
    with pytest.raises(harken.InvalidArgument, match=f"^{re.escape(message)}"):
        function(**call | changes)
    assert not any(call[name].any() for name in call if name.endswith("_cache"))


@pytest.mark.parametrize("length", [3, np.int64(3), torch.tensor([3, 3]), np.broadcast_to(np.int32(3), 2)], ids=repr)
def test_spellings_of_a_length(length):
    call = kvcache_call()
    out = harken.flash_attn_with_kvcache(**call | {"cache_seqlens": length, "softmax_scale": 0, "num_splits": None})
    assert call["v_cache"][:, :, 0, 0].tolist() == [[0, 0, 0, 1, 0, 0]] * 2
    np.testing.assert_array_equal(out, np.full((2, 1, 2, 4), 0.25, np.float32), strict=True)


def test_a_cache_that_is_only_read_may_be_read_only():
    cache = np.broadcast_to(np.float32(2), (2, 6, 1, 4))
    np.testing.assert_array_equal(harken.flash_attn_with_kvcache(ones(2, 1, 2, 4), cache, cache), 2)


def test_explain_stores_nothing():
    call = kvcache_call()
    assert harken.explain(harken.flash_attn_with_kvcache, **call, provider="reference").provider == "reference"
    assert not call["v_cache"].any()


def test_numpy_arrays_are_scattered_in_place_and_merged_into_arrays():
    call = scatter_call()
    harken.reshape_and_cache_flash(**call)
    assert np.flatnonzero(call["value_cache"][..., 0]).tolist() == [0, 2, 7]
    out, lse = harken.merge_attn_states(**merge_call())
    np.testing.assert_array_equal(out, ones(3, 2, 4), strict=True)
    np.testing.assert_allclose(lse, ones(2, 3) + np.log(np.float32(2)), rtol=1e-6, strict=True)


@pytest.mark.parametrize("length", [np.array(3), torch.tensor(3, dtype=torch.int32)])
def test_a_0d_tensor_is_one_length_for_all(length):
    q, cache = np.split(np.random.default_rng(0).standard_normal((2, 6, 2, 4), np.float32), [1], 1)
    found, want = (harken.flash_attn_with_kvcache(q, cache, cache, cache_seqlens=x) for x in (length, 3))
    np.testing.assert_array_equal(found, want)
