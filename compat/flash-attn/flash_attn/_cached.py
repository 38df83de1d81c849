"""The two functions that can read a cache, through which neither library has gradients.

harken refuses such a call at once if an input requires a gradient. flash-attn runs it, so programs that never turned
autograd off depend on that. Here the refusal waits for a backward pass.
"""

import functools
import inspect
from typing import Any, NoReturn

import torch

import harken

_BLOCK_TABLE = list(inspect.signature(harken.flash_attn_varlen_func).parameters).index("block_table")


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, result: torch.Tensor, *_sources: torch.Tensor) -> torch.Tensor:
        return result.detach()

    @staticmethod
    def backward(_ctx: Any, *_incoming: torch.Tensor) -> NoReturn:
        raise harken.Unsupported("attention with block_table or a KV cache has no gradient, and this result used one")


def _forward_only(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    sources = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor) and x.requires_grad]
    if not sources:
        return function(*args, **kwargs)
    with torch.no_grad():
        result = function(*args, **kwargs)
    if isinstance(result, tuple):
        return tuple(None if x is None else _NoGradient.apply(x, *sources) for x in result)
    return _NoGradient.apply(result, *sources)


# `wraps` hands on the signature, from which transformers learns that softcap, windows and sinks are supported.
@functools.wraps(harken.flash_attn_varlen_func, assigned=["__doc__"])
def flash_attn_varlen_func(*args: Any, **kwargs: Any) -> Any:
    if (args[_BLOCK_TABLE] if len(args) > _BLOCK_TABLE else kwargs.get("block_table")) is None:
        return harken.flash_attn_varlen_func(*args, **kwargs)
    return _forward_only(harken.flash_attn_varlen_func, args, kwargs)


@functools.wraps(harken.flash_attn_with_kvcache, assigned=["__doc__"])
def flash_attn_with_kvcache(*args: Any, **kwargs: Any) -> Any:
    return _forward_only(harken.flash_attn_with_kvcache, args, kwargs)
