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
from harken._fields import Call
from harken.torch import _passes
from harken.torch._watching import is_traced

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
    return _forward({"q": q, "k": k, "v": v, "alibi_slopes": alibi_slopes, **options})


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
    _arguments.hint("num_splits", num_splits)
    if leftpad_k is not None:
        if block_table is not None:
            raise InvalidArgument("leftpad_k is for packed keys, but block_table makes them paged")
        cu_seqlens_k, seqused_k = _skip_left_pads(cu_seqlens_k, seqused_k, leftpad_k)
    lengths = _lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, zero_tensors)
    tensors = {"q": q, "k": k, "v": v, "alibi_slopes": alibi_slopes, "block_table": block_table, "seqused_k": seqused_k}
    return _forward({**tensors, **lengths, **options})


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
    call = {"q": q, "k": k, "v": v, "alibi_slopes": alibi_slopes, "out": out, "dout": dout, **options}
    return _backward(call, softmax_lse, deterministic, rng_state, {"dq": dq, "dk": dk, "dv": dv})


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
    lengths = _lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, zero_tensors)
    call = {"q": q, "k": k, "v": v, "alibi_slopes": alibi_slopes, "out": out, "dout": dout, **lengths, **options}
    return _backward(call, softmax_lse, deterministic, rng_state, {"dq": dq, "dk": dk, "dv": dv})


def _options(
    dropout_p: float, scale: float | None, causal: bool, left: int, right: int, softcap: float, s_dmask: bool = False
) -> Call:
    options = {"dropout_p": dropout_p, "softmax_scale": scale, "causal": causal, "window_size": (left, right)}
    return {**options, "softcap": softcap, "return_attn_probs": _arguments.flag("return_softmax", s_dmask)}


def _lengths(q_starts: Tensor, k_starts: Tensor, max_q: int, max_k: int, zero_tensors: bool) -> Call:
    _arguments.lengths("cu_seqlens_q", q_starts)
    _arguments.flag("zero_tensors", zero_tensors)  # It asks for zeros outside the sequences, which harken always gives.
    return {"cu_seqlens_q": q_starts, "cu_seqlens_k": k_starts, "max_seqlen_q": max_q, "max_seqlen_k": max_k}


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


def _forward(call: Call) -> Outputs:
    with torch.no_grad():
        results = _passes.forward(_arguments.checked({**call, "return_softmax_lse": True}))
    out, s_dmask, seed = results["out"], results.get("s_dmask"), results.get("dropout_seed")
    return (
        out,
        results["lse"],
        out.new_empty(0) if s_dmask is None else s_dmask,
        out.new_zeros(2, dtype=torch.int64) if seed is None else seed,
    )


def _as_stored(lse: Any, q: Any) -> Any:
    """flash-attn reads only lse's pointer, so callers get away with a transposed view, as diffusers 0.36 does."""
    if not (isinstance(lse, Tensor) and isinstance(q, Tensor) and lse.ndim >= 2 and lse.shape == q.shape[:-1]):
        return lse
    return lse.mT if lse.mT.is_contiguous() else lse


def _backward(call: Call, lse: Tensor, deterministic: bool, rng_state: Tensor | None, buffers: Call) -> Tensor:
    call = _arguments.checked({**call, "lse": _as_stored(lse, call["q"]), "deterministic": deterministic})
    if call["dropout_p"] and rng_state is None:
        raise InvalidArgument("rng_state is None; with dropout_p, expected the one that the forward pass returned")
    call["dropout_seed"] = rng_state if call["dropout_p"] else None
    with torch.no_grad():
        if is_traced(call["q"], call):
            _compiled.backward_into(call, buffers)
        else:
            gradients = {name: torch.empty_like(call[name[1:]]) if x is None else x for name, x in buffers.items()}
            _passes.backward_into(call | gradients)
        row_sums: Tensor = (call["dout"].float() * call["out"]).sum(-1).mT
        return row_sums
