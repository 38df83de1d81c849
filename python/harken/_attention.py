"""FlashAttention-2's functions, with its order of arguments and its defaults. `by_name` writes their bodies."""

from collections.abc import Sequence
from typing import Any, Literal, SupportsIndex, TypeAlias

from harken import _arguments
from harken._by_name import by_name
from harken._fields import NO_BLOCKS, NO_WINDOW, Call
from harken._native import CACHE, FORWARD

Tensor: TypeAlias = Any  # PyTorch's, NumPy's or any DLPack producer's.
Descale: TypeAlias = float | Tensor | None
Window: TypeAlias = Sequence[SupportsIndex]
Invariance: TypeAlias = Literal["batch", "token", "none"]


def _require_lengths(call: Call) -> None:
    if call["cu_seqlens_q"] is None:
        _arguments.lengths("cu_seqlens_q", None)


def _unstack(call: Call) -> None:
    """A stack travels in place of its first part, and `form` says how many parts it has."""
    if "kv" in call:
        call["k"], call["form"] = call.pop("kv"), 2
    else:
        call["q"], call["form"] = call.pop("qkv"), 3
    if "cu_seqlens" in call:
        _arguments.lengths("cu_seqlens", call["cu_seqlens"])
        _arguments.hint("max_seqlen", call["max_seqlen"])
        call["cu_seqlens_q"] = call.pop("cu_seqlens")
        call["max_seqlen_q"] = call["max_seqlen_k"] = call.pop("max_seqlen")
    elif "cu_seqlens_q" in call:
        _require_lengths(call)


def _split_cache_seqlens(call: Call) -> None:
    if "cache_seqlens" in call and type(call["cache_seqlens"]) is not type(call["q"]):
        call["cache_seqlens"], call["cache_seqlen"] = _arguments.cache_lengths(call["cache_seqlens"])


@by_name(FORWARD)
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    out: Tensor | None = None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    qv: Tensor | None = None,
    key_ranges: Tensor | None = None,
    attn_mask: Tensor | None = None,
    key_indices: Tensor | None = None,
    index_block_size: Sequence[SupportsIndex] = NO_BLOCKS,
    learnable_sink: Tensor | None = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    return_softmax_lse: bool = False,
    invariance: Invariance = "batch",
    provider: str | None = None,
) -> Any:
    """Attention over a batch of sequences of equal length.

    Args:
        q: [B, Sq, Hq, D], in bfloat16, float16 or float32, with any strides. Beside k and v in float8_e4m3fn it may
            have that type too, and out is then bfloat16 unless it is given.
        k: [B, Sk, Hkv, D], in q's type, float8_e4m3fn or float8_e5m2. Hq is a multiple of Hkv.
        v: [B, Sk, Hkv, Dv], in k's type. It may be a view of k, as in MLA. D is at most 576 and Dv at most 512.
        dropout_p: The share of the weights to drop, drawn from the generator of q's framework.
        softmax_scale: What multiplies q.k; 1 / sqrt(D) by default, and 1 / sqrt(D + Dv) with `qv`.
        causal: Hides the keys after a query's position. The last query is at the last key.
        window_size: How many keys a query sees to its left and right. A negative bound means all.
        softcap: If positive, a score s becomes softcap * tanh(s / softcap).
        alibi_slopes: [Hq] or [B, Hq]: what a score loses for each step between query and key.
        deterministic: Makes gradients repeat bit for bit, as the forward pass always does.
        return_attn_probs: Return (out, lse, s_dmask). With dropout, s_dmask is [B, Hq, Sq, Sk], both lengths rounded up
            to 128: exp(score - the row's largest), negated where dropped. Without, it is None.
        out: [B, Sq, Hq, Dv], to be written in place and returned.
        seqused_q: [B], int32 or int64: only so many of each sequence's first queries are real, and masks align to
            those. The others are padding, where out is 0 and lse is -inf.
        seqused_k: Likewise for keys. Unused queries and keys may hold anything, and their gradients are 0.
        qv: [B, Sq, Hq, Dv], in q's type and with its descale: adds qv.v to each q.k. The call then has no gradients.
        key_ranges: [B or 1, Sq, 2], int32 or int64: a query sees the keys j with start <= j < end, counted from its
            sequence's first. Both are clipped to the sequence.
        attn_mask: Broadcasts to [B, Hq, Sq, Sk]. Boolean, where True is visible, or of any float type, and then added
            to the scores after the softcap. A float mask may require a gradient.
        key_indices: [B or 1, Sq, H, n], int32 or int64, where H is 1, Hkv or Hq: the keys that each query sees, counted
            from its sequence's first. An entry outside the sequence is skipped, and one given twice counts twice.
        index_block_size: (queries, keys): an entry of `key_indices` names a block of that many keys, and each of its
            rows serves that many queries. The last blocks may be partial.
        learnable_sink: [Hq]: one more logit in each softmax, with no value.
        q_descale: For an FP8 q, whose elements stand for their values times this: a number, or a float32 tensor that
            broadcasts to [B, Hkv]. The default is 1.
        k_descale: Likewise for k.
        v_descale: Likewise for v.
        return_softmax_lse: Return (out, lse). lse is [B, Hq, Sq] in float32: the log of each softmax's denominator.
        invariance: "batch" keeps a sequence's bits independent of the rest of the batch. "token" also keeps a causal
            query's independent of how its sequence is cut into calls. "none" waives both.
        provider: A name from `providers()`, to use that provider or fail.

    Raises:
        InvalidArgument: The call is wrong.
        Unsupported: No provider can run it.
    """


@by_name(FORWARD, _require_lengths)
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    out: Tensor | None = None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    v_block_table: Tensor | None = None,
    share_prefixes: bool = False,
    qv: Tensor | None = None,
    key_ranges: Tensor | None = None,
    attn_mask: Tensor | None = None,
    key_indices: Tensor | None = None,
    index_block_size: Sequence[SupportsIndex] = NO_BLOCKS,
    learnable_sink: Tensor | None = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    return_softmax_lse: bool = False,
    invariance: Invariance = "batch",
    provider: str | None = None,
) -> Any:
    """Attention over sequences of any lengths, packed end to end, whose keys and values are packed or paged.

    Other arguments are those of `flash_attn_func`; here out is [total_q, Hq, Dv] and lse is [Hq, total_q].

    Args:
        q: [total_q, Hq, D].
        k: [total_k, Hkv, D], or with `block_table` [pages, page_size, Hkv, D].
        v: As k, with Dv columns.
        cu_seqlens_q: [B + 1], int32 or int64: where each sequence's queries start, and where the last one's end.
        cu_seqlens_k: Likewise for keys. May be None with both `block_table` and `seqused_k`.
        max_seqlen_q: A hint, which never changes a native provider's result. Only s_dmask needs the true maximum.
        max_seqlen_k: Likewise.
        block_table: [B, width]: each sequence's pages, in order.
        seqused_k: [B]: each sequence's number of keys, in place of the differences of `cu_seqlens_k`.
        v_block_table: [B, width]: the pages of v, if they are not those of k.
        share_prefixes: Paged sequences may start with the same pages. harken finds those and reads them once, which
            changes no bit.
        qv: [total_q, Hq, Dv].
        key_ranges: [total_q, 2].
        attn_mask: [Hq or 1, total_q, W], for each sequence's last W keys. Earlier keys are unaffected.
        key_indices: [total_q, H, n].
        index_block_size: (1, keys).
    """


@by_name(FORWARD, _unstack)
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    out: Tensor | None = None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    qv: Tensor | None = None,
    key_ranges: Tensor | None = None,
    attn_mask: Tensor | None = None,
    key_indices: Tensor | None = None,
    index_block_size: Sequence[SupportsIndex] = NO_BLOCKS,
    learnable_sink: Tensor | None = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    return_softmax_lse: bool = False,
    invariance: Invariance = "batch",
    provider: str | None = None,
) -> Any:
    """`flash_attn_func` on the three slices of qkv [B, S, 3, H, D]."""


@by_name(FORWARD, _unstack)
def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    out: Tensor | None = None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    qv: Tensor | None = None,
    key_ranges: Tensor | None = None,
    attn_mask: Tensor | None = None,
    key_indices: Tensor | None = None,
    index_block_size: Sequence[SupportsIndex] = NO_BLOCKS,
    learnable_sink: Tensor | None = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    return_softmax_lse: bool = False,
    invariance: Invariance = "batch",
    provider: str | None = None,
) -> Any:
    """`flash_attn_func` on the two slices of kv [B, Sk, 2, Hkv, D]."""


@by_name(FORWARD, _unstack)
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    out: Tensor | None = None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    qv: Tensor | None = None,
    key_ranges: Tensor | None = None,
    attn_mask: Tensor | None = None,
    key_indices: Tensor | None = None,
    index_block_size: Sequence[SupportsIndex] = NO_BLOCKS,
    learnable_sink: Tensor | None = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    return_softmax_lse: bool = False,
    invariance: Invariance = "batch",
    provider: str | None = None,
) -> Any:
    """`flash_attn_varlen_func` on the three slices of qkv [total, 3, H, D]."""


@by_name(FORWARD, _unstack)
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    out: Tensor | None = None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    qv: Tensor | None = None,
    key_ranges: Tensor | None = None,
    attn_mask: Tensor | None = None,
    key_indices: Tensor | None = None,
    index_block_size: Sequence[SupportsIndex] = NO_BLOCKS,
    learnable_sink: Tensor | None = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    return_softmax_lse: bool = False,
    invariance: Invariance = "batch",
    provider: str | None = None,
) -> Any:
    """`flash_attn_varlen_func` on the two slices of kv [total_k, 2, Hkv, D]."""


@by_name(CACHE, _split_cache_seqlens)
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = NO_WINDOW,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    *,
    v_block_table: Tensor | None = None,
    share_prefixes: bool = False,
    qv: Tensor | None = None,
    key_ranges: Tensor | None = None,
    attn_mask: Tensor | None = None,
    key_indices: Tensor | None = None,
    index_block_size: Sequence[SupportsIndex] = NO_BLOCKS,
    learnable_sink: Tensor | None = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    invariance: Invariance = "batch",
    provider: str | None = None,
) -> Any:
    """Stores new keys and values in a cache, in place, and attends over all that it then holds.

    Other arguments and the results are those of `flash_attn_func`.

    Args:
        q: [B, Sq, Hq, D].
        k_cache: [Bc, capacity, Hkv, D], or with `block_table` [pages, page_size, Hkv, D].
        v_cache: As k_cache, with Dv columns.
        k: [B, Snew, Hkv, D], stored from position `cache_seqlens` on. For an FP8 cache, a wider k is rotated, divided
            by `k_descale` and rounded.
        v: As k, with Dv columns. May be None if v_cache is a view of k_cache's columns, as in MLA.
        rotary_cos: [positions, pairs]: RoPE on the first 2 * pairs columns of k and q. Key t has position
            `cache_seqlens + t`. So has query t if the call is causal or windowed, and else `cache_seqlens`.
        rotary_sin: As rotary_cos.
        cache_seqlens: [B], or one int for all: each request's length before the call. None means a full cache. A
            negative one marks a padding request, which stores nothing and returns zeros.
        cache_batch_idx: [B]: each request's row of a contiguous cache, if not its own number.
        cache_leftpad: [B]: the position of each request's first key in a contiguous cache, if not 0.
        block_table: [B, width]: each request's pages, in order.
        rotary_interleaved: Pair i is columns 2i and 2i + 1, rather than i and i + pairs.
        num_splits: A hint, which never changes the result.
        v_block_table: [B, width]: the pages of v_cache, if they are not those of k_cache.
        share_prefixes: As in `flash_attn_varlen_func`.
        attn_mask: [B or 1, Hq or 1, Sq, W], for each request's last W keys. Earlier keys are unaffected.
    """
