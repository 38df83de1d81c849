"""What FlopCounterMode counts for the operators. As for PyTorch's own attention, masked products count too."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils import flop_counter
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from harken._backward import out_shape
from harken.torch import _operators
from harken.torch._calls import AttentionCall, CacheCall


def _has_values(*tensors: Tensor | None) -> bool:
    return not any(x is not None and (x.is_meta or is_fake(x)) for x in tensors)


def _scores(call: AttentionCall) -> Any:
    """How many pairs of a query and a key each head has. Without values, all sequences are taken for the longest."""
    if call.cu_seqlens_q is None:
        return call.q.shape[0] * call.q.shape[1] * (call.q if call.k is None else call.k).shape[1]
    if not _has_values(call.cu_seqlens_q, call.cu_seqlens_k, call.seqused_k):
        return (call.cu_seqlens_q.shape[0] - 1) * call.max_seqlen_q * call.max_seqlen_k
    k_starts = call.cu_seqlens_q if call.cu_seqlens_k is None else call.cu_seqlens_k
    keys = k_starts.diff() if call.seqused_k is None else call.seqused_k
    return int((call.cu_seqlens_q.diff().long() * keys).sum())


def _count(call: AttentionCall, products_over_d: int, products_over_dv: int) -> Any:
    *_, heads, value_size = out_shape(call.q, call.k, call.v)
    return 2 * _scores(call) * heads * (products_over_d * call.q.shape[-1] + products_over_dv * value_size)


def _count_cache_call(call: CacheCall) -> Any:
    batch, queries, heads, head_size = call.q.shape
    new_keys = 0 if call.k is None else call.k.shape[1]
    keys = batch * call.k_cache.shape[1] * (1 if call.block_table is None else call.block_table.shape[1])
    if call.cache_seqlen is not None:
        keys = 0 if call.cache_seqlen < 0 else batch * (call.cache_seqlen + new_keys)
    elif call.cache_seqlens is not None and _has_values(call.cache_seqlens):
        keys = int(((call.cache_seqlens + new_keys) * (call.cache_seqlens >= 0)).expand(batch).sum())
    if call.cache_leftpad is not None and _has_values(call.cache_leftpad):
        keys = max(0, keys - int(call.cache_leftpad.sum()))
    return 2 * queries * keys * heads * (head_size + call.v_cache.shape[-1])


_FORMULAS = {
    _operators.attention: lambda *arguments, **_: _count(AttentionCall(*arguments), 1, 1),
    _operators.attention_into: lambda _out, *arguments, **_: _count(AttentionCall(*arguments), 1, 1),
    # The scores again, dq and dk; the weights' gradient and dv.
    _operators.attention_backward: lambda *arguments, **_: _count(_operators.backward_call(arguments)[0], 3, 2),
    _operators.kvcache_read: lambda *arguments, **_: _count_cache_call(CacheCall(*arguments)),
    _operators.kvcache_append: lambda *arguments, **_: _count_cache_call(CacheCall(*arguments)),
}
for _operator, _formula in _FORMULAS.items():
    flop_counter.register_flop_formula(_operator.overloadpacket, get_raw=True)(_formula)


def teach_active_counters() -> None:
    """A counter copies the formulas when it is made, which may have been before this module was imported."""
    if torch._C._len_torch_dispatch_stack():
        for mode in _get_current_dispatch_mode_stack():
            if isinstance(counter := getattr(mode, "counter", None), flop_counter.FlopCounterMode):
                for operator, formula in _FORMULAS.items():
                    counter.flop_registry.setdefault(operator.overloadpacket, formula)
