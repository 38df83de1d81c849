"""The public functions as the compiler traces them: each becomes one operator.

Only what the trace itself relies on is checked here. The library checks the rest when the operator runs.
"""

from typing import Any

import torch
from torch import Tensor

from harken._errors import InvalidArgument, Unsupported
from harken._forward import BLOCK_TABLE, MAX_SEQLEN_Q, OUT, SINK, SLOPES, Options
from harken._frameworks import NO_GRADIENT
from harken.torch import _operators
from harken.torch._calls import CacheCall
from harken.torch._framework import FRAMEWORK
from harken.torch._shapes import out_shape

_INPUTS = {0: ("q", "k", "v"), 2: ("q", "kv"), 3: ("qkv",)}
_OTHERS = (
    "out", "alibi_slopes", "learnable_sink", "block_table", "v_block_table", "cu_seqlens_q", "cu_seqlens_k", "seqused_k"
)  # fmt: skip
_CACHE_TENSORS = CacheCall._fields[:15]
_CACHE_SEQLENS = _CACHE_TENSORS.index("cache_seqlens")
_NEW_K = _CACHE_TENSORS.index("k")
_SEED_LIMIT = 2**31 - 1  # Inductor's own generator may compute its bounds in 32 bits.


def _needs_gradient(tensor: Any) -> bool:
    return torch.is_grad_enabled() and isinstance(tensor, Tensor) and tensor.requires_grad


def _check(names: tuple[str, ...], tensors: tuple[Any, ...], required: int, differentiable: bool = False) -> None:
    """The first `required` cannot be None."""
    for place, name in enumerate(names):
        tensor = tensors[place]
        if not isinstance(tensor, Tensor) and (tensor is not None or place < required):
            got = "None" if tensor is None else f"of type {type(tensor).__name__}"
            raise InvalidArgument(f"{name} is {got}; expected a PyTorch tensor, as this call is being compiled")
        if not differentiable and _needs_gradient(tensor):
            raise Unsupported(f"{name} {NO_GRADIENT}")


def _check_rank(name: str, tensor: Tensor, *ranks: int) -> None:
    if tensor.ndim not in ranks:
        expected = " or ".join([str(rank) for rank in ranks])
        raise InvalidArgument(f"{name} has {tensor.ndim} dimensions; expected {expected}")


def _hint(value: Any) -> Any:
    """As in an eager call, a tensor's value stays unread."""
    return value if isinstance(value, (int, torch.SymInt)) else 0


def attend(tensors: tuple[Any, ...], options: Options, provider: str | None, deterministic: bool) -> tuple[Any, ...]:
    """As _native.forward."""
    names, out = _INPUTS[options.form], tensors[OUT]
    packed, paged = len(tensors) > MAX_SEQLEN_Q, tensors[BLOCK_TABLE] is not None
    _check(names, tensors, len(names), differentiable=not paged)
    _check(("learnable_sink",), (tensors[SINK],), 0, differentiable=not paged)
    inputs = tensors[:OUT] if paged or out is not None else FRAMEWORK.autocast(*tensors[:OUT])
    needs_gradient = any([_needs_gradient(x) for x in (*inputs, tensors[SINK])])  # noqa: C419 - Dynamo unrolls a list.
    _check(("out",), (out,), 0, differentiable=needs_gradient)
    _check(_OTHERS[1:], (tensors[SLOPES], None, *tensors[BLOCK_TABLE:]), 0)
    for place, name in enumerate(names):
        has_extra_axis = name in ("qkv", "kv") or (paged and place > 0)
        _check_rank(name, inputs[place], (3 if packed else 4) + int(has_extra_axis))

    seed = torch.randint(_SEED_LIMIT, (2,), device=inputs[0].device) if options.dropout_p else None
    wants_s_dmask = options.wants_s_dmask and seed is not None
    maxima = [_hint(x) for x in tensors[MAX_SEQLEN_Q:]] if packed else [0, 0]
    call = (
        *inputs, *tensors[SLOPES:MAX_SEQLEN_Q], *maxima, seed,
        *options[:6], options.form, options.dropout_p, wants_s_dmask, deterministic, provider,
    )  # fmt: skip
    if out is not None and not needs_gradient:
        lse, s_dmask = _operators.attention_into(out, *call)
    else:
        result, lse, s_dmask = _operators.attention(*call)
        out = result if out is None else _copy(result, out)
    return out, lse, s_dmask if wants_s_dmask else None


def _copy(result: Tensor, out: Tensor) -> Tensor:
    """An operator that writes in place can have no gradient, and copy_ alone would broadcast and convert."""
    if out.shape != result.shape or out.dtype != result.dtype or out.device != result.device:
        raise InvalidArgument("out has the wrong shape, dtype or device; expected q's, with v's head size")
    return out.copy_(result)


def attend_to_cache(tensors: tuple[Any, ...], options: Options, provider: str | None) -> tuple[Any, ...]:
    """As _native.kvcache."""
    length = None
    if isinstance(tensors[_CACHE_SEQLENS], (int, torch.SymInt)):
        length, tensors = tensors[_CACHE_SEQLENS], (*tensors[:_CACHE_SEQLENS], None, *tensors[_CACHE_SEQLENS + 1 :])
    _check(_CACHE_TENSORS, tensors, OUT)
    for place in range(OUT):
        _check_rank(_CACHE_TENSORS[place], tensors[place], 4)
    q, k_cache, v_cache, out = tensors[:SLOPES]
    if out is None:
        out = q.new_empty(out_shape(q, k_cache, v_cache))
    operator = _operators.kvcache_read if tensors[_NEW_K] is None else _operators.kvcache_append
    return out, operator(q, k_cache, v_cache, out, *tensors[SLOPES:], length, *options[:6], options.form, provider)


def scatter(tensors: tuple[Any, ...], provider: str | None) -> None:
    _check(("key", "value", "key_cache", "value_cache", "slot_mapping"), tensors, len(tensors))
    _operators.scatter(*tensors, provider)


def merge(tensors: tuple[Any, ...], provider: str | None) -> tuple[Tensor, Tensor]:
    _check(("out_a", "lse_a", "out_b", "lse_b"), tensors, len(tensors), differentiable=True)
    _check_rank("out_a", tensors[0], 3, 4)
    out, lse = _operators.merge(*tensors, provider)
    return out, lse
