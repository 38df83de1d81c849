"""Python values of the wrong type or size get a message of our own."""

import pickle
import re

import numpy as np
import pytest
import torch

import harken

X = np.random.default_rng(0).standard_normal((6, 2, 4), np.float32)
STARTS = np.int32([0, 6])
CALL = {"q": X, "k": X, "v": X, "cu_seqlens_q": STARTS, "cu_seqlens_k": STARTS, "max_seqlen_q": 6, "max_seqlen_k": 6}

WRONG = {
    "q": [None, X.tolist(), "q", X[0], X[0, 0, 0], np.zeros((), np.float32)],
    "k": [None, 1.0, X[None], X.astype(np.float16)],
    "v": [None, np.broadcast_to(np.float32(0), (5, 2, 2**40)), np.zeros((), np.float32)],
    "out": [[], X[:5], X.astype(np.float16), np.lib.stride_tricks.as_strided(X.copy(), strides=(0, 16, 4))],
    "cu_seqlens_q": [None, [0, 6], STARTS.astype(np.int16), STARTS[None], STARTS[:0]],
    "cu_seqlens_k": [None, (0, 6), STARTS.astype(np.float32), STARTS[:1]],
    "max_seqlen_q": ["6", 6.0, STARTS],
    "max_seqlen_k": [[6]],
    "dropout_p": [None, "0", -0.1, 1.0, float("nan"), True],
    "softmax_scale": ["1", True, 1j, float("nan"), float("inf"), 1e39, 10**400, torch.ones(2), torch.tensor(1j)],
    "softcap": [None, -1, float("inf")],
    "causal": [None, "False", 2, 0.5, torch.ones(3)],
    "deterministic": ["no"],
    "return_attn_probs": [None],
    "return_softmax_lse": [[]],
    "window_size": [None, 5, (5,), (1, 2, 3), (1.5, 0), (None, 0), "ab", {1, 2}, (torch.ones(2).int(), 0)],
    "alibi_slopes": [[0.1, 0.2], np.ones(2), np.ones(2, np.int32)],
    "learnable_sink": [0.0, np.ones((1, 2), np.float32)],
    "seqused_q": [6, STARTS, np.float32([6])],
    "seqused_k": [6, STARTS],
    "block_table": [[[0]]],
    "v_block_table": [np.int32([[0]])],
    "invariance": [None, "Batch", 0, []],
    "provider": [0, "", "fastest", "reference\0", "\ud800", b"reference"],
}


@pytest.mark.parametrize(("name", "value"), [(name, value) for name in WRONG for value in WRONG[name]])
def test_a_wrong_argument_is_named_first(name, value):
    with pytest.raises(harken.Error, match=f"^{name} ") as caught:
        harken.flash_attn_varlen_func(**CALL | {name: value})
    assert caught.type is harken.InvalidArgument or "supported" in str(caught.value)


@pytest.mark.parametrize(
    ("name", "plain", "others"),
    [
        ("window_size", (2, 1), [[2, 1], (np.int64(2), torch.tensor(1)), np.array([2, 1]), torch.tensor([2, 1])]),
        ("window_size", (-1, -1), [(10**30, -(10**30))]),
        ("softmax_scale", 2.0, [2, np.float32(2), np.float64(2), np.array(2.0), torch.tensor(2.0), torch.tensor(2)]),
        ("softcap", 1.0, [1, torch.ones((), dtype=torch.bfloat16)]),
        ("dropout_p", 0.0, [0, np.float32(0), torch.zeros(())]),
        ("causal", True, [1, np.True_, torch.tensor(True)]),
        ("max_seqlen_q", 6, [np.int32(6), np.array(6), None, torch.empty((), dtype=torch.int32, device="meta")]),
    ],
)
def test_other_spellings_of_a_value(name, plain, others):
    want = harken.flash_attn_varlen_func(**CALL | {name: plain})
    for value in others:
        np.testing.assert_array_equal(harken.flash_attn_varlen_func(**CALL | {name: value}), want)


QKV = np.zeros((6, 3, 2, 4), np.float32)
STACKED_MISTAKES = {
    "qkv has shape [6, 3, 2, 4]; expected [B, S, 3, H, D]": lambda: harken.flash_attn_qkvpacked_func(QKV),
    "qkv has dtype int32": lambda: harken.flash_attn_qkvpacked_func(QKV[None].astype(np.int32)),
    "qkv is None": lambda: harken.flash_attn_qkvpacked_func(None),
    "kv has shape [1, 6, 3, 2, 4]; expected [B, Sk, 2,": lambda: harken.flash_attn_kvpacked_func(X[None], QKV[None]),
    "kv has head size 3 but q": lambda: harken.flash_attn_kvpacked_func(X[None], QKV[None, :, :2, :, :3]),
    "cu_seqlens is None": lambda: harken.flash_attn_varlen_qkvpacked_func(QKV, None, 6),
    "cu_seqlens[1] is 7": lambda: harken.flash_attn_varlen_qkvpacked_func(QKV, np.int32([0, 7]), 6),
    "max_seqlen is '6'": lambda: harken.flash_attn_varlen_qkvpacked_func(QKV, STARTS, "6"),
}


@pytest.mark.parametrize("message", STACKED_MISTAKES)
def test_packed_forms_use_their_own_names(message):
    with pytest.raises(harken.InvalidArgument, match=f"^{re.escape(message)}"):
        STACKED_MISTAKES[message]()


@pytest.mark.parametrize("kind", [harken.InvalidArgument, harken.Unsupported])
def test_errors_share_a_base_and_cross_processes(kind):
    error = pickle.loads(pickle.dumps(kind("why")))
    assert (type(error), str(error)) == (kind, "why")
    assert kind.__mro__[1:3] == (harken.Error, RuntimeError)
