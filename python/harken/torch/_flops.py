"""What FlopCounterMode counts for the operators. As for PyTorch's own attention, masked products count too."""

import sys
from functools import partial
from typing import Any

from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from harken._fields import NO_BLOCKS, Call
from harken.torch import _schemas
from harken.torch._shapes import batch_and_longest, out_shape


def _has_values(*tensors: Tensor | None) -> bool:
    return not any(x is not None and (x.is_meta or is_fake(x)) for x in tensors)


def _listed_scores(call: Call) -> Any:
    """Skipped entries count too."""
    q, lists = call["q"], call["key_indices"]
    queries = q.shape[0] * (q.shape[1] if lists.ndim == 4 else 1)
    return queries * lists.shape[-1] * call.get("index_block_size", NO_BLOCKS)[1]


def _scores(call: Call) -> Any:
    """How many pairs of a query and a key each head has. Without values, all sequences are taken for the longest."""
    q_starts, k_starts = call["cu_seqlens_q"], call["cu_seqlens_k"]
    used = call.get("seqused_q"), call["seqused_k"]
    batch, lengths = batch_and_longest(call)
    if call.get("key_indices") is not None:
        return _listed_scores(call)
    if not _has_values(q_starts, k_starts, *used) or q_starts is used[0] is used[1] is None:
        return batch * lengths[0] * lengths[1]
    if q_starts is not None:
        lengths = q_starts.diff().long(), (q_starts if k_starts is None else k_starts).diff()
    queries, keys = (length if x is None else x.long() for length, x in zip(lengths, used, strict=True))
    return int((queries * keys).sum())


def _count(products_over_d: int, products_over_dv: int, call: Call) -> Any:
    *_, heads, value_size = out_shape(call["q"], call["k"], call["v"])
    products_over_dv += call.get("qv") is not None
    return 2 * _scores(call) * heads * (products_over_d * call["q"].shape[-1] + products_over_dv * value_size)


def _count_cache_call(call: Call) -> Any:
    batch, queries, heads, head_size = call["q"].shape
    length, lengths, left_pads = call["cache_seqlen"], call["cache_seqlens"], call["cache_leftpad"]
    new_keys = 0 if call["k"] is None else call["k"].shape[1]
    keys = batch * call["k_cache"].shape[1] * (1 if call["block_table"] is None else call["block_table"].shape[1])
    if length is not None:
        keys = 0 if length < 0 else batch * (length + new_keys)
    elif lengths is not None and _has_values(lengths):
        keys = int(((lengths + new_keys) * (lengths >= 0)).expand(batch).sum())
    if left_pads is not None and _has_values(left_pads):
        keys = max(0, keys - int(left_pads.sum()))
    scores = queries * keys if call.get("key_indices") is None else _listed_scores(call)
    return 2 * scores * heads * (head_size + call["v_cache"].shape[-1] * (1 if call.get("qv") is None else 2))


_FORMULAS = {
    operator.overload.overloadpacket: lambda *values, operator=operator, count=count, **_: count(operator.call(values))
    for operator, count in [
        (_schemas.attention, partial(_count, 1, 1)),
        (_schemas.attention_into, partial(_count, 1, 1)),
        (_schemas.attention_backward, partial(_count, 3, 2)),  # The scores again, dq and dk; dP and dv.
        (_schemas.kvcache_read, _count_cache_call),
        (_schemas.kvcache_append, _count_cache_call),
    ]
}


def teach_counters() -> None:
    """Only once someone has imported PyTorch's counter, which imports Triton. Each counter copies the formulas."""
    module: Any = sys.modules.get("torch.utils.flop_counter")
    if hasattr(module, "FlopCounterMode"):
        counters: list[Any] = [getattr(mode, "counter", None) for mode in _get_current_dispatch_mode_stack()]
        for owner in (module, *(x for x in counters if isinstance(x, module.FlopCounterMode))):
            for operator, formula in _FORMULAS.items():
                owner.flop_registry.setdefault(operator, formula)
