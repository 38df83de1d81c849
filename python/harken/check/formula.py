"""The contract's formulas in NumPy float64. They share no code with any provider, the reference included."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from harken.check.accuracy import Expected, float16_underflow

SCORES_AT_ONCE = 1 << 21  # Queries go in blocks, so that memory does not grow with Sq * Sk.


def attend(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: ArrayLike | None = None,
    learnable_sink: ArrayLike | None = None,
    qv: ArrayLike | None = None,
    key_indices: ArrayLike | None = None,
) -> Expected:
    """One sequence: q [Sq, Hq, D], k [Sk, Hkv, D] and v [Sk, Hkv, Dv] give out [Sq, Hq, Dv] and terms [Sq, Hq]."""
    if qv is not None:
        q, k = np.concatenate([q, qv], axis=-1), np.concatenate([k, v], axis=-1)
    queries, keys, values = (np.asarray(tensor, dtype=np.float64).swapaxes(0, 1) for tensor in (q, k, v))
    (heads, q_len, head_dim), (kv_heads, k_len, _) = queries.shape, keys.shape
    # From here on the axes are [KV head, head in its group, query, key or column].
    per_head = (kv_heads, heads // kv_heads, 1, 1)
    queries = queries.reshape(*per_head[:2], q_len, head_dim)
    keys, values = keys[:, None], values[:, None]
    value_norms = np.linalg.norm(values, axis=-1)[:, :, None]
    scale = head_dim**-0.5 if softmax_scale is None else softmax_scale
    sink = -np.inf if learnable_sink is None else np.asarray(learnable_sink, dtype=np.float64).reshape(per_head)
    left, right = window_size[0], 0 if causal else window_size[1]

    def attend_rows(begin: int, end: int) -> Expected:
        offsets = np.arange(k_len) - (np.arange(begin, end)[:, None] + k_len - q_len)
        visible = ((left < 0) | (offsets >= -left)) & ((right < 0) | (offsets <= right))
        repeats: NDArray[np.float64] = np.ones(())
        if key_indices is not None:
            repeats = _repeats(np.asarray(key_indices)[begin:end], heads, k_len).reshape(*per_head[:2], *visible.shape)
            visible = visible & (repeats > 0)
        scores = scale * (queries[:, :, begin:end] @ keys.swapaxes(-1, -2))
        if softcap > 0:
            scores = softcap * np.tanh(scores / softcap)
        # Taken before ALiBi: the large penalty of a far key, which has no weight, must not widen the bound.
        largest = np.abs(scores).max(axis=-1, keepdims=True, where=visible, initial=0.0)
        if alibi_slopes is not None:
            scores -= np.asarray(alibi_slopes, dtype=np.float64).reshape(per_head) * np.abs(offsets)
        scores = np.where(visible, scores + np.log(np.maximum(repeats, 1)), -np.inf)
        top = np.nan_to_num(scores.max(axis=-1, keepdims=True, initial=-np.inf), neginf=0.0)
        with np.errstate(divide="ignore"):
            lse = np.logaddexp(top + np.log(np.exp(scores - top).sum(axis=-1, keepdims=True)), sink)
        weights = np.exp(scores - np.nan_to_num(lse, neginf=0.0))
        terms = (
            weights @ values,
            lse[..., 0],
            np.linalg.norm(weights * value_norms, axis=-1),
            np.maximum(largest, np.abs(top))[..., 0],
            float16_underflow(weights, value_norms),
        )
        return Expected(*(term.reshape(heads, *term.shape[2:]).swapaxes(0, 1) for term in terms))

    step = max(1, SCORES_AT_ONCE // max(1, heads * k_len))
    return concatenate([attend_rows(begin, min(begin + step, q_len)) for begin in range(0, max(q_len, 1), step)])


def _repeats(key_indices: NDArray[Any], heads: int, k_len: int) -> NDArray[np.float64]:
    """From lists [Sq, H, n], how often each head of each query is given each key: [Hq, Sq, Sk]."""
    counts = np.zeros((key_indices.shape[1], len(key_indices), k_len))
    query, head, place = np.nonzero((key_indices >= 0) & (key_indices < k_len))
    np.add.at(counts, (head, query, key_indices[query, head, place]), 1)
    return counts.repeat(heads // len(counts), axis=0)


def concatenate(parts: Sequence[Expected]) -> Expected:
    """Joins results along their rows, as a packed call does."""
    return Expected(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(Expected)))
