"""harken in place of the kernels of PyTorch's flash-attention operators, which SDPA's flash backend calls.

These operators align masks bottom right, as harken does. SDPA aligns them top left, and so keeps causal calls with
unequal lengths away from this backend. Results have the strides that PyTorch's compiler expects of the operators.
"""

import os
import warnings
from typing import Any

import torch
from torch import Tensor

from harken import _arguments, _native
from harken._errors import Unsupported
from harken._fields import Call
from harken.torch._framework import in_operator
from harken.torch._passes import backward_into
from harken.torch._sdpa_remainder import Carrier
from harken.torch._shapes import is_rounded


def _options(dropout_p: float, is_causal: bool, scale: float | None, left: int | None, right: int | None) -> Call:
    window = -1 if left is None else left, -1 if right is None else right
    return {"dropout_p": dropout_p, "causal": is_causal, "softmax_scale": scale, "window_size": window}


def _lengths(cum_seq_q: Tensor | None, cum_seq_k: Tensor | None, max_q: int, max_k: int) -> Call:
    return {"cu_seqlens_q": cum_seq_q, "cu_seqlens_k": cum_seq_k, "max_seqlen_q": max_q, "max_seqlen_k": max_k}


def _attend(call: Call, carrier: Carrier | None = None) -> Call:
    remainder = {} if carrier is None else {"out_remainder": carrier.remainder, "will_train": True}
    return _native.run(in_operator, _native.FORWARD, call | remainder | {"return_softmax_lse": True})


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """aten::_flash_attention_forward."""
    if return_debug_mask:
        raise Unsupported("return_debug_mask is True; harken gives the mask only through its own return_attn_probs")
    if os.environ.get("HARKEN_PROVIDER") == "aten":
        raise Unsupported("HARKEN_PROVIDER is aten, which borrows the operator that harken is standing in for")
    if torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad):
        for name, tensor in (("seqused_k", seqused_k), ("alibi_slopes", alibi_slopes), ("block_table", block_table)):
            if tensor is not None:
                raise Unsupported(f"{name} is given in a call with gradients, but PyTorch's backward operator lacks it")
    _arguments.hint("num_splits", num_splits)
    may_train = out is None and seqused_k is None and alibi_slopes is None and block_table is None and _may_train()
    if out is None:
        out = _empty_out(query, value)
    call: Call = {"q": query, "k": key, "v": value, "out": out}
    call |= {"alibi_slopes": alibi_slopes, "block_table": block_table, "seqused_k": seqused_k}
    call |= _lengths(cum_seq_q, cum_seq_k, max_q, max_k)
    call |= _options(dropout_p, is_causal, scale, window_size_left, window_size_right)
    carrier = Carrier(out) if may_train and is_rounded(query) else None
    try:
        results = _attend(call, carrier)
    except Unsupported:  # Perhaps only for want of a backward pass, which may never run.
        results, carrier = _attend(call), None
    lse, seed = results["lse"], results.get("dropout_seed")
    rng_state = query.new_empty(2, dtype=torch.uint64) if seed is None else seed.view(torch.uint64)
    lse, unused = (lse, query.new_empty((), dtype=torch.uint64)) if carrier is None else carrier.seal(out, lse)
    return out, lse, rng_state, unused, query.new_empty(0)


def _may_train() -> bool:
    """The tensors do not say, as SDPA passes views made below autograd. A wrong guess costs time and nothing else."""
    if torch.is_inference_mode_enabled():
        return False
    is_in_function = not torch._C._is_fwd_grad_enabled()  # As a compiled graph is, if it has a backward pass.
    return torch.is_grad_enabled() or is_in_function or torch._C._current_graph_task_id() != -1


def _empty_out(query: Tensor, value: Tensor) -> Tensor:
    if query.shape[-1] == value.shape[-1]:
        return torch.empty_like(query)
    outermost_first = sorted(range(query.ndim), key=lambda axis: -query.stride()[axis])
    shape = (*query.shape[:-1], value.shape[-1])
    return torch.empty_permuted(shape, outermost_first, dtype=query.dtype, device=query.device)


def forward_into(out: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """aten::_flash_attention_forward_no_dropout_inplace."""
    if dropout_p := arguments[7]:
        raise Unsupported(f"dropout_p is {dropout_p}, but this operator returns no seed for a backward pass")
    return forward(*arguments, **options, out=out)[1]


def backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    grad_logsumexp: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """aten::_flash_attention_backward."""
    call = {"q": query, "k": key, "v": value, "dropout_seed": rng_state.view(torch.int64) if dropout_p else None}
    call |= _lengths(cum_seq_q, cum_seq_k, max_q, max_k)
    call |= _options(dropout_p, is_causal, scale, window_size_left, window_size_right)
    if is_rounded(query):
        carrier = Carrier(out, logsumexp, unused)
        if not carrier.is_filled:
            again = _attend(call, carrier)
            carrier.seal(again["out"], again["lse"])
        call["out_remainder"] = carrier.remainder_for(out, logsumexp)
    dq, dk, dv = map(torch.empty_like, (query, key, value))
    call |= {"out": out, "lse": logsumexp, "dout": grad_out, "dlse": grad_logsumexp, "dq": dq, "dk": dk, "dv": dv}
    backward_into(call, in_operator)
    return dq, dk, dv


class Activation:
    """Holds the operators for one dispatch key until it is removed. PyTorch's registry makes and removes it."""

    def __init__(self, dispatch_key: str = "CUDA") -> None:
        library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        self._library = library
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl("_flash_attention_forward", forward, dispatch_key)
            library.impl("_flash_attention_backward", backward, dispatch_key)
            if hasattr(torch.ops.aten, "_flash_attention_forward_no_dropout_inplace"):
                library.impl("_flash_attention_forward_no_dropout_inplace", forward_into, dispatch_key)

    def remove(self) -> None:
        # Dropping the last reference would do the same, but only if it is the last.
        self._library._destroy()
