"""FlashAttention-3's functions, with its order of arguments, its defaults and its results.

`num_splits`, `pack_gqa`, `sm_margin` and `scheduler_metadata` tune its kernels, and change nothing here.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import harken
from flash_attn_3._cache import CacheCall
from flash_attn_3._checks import FLOATS, FLOATS_OR_FP8, INTEGERS, require
from flash_attn_3._chunks import dense_chunks, packed_chunks, used
from flash_attn_3._layouts import laid_out_as, packed, packed_qv
from harken import InvalidArgument


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`harken.flash_attn_func`. With `return_attn_probs` it returns (out, lse), and lse is [B, Hq, Sq]."""
    options = _options(softmax_scale, causal, window_size, softcap, return_attn_probs, q_descale, k_descale, v_descale)
    if attention_chunk:
        options = {**options, **dense_chunks(attention_chunk, q, k.shape[1])}
    return harken.flash_attn_func(q, k, v, qv=qv, deterministic=deterministic, **options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on the slices of qkv, which is [B, S, 3, H, D] or [B, S, num_heads_q + 2 * Hkv, D]."""
    options = _options(softmax_scale, causal, window_size, softcap, return_attn_probs, q_descale, k_descale, v_descale)
    if attention_chunk:
        options = {**options, **dense_chunks(attention_chunk, qkv, qkv.shape[1])}
    if qkv.ndim != 4:
        if qkv.ndim == 5 and num_heads_q not in (None, qkv.shape[3]):
            raise InvalidArgument(f"num_heads_q is {num_heads_q}; expected None or qkv's {qkv.shape[3]}")
        return harken.flash_attn_qkvpacked_func(qkv, deterministic=deterministic, **options)
    heads = qkv.shape[2]
    if num_heads_q is None or not 0 < num_heads_q < heads or (heads - num_heads_q) % 2:
        raise InvalidArgument(
            f"num_heads_q is {num_heads_q}; expected it to leave k and v equal shares of {heads} heads"
        )
    kv_heads = (heads - num_heads_q) // 2
    q, k, v = torch.split(qkv, [num_heads_q, kv_heads, kv_heads], 2)
    return harken.flash_attn_func(q, k, v, deterministic=deterministic, **options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor | None,
    max_seqlen_k: int | Tensor | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`harken.flash_attn_varlen_func`, where lse is [Hq, total_q]. A side whose `cu_seqlens` is None is dense."""
    options = _options(softmax_scale, causal, window_size, softcap, return_attn_probs, q_descale, k_descale, v_descale)
    options = {**options, "deterministic": deterministic, "seqused_q": seqused_q, "seqused_k": seqused_k}
    if cu_seqlens_q is None and cu_seqlens_k is None:
        if attention_chunk:
            keys = used("seqused_k", seqused_k, k.shape[1], q.shape[0], q)
            options = {**options, **dense_chunks(attention_chunk, q, keys, seqused_q)}
        return harken.flash_attn_func(q, k, v, qv=qv, **options)
    queries = q
    if cu_seqlens_q is None:
        (queries, cu_seqlens_q), max_seqlen_q = packed("q", q, "cu_seqlens_q", None, q), q.shape[1]
    if cu_seqlens_k is None:
        v = require("v", v, (*k.shape[:-1], "Dv"), FLOATS_OR_FP8, q).flatten(0, -3)
        (k, cu_seqlens_k), max_seqlen_k = packed("k", k, "cu_seqlens_k", None, q), k.shape[1]
    if attention_chunk:
        starts = require("cu_seqlens_q", cu_seqlens_q, ("B + 1",), INTEGERS, q)
        rows = require("cu_seqlens_k", cu_seqlens_k, tuple(starts.shape), INTEGERS, q).diff()
        keys = used("seqused_k", seqused_k, rows, rows.shape[0], q)
        options = {**options, **packed_chunks(attention_chunk, queries, starts, keys, seqused_q)}
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return laid_out_as(q, harken.flash_attn_varlen_func(queries, k, v, *lengths, qv=packed_qv(qv, q), **options))


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """`harken.flash_attn_with_kvcache`, with these further arguments.

    Args:
        page_table: harken's `block_table`. `cache_batch_idx` chooses its rows, and `cache_leftpad` works with it.
        cu_seqlens_q: [B + 1]: makes q, out and lse packed, and needs `max_seqlen_q`.
        cu_seqlens_k_new: [B + 1]: makes k and v packed.
        rotary_seqlens: [B]: RoPE's position for each request's first new token, if not `cache_seqlens`.
        return_softmax_lse: Return (out, lse, out_accum, lse_accum). The last two are empty, as in an unsplit call.
    """
    tensors = q, k_cache, v_cache, k, v, qv, rotary_cos, rotary_sin
    places = cache_seqlens, cache_batch_idx, cache_leftpad, page_table
    packing = cu_seqlens_q, cu_seqlens_k_new, max_seqlen_q
    options = _options(softmax_scale, causal, window_size, softcap, return_softmax_lse, q_descale, k_descale, v_descale)
    call = CacheCall(*tensors, *places, *packing, rotary_seqlens, rotary_interleaved, attention_chunk, options)
    result = call.run()
    return (*result, result[1].new_empty(0), result[1].new_empty(0)) if return_softmax_lse else result


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """The (out, lse) of attention over all keys, from the results over each of N parts of them.

    Args:
        out_partial: [N, B, S, H, Dv], in float32. A row may hold anything where its lse is -inf.
        lse_partial: [N, B, S, H], in float32. Its heads come last, as do those of the returned lse.
        out: [B, S, H, Dv] in `out_dtype`, to be written in place and returned.
        out_dtype: bfloat16, float16 or, by default, float32.
    """
    require("out_partial", out_partial, ("N", "B", "S", "H", "Dv"), (torch.float32,), out_partial)
    require("lse_partial", lse_partial, tuple(out_partial.shape[:-1]), (torch.float32,), out_partial)
    out_dtype = torch.float32 if out_dtype is None else out_dtype
    if out_dtype not in FLOATS:
        raise InvalidArgument(f"out_dtype is {out_dtype}; expected bfloat16, float16 or float32")
    if out is not None:
        require("out", out, tuple(out_partial.shape[1:]), (out_dtype,), out_partial)
    total, lse = (
        out_partial.new_zeros(out_partial.shape[1:]),
        lse_partial.new_full(lse_partial.shape[1:], -torch.inf).mT,
    )
    for part, part_lse in zip(out_partial.unbind(), lse_partial.unbind(), strict=True):
        total, lse = harken.merge_attn_states(total, lse, part, part_lse.mT)
    return total.to(out_dtype) if out is None else out.copy_(total), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty int32 tensor for `scheduler_metadata`, since harken plans nothing ahead of a call."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def _options(
    scale: float | None, causal: bool, window: Sequence[int], softcap: float, lse: bool, *descales: Tensor | None
) -> dict[str, Any]:
    return {
        "softmax_scale": scale,
        "causal": causal,
        "window_size": window,
        "softcap": softcap,
        "return_softmax_lse": lse,
        "q_descale": descales[0],
        "k_descale": descales[1],
        "v_descale": descales[2],
    }
