"""flash-attn's private forward and backward passes, from which context-parallel libraries build their own autograd.

Callers read these signatures with `inspect.getfullargspec`, which sees through no decorator.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from flash_attn import _compiled
from flash_attn._checks import require_integers
from harken import InvalidArgument, _arguments
from harken._backward import Attention, Gradients, Results
from harken._forward import Options
from harken._traced import is_traced

Outputs = tuple[Tensor, Tensor, Tensor, Tensor]


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> Outputs:
    """Returns out, lse, s_dmask (empty unless asked for, with dropout) and the backward pass's `rng_state`."""
    options = _options(dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, return_softmax)
    return _forward(options, (q, k, v, None, alibi_slopes, None, None, None, None, None, None))


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> Outputs:
    """As `_flash_attn_forward`. `leftpad_k` [B] hides each sequence's first keys, which `seqused_k` still counts."""
    options = _options(dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, return_softmax)
    _check_varlen(cu_seqlens_q, max_seqlen_q, max_seqlen_k, zero_tensors)
    _arguments.hint("num_splits", num_splits)
    if options.wants_s_dmask and options.dropout_p:
        max_seqlen_q = _arguments.true_maximum("max_seqlen_q", max_seqlen_q)
        max_seqlen_k = _arguments.true_maximum("max_seqlen_k", max_seqlen_k)
    if leftpad_k is not None:
        if block_table is not None:
            raise InvalidArgument("leftpad_k is for packed keys, but block_table makes them paged")
        cu_seqlens_k, seqused_k = _skip_left_pads(cu_seqlens_k, seqused_k, leftpad_k)
    lengths = cu_seqlens_q, cu_seqlens_k, seqused_k, max_seqlen_q, max_seqlen_k
    return _forward(options, (q, k, v, None, alibi_slopes, None, block_table, None, *lengths))


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Fills dq, dk and dv, and returns each row's dout . out, shaped like lse.

    `out` and `softmax_lse` are used as given, so they may have been merged over further keys.
    """
    options = _options(dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap)
    tensors = q, k, v, None, alibi_slopes, None, None, None, None, None, None
    return _backward(options, deterministic, tensors, Results(out, softmax_lse, seed=rng_state), dout, (dq, dk, dv))


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """As `_flash_attn_backward`."""
    options = _options(dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap)
    _check_varlen(cu_seqlens_q, max_seqlen_q, max_seqlen_k, zero_tensors)
    lengths = cu_seqlens_q, cu_seqlens_k, None, max_seqlen_q, max_seqlen_k
    tensors = q, k, v, None, alibi_slopes, None, None, None, *lengths
    return _backward(options, deterministic, tensors, Results(out, softmax_lse, seed=rng_state), dout, (dq, dk, dv))


def _options(
    dropout_p: float, scale: float | None, causal: bool, left: int, right: int, softcap: float, s_dmask: bool = False
) -> Options:
    return Options(
        None if scale is None else _arguments.number("softmax_scale", scale),
        _arguments.number("softcap", softcap),
        _arguments.flag("causal", causal),
        *_arguments.window((left, right)),
        wants_lse=True,
        dropout_p=_arguments.probability("dropout_p", dropout_p),
        wants_s_dmask=_arguments.flag("return_softmax", s_dmask),
    )


def _check_varlen(cu_seqlens_q: Tensor, max_seqlen_q: int, max_seqlen_k: int, zero_tensors: bool) -> None:
    _arguments.lengths("cu_seqlens_q", cu_seqlens_q)
    _arguments.hint("max_seqlen_q", max_seqlen_q)
    _arguments.hint("max_seqlen_k", max_seqlen_k)
    _arguments.flag("zero_tensors", zero_tensors)  # It asks for zeros outside the sequences, which harken always gives.


def _skip_left_pads(cu_seqlens_k: Tensor, seqused_k: Tensor | None, leftpad_k: Tensor) -> tuple[Tensor, Tensor]:
    require_integers("cu_seqlens_k", cu_seqlens_k, "B + 1")
    ends = cu_seqlens_k.diff() if seqused_k is None else seqused_k
    require_integers("seqused_k", ends, len(cu_seqlens_k) - 1)
    require_integers("leftpad_k", leftpad_k, len(ends))
    if leftpad_k.is_cpu and ((leftpad_k < 0) | (leftpad_k > ends)).any():
        raise InvalidArgument("leftpad_k has an entry that is negative or more than its sequence's number of keys")
    # On a GPU, a negative length makes harken answer NaN for that sequence alone.
    skipped = leftpad_k.clamp(min=0).minimum(cu_seqlens_k.diff())
    return cu_seqlens_k + pad(skipped, (0, 1)), (ends - leftpad_k).masked_fill(leftpad_k < 0, -1)


def _forward(options: Options, tensors: tuple[Any, ...]) -> Outputs:
    with torch.no_grad():
        if is_traced(tensors[0]):
            out, lse, s_dmask, seed = _compiled.forward(options, tensors)
        else:
            out, lse, s_dmask, seed = Attention(options, None, False).forward(tensors)
    return (
        out,
        lse,
        out.new_empty(0) if s_dmask is None else s_dmask,
        out.new_zeros(2, dtype=torch.int64) if seed is None else seed,
    )


def _as_stored(lse: Any, q: Any) -> Any:
    """flash-attn reads only lse's pointer, so callers get away with a transposed view, as diffusers 0.36 does."""
    if not (isinstance(lse, Tensor) and isinstance(q, Tensor) and lse.ndim >= 2 and lse.shape == q.shape[:-1]):
        return lse
    return lse.mT if lse.mT.is_contiguous() else lse


def _backward(
    options: Options,
    deterministic: bool,
    tensors: tuple[Any, ...],
    results: Results,
    dout: Tensor,
    buffers: tuple[Tensor | None, ...],
) -> Tensor:
    seed = results.seed if options.dropout_p else None
    results = Results(results.out, _as_stored(results.lse, tensors[0]), seed=seed)
    if options.dropout_p and seed is None:
        raise InvalidArgument("rng_state is None; with dropout_p, expected the one that the forward pass returned")
    deterministic = _arguments.flag("deterministic", deterministic)
    with torch.no_grad():
        if is_traced(tensors[0]):
            _compiled.backward_into(buffers, options, deterministic, tensors, results, dout)
        else:
            dq, dk, dv = (torch.empty_like(tensors[i]) if x is None else x for i, x in enumerate(buffers))
            attention = Attention(options, None, deterministic)
            attention.backward_into(Gradients(dq, dk, dv, None), tensors, results, dout, None)
        return (dout.float() * results.out).sum(-1).mT
