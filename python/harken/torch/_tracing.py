"""The public functions as a tracer, a transform or a profiler sees them: each becomes one operator.

Only what the trace itself relies on is checked here. The library checks the rest when the operator runs.
"""

from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from harken._backward import Gradients, Results, is_rounded, out_shape
from harken._errors import InvalidArgument, Unsupported
from harken._forward import BLOCK_TABLE, MAX_SEQLEN_Q, OUT, SINK, SLOPES, Options
from harken._frameworks import NO_GRADIENT
from harken.torch import _operators
from harken.torch._calls import CacheCall
from harken.torch._framework import FRAMEWORK
from harken.torch._overlap import overlap, refuse_negated, require_writable

_INPUTS = {0: ("q", "k", "v"), 2: ("q", "kv"), 3: ("qkv",)}
_OTHERS = (
    "out", "alibi_slopes", "learnable_sink", "block_table", "v_block_table", "cu_seqlens_q", "cu_seqlens_k", "seqused_k"
)  # fmt: skip
_CACHE_TENSORS = CacheCall._fields[:15]
_CACHE_SEQLENS = _CACHE_TENSORS.index("cache_seqlens")
_NEW_K = _CACHE_TENSORS.index("k")


def _needs_gradient(tensor: Any) -> bool:
    return torch.is_grad_enabled() and isinstance(tensor, Tensor) and tensor.requires_grad


def _check(names: tuple[str, ...], tensors: tuple[Any, ...], required: int, differentiable: bool = False) -> None:
    """The first `required` cannot be None."""
    for place, name in enumerate(names):
        tensor = tensors[place]
        if not isinstance(tensor, Tensor) and (tensor is not None or place < required):
            got = "None" if tensor is None else f"of type {type(tensor).__name__}"
            raise InvalidArgument(f"{name} is {got}; expected a PyTorch tensor, as PyTorch is tracing this call")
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

    tensors = (*inputs, *tensors[OUT:])
    if out is not None and not needs_gradient:
        call = attention_call(tensors, options, provider, deterministic, _draw_seed(inputs[0], options))
        lse, s_dmask = _write(_operators.attention_into, out, *call)
    else:
        # torch.jit.trace checks its graph against one traced without gradients.
        wants_remainder = needs_gradient and (torch.compiler.is_dynamo_compiling() or not torch._C._is_tracing())
        (result, lse, s_dmask, _), _ = forward_pass(tensors, options, provider, deterministic, wants_remainder)
        out = result if out is None else _copy(result, out, names, tensors)
    return out, lse, s_dmask if options.wants_s_dmask and options.dropout_p else None


def _draw_seed(q: Tensor, options: Options) -> Tensor | None:
    return FRAMEWORK.draw_seed(q) if options.dropout_p else None


def attention_call(
    tensors: tuple[Any, ...],
    options: Options,
    provider: str | None,
    deterministic: bool,
    seed: Tensor | None,
    wants_remainder: bool = False,
) -> tuple[Any, ...]:
    """The fields of an AttentionCall."""
    maxima = [_hint(x) for x in tensors[MAX_SEQLEN_Q:]] or [0, 0]
    return (
        *tensors[:OUT], *tensors[SLOPES:MAX_SEQLEN_Q], *maxima, seed, *options[:6], options.form, options.dropout_p,
        options.wants_s_dmask and seed is not None, deterministic, provider, wants_remainder,
    )  # fmt: skip


def forward_pass(
    tensors: tuple[Any, ...], options: Options, provider: str | None, deterministic: bool, wants_remainder: bool
) -> tuple[Results, Tensor | None]:
    """As Attention.forward_with_remainder."""
    seed, wants_remainder = _draw_seed(tensors[0], options), wants_remainder and is_rounded(tensors[0])
    call = attention_call(tensors, options, provider, deterministic, seed, wants_remainder)
    out, lse, s_dmask, remainder = _operators.attention(*call)
    return Results(out, lse, s_dmask, seed), remainder if wants_remainder else None


def backward_pass(
    call: tuple[Any, ...], results: Results, dout: Tensor, dlse: Tensor | None, remainder: Tensor | None
) -> Gradients:
    """As Attention.backward."""
    dq, dk, dv, dsink = _operators.attention_backward(dout, dlse, results.out, results.lse, *call, remainder)
    _, k, v, _, sink = call[:5]
    return Gradients(dq, None if k is None else dk, None if v is None else dv, None if sink is None else dsink)


def _copy(result: Tensor, out: Tensor, names: tuple[str, ...], tensors: tuple[Any, ...]) -> Tensor:
    """An operator that writes in place can have no gradient, and copy_ alone would broadcast and convert."""
    if out.shape != result.shape or out.dtype != result.dtype or out.device != result.device:
        raise InvalidArgument("out has the wrong shape, dtype or device; expected q's, with v's head size")
    read = {name: tensors[place] for place, name in enumerate(names)}
    require_writable("out", out, read | {name: tensors[SLOPES + place] for place, name in enumerate(_OTHERS[1:])})
    return out.copy_(result)


def _transforms() -> list[Any]:
    """The kinds of torch.func's transforms that are under way."""
    if torch.compiler.is_dynamo_compiling():
        return []
    return [interpreter.key() for interpreter in torch._C._functorch.get_interpreter_stack() or ()]


def _write(operator: Any, *arguments: Any) -> Any:
    """Calls an operator that writes. torch.func.functionalize knows how to undo that only for PyTorch's own."""
    if torch.compiler.is_dynamo_compiling():
        return operator(*arguments)
    parameters = operator._schema.arguments
    keywords = {parameter.name: x for parameter, x in zip(parameters, arguments, strict=True)}
    written = {parameter.name: keywords[parameter.name] for parameter in parameters if parameter.is_write}
    for name, tensor in written.items():
        refuse_negated(name, tensor)
    if torch._C._functorch.TransformType.Functionalize not in _transforms():
        return operator(*arguments)
    for first, second in combinations(written, 2):
        if overlap(written[first], written[second]):  # Copying the second back would undo the writes to the first.
            raise Unsupported(
                f"{first} overlaps {second}, and torch.func.functionalize would keep the writes to only one of them; "
                "expected separate tensors, or slices that share no element"
            )
    values = torch.ops.higher_order.auto_functionalized(operator, **keywords)
    for tensor, value in zip(written.values(), values[-len(written) :], strict=True):
        tensor.copy_(value)
    results = values[: -len(written)]
    return results[0] if len(results) == 1 else results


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
        # Under vmap it must be mapped over if any argument is.
        like = sum([x.new_zeros(()) for x in tensors if x is not None], q.new_zeros(())) if _transforms() else q
        out = like.new_empty(out_shape(q, k_cache, v_cache), dtype=q.dtype)
    operator = _operators.kvcache_read if tensors[_NEW_K] is None else _operators.kvcache_append
    call = (q, k_cache, v_cache, out, *tensors[SLOPES:], length, *options[:6], options.form, provider)
    return out, _write(operator, *call)


def scatter(tensors: tuple[Any, ...], provider: str | None) -> None:
    _check(("key", "value", "key_cache", "value_cache", "slot_mapping"), tensors, len(tensors))
    _write(_operators.scatter, *tensors, provider)


def merge(tensors: tuple[Any, ...], provider: str | None) -> tuple[Tensor, Tensor]:
    _check(("out_a", "lse_a", "out_b", "lse_b"), tensors, len(tensors), differentiable=True)
    _check_rank("out_a", tensors[0], 3, 4)
    out, lse = _operators.merge(*tensors, provider)
    return out, lse
