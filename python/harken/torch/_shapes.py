"""The results of a call, made from its inputs' shapes alone."""

from typing import Any

import torch
from torch import Tensor

from harken._fields import Call, differentiable
from harken._native import BACKWARD

_S_DMASK_MULTIPLE = 128
# The field that takes each input's gradient.
GRADIENTS = {name: "dsink" if name == "learnable_sink" else f"d{name}" for name in differentiable(BACKWARD)}


def out_shape(q: Tensor, k: Tensor | None, v: Tensor | None) -> tuple[int, ...]:
    """The values are in the last tensor given, and q is a stacked qkv if it is the only one."""
    if k is None:
        return (*q.shape[:-3], *q.shape[-2:])
    return (*q.shape[:-1], (k if v is None else v).shape[-1])


def out_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype in (torch.float8_e4m3fn, torch.float8_e5m2) else q.dtype


def is_rounded(q: Tensor) -> bool:
    """Whether `out` drops bits that the backward pass needs. Its remainder, a byte for each element, keeps them."""
    return q.dtype in (torch.bfloat16, torch.float16)


def has_remainder(call: Call) -> bool:
    return call.get("will_train", False) and is_rounded(call["q"])


def empty_lse(out: Tensor) -> Tensor:
    return out.new_empty((*out.shape[:-3], out.shape[-2], out.shape[-3]), dtype=torch.float32)


def batch_and_longest(call: Call) -> tuple[int, tuple[Any, Any]]:
    """The number of sequences, and the most queries and keys that one has. It reads no tensor's values."""
    q, k = call["q"], call["k"]
    if call["cu_seqlens_q"] is None:
        return q.shape[0], (q.shape[1], (q if k is None else k).shape[1])
    return call["cu_seqlens_q"].shape[0] - 1, (call["max_seqlen_q"], call["max_seqlen_k"])


def empty_s_dmask(call: Call, out: Tensor) -> Tensor:
    batch, lengths = batch_and_longest(call)
    rounded = ((length + _S_DMASK_MULTIPLE - 1) // _S_DMASK_MULTIPLE * _S_DMASK_MULTIPLE for length in lengths)
    return out.new_empty((batch, out.shape[-2], *rounded))


def wanted_gradients(call: Call) -> dict[str, str]:
    """A mask's may be far larger than the others, so it is made only on request."""
    return {
        name: gradient
        for name, gradient in GRADIENTS.items()
        if call.get(name) is not None and (name != "attn_mask" or call.get("wants_dattn_mask"))
    }


def empty_gradients(call: Call) -> Call:
    """Stacked as their inputs are, and in float32 for a sink and a mask."""
    q = call["q"]
    return {
        gradient: q.new_empty(call[name].shape, dtype=q.dtype if name in ("q", "k", "v") else torch.float32)
        for name, gradient in wanted_gradients(call).items()
    }
