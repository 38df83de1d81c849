"""Defines torch.ops.harken. Each operator has a kernel, and a fake one that gives the compiler its results' shapes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harken import _native
from harken._autograd import merge_gradients, refuse_second_derivative
from harken._backward import Attention, Results
from harken._errors import InvalidArgument
from harken.torch._calls import AttentionCall, CacheCall, parameters
from harken.torch._framework import framework_of, seeded
from harken.torch._shapes import empty_lse, empty_s_dmask, out_shape
from harken.torch._view_offsets import mend_view_offsets

_LIBRARY: Any = torch.library.Library("harken", "DEF")  # type: ignore[no-untyped-call]


def _define(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    def mend_and_fake(*arguments: Any) -> Any:
        mend_view_offsets()
        return fake(*arguments)

    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"harken::{name}", mend_and_fake, lib=_LIBRARY)
    return getattr(torch.ops.harken, name).default


def _attend(call: AttentionCall, out: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    if call.dropout_p and call.seed is None:
        raise InvalidArgument("seed is None; expected two int64 for dropout_p")
    result, lse, s_dmask, _ = _native.forward(
        seeded(call.seed), call.tensors(out), call.options(), call.provider, False
    )
    return result, lse, result.new_empty(0) if s_dmask is None else s_dmask


def _fake_attend(call: AttentionCall) -> tuple[Tensor, Tensor, Tensor]:
    out = call.q.new_empty(out_shape(call.q, call.k, call.v))
    return out, empty_lse(out), empty_s_dmask(call, out)


attention = _define(
    "attention",
    f"({parameters(AttentionCall)}) -> (Tensor out, Tensor lse, Tensor s_dmask)",
    lambda *arguments: _attend(AttentionCall(*arguments), None),
    lambda *arguments: _fake_attend(AttentionCall(*arguments)),
)
attention_into = _define(
    "attention_into",
    f"(Tensor(out!) out, {parameters(AttentionCall)}) -> (Tensor lse, Tensor s_dmask)",
    lambda out, *arguments: _attend(AttentionCall(*arguments), out)[1:],
    lambda _out, *arguments: _fake_attend(AttentionCall(*arguments))[1:],
)


def _backward(dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    call = AttentionCall(*arguments)
    attention = Attention(call.options(), call.provider, call.deterministic, framework_of)
    gradients = attention.backward(call.tensors(), Results(out, lse, seed=call.seed), dout, dlse)
    return tuple(call.q.new_empty(0) if x is None else x for x in gradients)


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    q, k, v, _, sink, *_ = arguments[4:]
    dsink = q.new_empty(0) if sink is None else q.new_empty(sink.shape, dtype=torch.float32)
    return *(q.new_empty(0 if x is None else x.shape) for x in (q, k, v)), dsink


attention_backward = _define(
    "attention_backward",
    f"(Tensor dout, Tensor? dlse, Tensor out, Tensor lse, {parameters(AttentionCall)})"
    " -> (Tensor dq, Tensor dk, Tensor dv, Tensor dsink)",
    _backward,
    _fake_backward,
)


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    out, lse, s_dmask = output
    ctx.save_for_backward(out, lse, *(x if isinstance(x, Tensor) else None for x in inputs))
    ctx.others = [None if isinstance(x, Tensor) else x for x in inputs]
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(s_dmask)


def _differentiate_attention(ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: None) -> tuple[Any, ...]:
    out, lse, *tensors = ctx.saved_tensors
    arguments = (other if tensor is None else tensor for tensor, other in zip(tensors, ctx.others, strict=True))
    dout = torch.zeros_like(out) if dout is None else dout
    gradients = attention_backward(dout, dlse, out, lse, *arguments)
    by_name = dict(zip(("q", "k", "v", "learnable_sink"), gradients, strict=True))
    needs = zip(AttentionCall._fields, ctx.needs_input_grad, strict=True)
    return tuple(by_name[name] if needed else None for name, needed in needs)


torch.library.register_autograd(attention, _differentiate_attention, setup_context=_save_attention, lib=_LIBRARY)
torch.library.register_autograd(attention_backward, refuse_second_derivative, lib=_LIBRARY)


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
)
torch.library.register_autograd(
    merge,
    lambda ctx, dout, dlse: (*merge_gradients(ctx.saved_tensors, dout, dlse), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:-1]),
    lib=_LIBRARY,
)
