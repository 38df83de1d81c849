"""Defines torch.ops.harken. Each operator has a kernel, and a fake one that gives the compiler its results' shapes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harken import _native
from harken._autograd import merge_gradients, refuse_second_derivative
from harken._backward import Attention, Results, empty_remainder, is_rounded, merge_remainders, out_shape
from harken._errors import InvalidArgument
from harken.torch._calls import AttentionCall, CacheCall, parameters
from harken.torch._framework import framework_of, seeded
from harken.torch._saved_seeds import keep_seeds_for_backward
from harken.torch._shapes import empty_lse, empty_s_dmask
from harken.torch._transforms import Derivative, register_autograd, register_vmap
from harken.torch._view_offsets import mend_lowering, register_functionalization

_LIBRARY: Any = torch.library.Library("harken", "DEF")  # type: ignore[no-untyped-call]
_DIFFERENTIABLE = ("q", "k", "v", "learnable_sink")
_STATES = ("out_a", "lse_a", "out_b", "lse_b")


def _define(
    name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], derivative: Derivative | None = None
) -> Any:
    def mend_and_fake(*arguments: Any) -> Any:
        mend_lowering()
        return fake(*arguments)

    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.harken, name).default
    torch.library.register_fake(operator, mend_and_fake if operator._schema.is_mutable else fake, lib=_LIBRARY)
    register_autograd(_LIBRARY, operator, derivative)
    register_vmap(_LIBRARY, operator, fake)
    if operator._schema.is_mutable:
        register_functionalization(_LIBRARY, operator)
    return operator


def _has_remainder(call: AttentionCall) -> bool:
    return call.wants_remainder and is_rounded(call.q)


def _attend(call: AttentionCall, out: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if call.dropout_p and call.seed is None:
        raise InvalidArgument("seed is None; expected two int64 for dropout_p")
    attention = Attention(call.options(), call.provider, call.deterministic, seeded(call.seed))
    tensors = call.tensors(out)
    if _has_remainder(call) and attention.has_backward(tensors):
        (out, lse, s_dmask, _), remainder = attention.forward_with_remainder(tensors)
    else:  # A call that no provider can differentiate fails only if its backward pass runs.
        (out, lse, s_dmask, _), remainder = attention.forward(tensors), None
    if remainder is None:
        remainder = out.new_zeros(out.shape if _has_remainder(call) else 0, dtype=torch.uint8)
    return out, lse, out.new_empty(0) if s_dmask is None else s_dmask, remainder


def _fake_attend(call: AttentionCall) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if call.seed is not None:
        keep_seeds_for_backward()
    out = call.q.new_empty(out_shape(call.q, call.k, call.v))
    remainder = empty_remainder(call.q, call.k, call.v) if _has_remainder(call) else out.new_empty(0, dtype=torch.uint8)
    return out, empty_lse(out), empty_s_dmask(call, out), remainder


def _save_attention(ctx: Any, arguments: tuple[Any, ...], results: tuple[Tensor, ...]) -> None:
    call, (out, lse, s_dmask, remainder) = AttentionCall(*arguments), results
    tensors = (x if isinstance(x, Tensor) else None for x in call)
    # In an eager call's order, since a checkpoint may run one of them in place of the other.
    ctx.save_for_backward(out, lse, remainder if _has_remainder(call) else None, *tensors)
    ctx.others = [None if isinstance(x, Tensor) else x for x in call]
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(s_dmask, remainder)


def _differentiate_attention(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: None) -> dict[str, Tensor]:
    out, lse, remainder, *tensors = ctx.saved_tensors
    call = AttentionCall(*(other if x is None else x for x, other in zip(tensors, ctx.others, strict=True)))
    if remainder is None and is_rounded(call.q):  # The call was made, or traced, as if it needed no gradient.
        with torch.no_grad():
            out, lse, _unwanted, remainder = attention(*call._replace(wants_s_dmask=False, wants_remainder=True))
    dout = torch.zeros_like(out) if dout is None else dout.to_dense() if dout.is_sparse else dout
    return dict(zip(_DIFFERENTIABLE, attention_backward(dout, dlse, out, lse, *call, remainder), strict=True))


attention = _define(
    "attention",
    f"({parameters(AttentionCall)}) -> (Tensor out, Tensor lse, Tensor s_dmask, Tensor out_remainder)",
    lambda *arguments: _attend(AttentionCall(*arguments), None),
    lambda *arguments: _fake_attend(AttentionCall(*arguments)),
    Derivative(_DIFFERENTIABLE, _save_attention, _differentiate_attention),
)
attention_into = _define(
    "attention_into",
    f"(Tensor(out!) out, {parameters(AttentionCall)}) -> (Tensor lse, Tensor s_dmask)",
    lambda out, *arguments: _attend(AttentionCall(*arguments), out)[1:3],
    lambda _out, *arguments: _fake_attend(AttentionCall(*arguments))[1:3],
)


def backward_call(arguments: tuple[Any, ...]) -> tuple[AttentionCall, Tensor | None]:
    """The forward call and the remainder among the arguments of attention_backward."""
    end = 4 + len(AttentionCall._fields)
    return AttentionCall(*arguments[4:end]), arguments[end] if len(arguments) > end else None


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    (dout, dlse, out, lse), (call, remainder) = arguments[:4], backward_call(arguments)
    attention = Attention(call.options(), call.provider, call.deterministic, framework_of)
    gradients = attention.backward(call.tensors(), Results(out, lse, seed=call.seed), dout, dlse, remainder)
    return tuple(call.q.new_empty(0) if x is None else x for x in gradients)


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    q, k, v, _, sink, *_ = arguments[4:]
    dsink = q.new_empty(0) if sink is None else q.new_empty(sink.shape, dtype=torch.float32)
    return *(q.new_empty(0 if x is None else x.shape) for x in (q, k, v)), dsink


attention_backward = _define(
    "attention_backward",
    f"(Tensor dout, Tensor? dlse, Tensor out, Tensor lse, {parameters(AttentionCall)}, Tensor? out_remainder=None)"
    " -> (Tensor dq, Tensor dk, Tensor dv, Tensor dsink)",
    _backward,
    _fake_backward,
    Derivative(("dout", "dlse", "out", "lse", *_DIFFERENTIABLE), lambda *_: None, refuse_second_derivative),
)


def _attend_to_cache(*arguments: Any) -> Any:
    call = CacheCall(*arguments)
    return _native.kvcache(framework_of, call.tensors(), call.options(), call.provider, False)[1]


def _read_cache(*arguments: Any) -> Any:
    if CacheCall(*arguments).k is not None:
        raise InvalidArgument("k is given to kvcache_read, which cannot store it; expected kvcache_append")
    return _attend_to_cache(*arguments)


# Two operators, as a compiler must not reorder or copy around a cache that is only read.
kvcache_read = _define(
    "kvcache_read",
    f"({parameters(CacheCall, ('out',))}) -> Tensor lse",
    _read_cache,
    lambda q, *_: empty_lse(q),
)
kvcache_append = _define(
    "kvcache_append",
    f"({parameters(CacheCall, ('k_cache', 'v_cache', 'out'))}) -> Tensor lse",
    _attend_to_cache,
    lambda q, *_: empty_lse(q),
)
scatter = _define(
    "scatter",
    "(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slot_mapping, str? provider)"
    " -> ()",
    lambda *arguments: _native.scatter(framework_of, arguments[:-1], arguments[-1]),
    lambda *_: None,
)
merge = _define(
    "merge",
    "(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, str? provider) -> (Tensor out, Tensor lse)",
    lambda *arguments: _native.merge(framework_of, arguments[:-1], arguments[-1]),
    lambda out_a, *_: (out_a.new_empty(out_a.shape), empty_lse(out_a)),
    Derivative(
        _STATES,
        lambda ctx, arguments, _results: ctx.save_for_backward(*arguments[:-1]),
        lambda ctx, dout, dlse: dict(zip(_STATES, merge_gradients(ctx.saved_tensors, dout, dlse), strict=True)),
    ),
)
merge_with_remainders = _define(
    "merge_with_remainders",
    "(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, Tensor out_a_remainder, Tensor out_b_remainder,"
    " str? provider) -> (Tensor out, Tensor lse, Tensor out_remainder)",
    lambda *arguments: merge_remainders(framework_of, arguments[:-1], arguments[-1]),
    lambda out_a, *_: (out_a.new_empty(out_a.shape), empty_lse(out_a), out_a.new_empty(out_a.shape, dtype=torch.uint8)),
)
