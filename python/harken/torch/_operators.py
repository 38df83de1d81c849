"""The kernels of torch.ops.harken. Each operator has a real one, and a fake one that gives its results' shapes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from harken import _native
from harken._errors import InvalidArgument, Unsupported
from harken._fields import Call
from harken.torch import _autograd, _passes, _schemas
from harken.torch._framework import in_operator
from harken.torch._saved_seeds import keep_seeds_for_backward
from harken.torch._shapes import (
    GRADIENTS,
    empty_gradients,
    empty_lse,
    empty_s_dmask,
    has_remainder,
    out_dtype,
    out_shape,
)
from harken.torch._transforms import register_autograd, register_vmap
from harken.torch._view_offsets import mend_lowering, register_functionalization

_Kernel = Callable[[Call], Call]


def _implement(
    operator: _schemas.Operator, real: _Kernel, fake: _Kernel, derivative: _autograd.Derivative | None = None
) -> None:
    def positional(kernel: _Kernel, *arguments: Any) -> Any:
        return operator.values(kernel(operator.call(arguments)))

    def run_fake(*arguments: Any) -> Any:
        if operator.written:
            mend_lowering()
        return positional(fake, *arguments)

    _schemas.LIBRARY.impl(operator.overload, partial(positional, real), "CompositeExplicitAutograd")
    torch.library.register_fake(operator.overload, run_fake, lib=_schemas.LIBRARY)
    register_autograd(operator, derivative)
    register_vmap(operator, run_fake)
    if operator.written:
        register_functionalization(_schemas.LIBRARY, operator.overload)


def _completed(call: Call, results: Call) -> Call:
    """An operator cannot return None, so a result that is not wanted has no elements. A remainder of zeros is none."""
    out = results["out"]
    if "s_dmask" not in results:
        results["s_dmask"] = out.new_empty(0)
    if "out_remainder" not in results:
        results["out_remainder"] = out.new_zeros(out.shape if has_remainder(call) else 0, dtype=torch.uint8)
    return results


def _attend(call: Call) -> Call:
    if call["dropout_p"] and call["dropout_seed"] is None:
        raise InvalidArgument("seed is None; expected two int64 for dropout_p")
    if has_remainder(call):
        try:
            return _completed(call, _native.run(in_operator, _native.FORWARD, call))
        except Unsupported:
            pass  # A call that no provider can differentiate fails only if its backward pass runs.
    return _completed(call, _native.run(in_operator, _native.FORWARD, call | {"will_train": False}))


def _fake_attend(call: Call) -> Call:
    if call["dropout_seed"] is not None:
        keep_seeds_for_backward()
    q = call["q"]
    out = q.new_empty(out_shape(q, call["k"], call["v"]), dtype=call["out"].dtype if "out" in call else out_dtype(q))
    s_dmask = {"s_dmask": empty_s_dmask(call, out)} if call["return_attn_probs"] else {}
    return _completed(call, {"out": out, "lse": empty_lse(out)} | s_dmask)


def _with_absent_gradients(call: Call, gradients: Call) -> Call:
    return {name: gradients[name] if name in gradients else call["q"].new_empty(0) for name in GRADIENTS.values()}


def _backward(call: Call) -> Call:
    gradients = empty_gradients(call)
    _passes.backward_into(call | gradients, in_operator)
    return _with_absent_gradients(call, gradients)


def _read_cache(call: Call) -> Call:
    if call["k"] is not None:
        raise InvalidArgument("k is given to kvcache_read, which cannot store it; expected kvcache_append")
    return _native.run(in_operator, _native.CACHE, call)


def _fake_cache(call: Call) -> Call:
    return {"lse": empty_lse(call["q"])}


def _fake_merge(call: Call) -> Call:
    out = call["out_a"].new_empty(call["out_a"].shape)
    return {"out": out, "lse": empty_lse(out), "out_remainder": out.new_empty(out.shape, dtype=torch.uint8)}


_implement(_schemas.attention, _attend, _fake_attend, _autograd.ATTENTION)
_implement(_schemas.attention_into, _attend, _fake_attend)
_implement(
    _schemas.attention_backward,
    _backward,
    lambda call: _with_absent_gradients(call, empty_gradients(call)),
    _autograd.ATTENTION_BACKWARD,
)
_implement(_schemas.kvcache_read, _read_cache, _fake_cache)
_implement(_schemas.kvcache_append, partial(_native.run, in_operator, _native.CACHE), _fake_cache)
_implement(_schemas.scatter, partial(_native.run, in_operator, _native.SCATTER), lambda _call: {})
_implement(_schemas.scatter_keys, partial(_native.run, in_operator, _native.SCATTER), lambda _call: {})
_implement(_schemas.merge, partial(_native.run, in_operator, _native.MERGE), _fake_merge, _autograd.MERGING)
_implement(_schemas.merge_with_remainders, partial(_native.run, in_operator, _native.MERGE), _fake_merge)
