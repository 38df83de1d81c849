"""The results of a call, made from its inputs' shapes alone."""

import torch
from torch import Tensor

from harken.torch._calls import AttentionCall

_S_DMASK_MULTIPLE = 128


def empty_lse(out: Tensor) -> Tensor:
    return out.new_empty((*out.shape[:-3], out.shape[-2], out.shape[-3]), dtype=torch.float32)


def empty_s_dmask(call: AttentionCall, out: Tensor) -> Tensor:
    """An operator cannot return None, so a result that is not wanted has no elements."""
    if not call.wants_s_dmask:
        return out.new_empty(0)
    if call.cu_seqlens_q is None:
        batch, lengths = out.shape[0], (out.shape[1], (call.q if call.k is None else call.k).shape[1])
    else:
        batch, lengths = call.cu_seqlens_q.shape[0] - 1, (call.max_seqlen_q, call.max_seqlen_k)
    rounded = ((length + _S_DMASK_MULTIPLE - 1) // _S_DMASK_MULTIPLE * _S_DMASK_MULTIPLE for length in lengths)
    return out.new_empty((batch, out.shape[-2], *rounded))
