"""The public functions as a tracer, a transform or a profiler sees them: each becomes one operator.

Only what the trace itself relies on is checked here. The library checks the rest when the operator runs.
"""

from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from harken import _arguments, _native
from harken._errors import InvalidArgument, Unsupported
from harken._fields import DESCALES, TENSORS, Call, public_name
from harken.torch import _passes, _schemas
from harken.torch._autograd import ATTENTION, MERGING
from harken.torch._framework import IN_OPERATOR, NO_GRADIENT
from harken.torch._overlap import overlap, refuse_negated, require_writable
from harken.torch._shapes import out_dtype, out_shape

_INPUTS = {0: ("q", "k", "v"), 2: ("q", "k"), 3: ("q",)}  # By the call's form.


def run(operation: int, call: Call) -> Call:
    """As _native.run."""
    call = _arguments.checked(call)
    first = call.get("key" if operation == _native.SCATTER else "q")
    for name in DESCALES:
        if isinstance(call.get(name), float) and isinstance(first, Tensor):
            call[name] = torch.full((), call[name], dtype=torch.float32, device=first.device)
    if operation == _native.FORWARD:
        return _attend(call)
    if operation == _native.CACHE:
        return _attend_to_cache(call)
    if operation == _native.SCATTER:
        values = () if call["value"] is None and call["value_cache"] is None else ("value", "value_cache")
        _check(call, ("key", "key_cache", "slot_mapping", *values))
        return _write(_schemas.scatter if values else _schemas.scatter_keys, call)
    _check(call, MERGING.inputs, MERGING.inputs)
    _check_rank(call, "out_a", 3, 4)
    return _schemas.merge(call)


def _needs_gradient(tensor: Any) -> bool:
    return torch.is_grad_enabled() and isinstance(tensor, Tensor) and tensor.requires_grad


def _check(call: Call, required: tuple[str, ...], differentiable: tuple[str, ...] = ()) -> None:
    for field, tensor in call.items():
        if field in TENSORS and (tensor is not None or field in required):
            name = public_name(call, field)
            if not isinstance(tensor, Tensor):
                got = "None" if tensor is None else f"of type {type(tensor).__name__}"
                raise InvalidArgument(f"{name} is {got}; expected a PyTorch tensor, as PyTorch is tracing this call")
            if field not in differentiable and _needs_gradient(tensor):
                raise Unsupported(f"{name} {NO_GRADIENT}")


def _check_rank(call: Call, field: str, *ranks: int) -> None:
    if call[field].ndim not in ranks:
        expected = " or ".join([str(rank) for rank in ranks])
        raise InvalidArgument(f"{public_name(call, field)} has {call[field].ndim} dimensions; expected {expected}")


def _attend(call: Call) -> Call:
    inputs, out = _INPUTS[call.get("form", 0)], call.get("out")
    packed, paged = call.get("cu_seqlens_q") is not None, call.get("block_table") is not None
    # Dynamo unrolls a list.
    needs_gradient = not paged and any([_needs_gradient(call.get(name)) for name in ATTENTION.inputs])  # noqa: C419
    _check(call, inputs, (*ATTENTION.inputs, "out") if needs_gradient else ())
    for name in inputs:
        has_extra_axis = public_name(call, name) != name or (paged and name != "q")
        _check_rank(call, name, (3 if packed else 4) + int(has_extra_axis))
    call = call if paged else IN_OPERATOR.autocast(call)

    if out is not None and not needs_gradient:
        call = _passes.with_seed(call)
        results = _write(_schemas.attention_into, call)
        s_dmask = results["s_dmask"] if call.get("return_attn_probs") else None
        return {"out": out, "lse": results["lse"], "s_dmask": s_dmask}
    # torch.jit.trace checks its graph against one traced without gradients.
    will_train = needs_gradient and (torch.compiler.is_dynamo_compiling() or not torch._C._is_tracing())
    results = _passes.forward_operator({**call, "will_train": will_train})
    return results if out is None else {**results, "out": _copy(results["out"], out, call)}


def _copy(result: Tensor, out: Tensor, call: Call) -> Tensor:
    """An operator that writes in place can have no gradient, and copy_ alone would broadcast and convert."""
    if out.shape != result.shape or out.dtype != result.dtype or out.device != result.device:
        raise InvalidArgument("out has the wrong shape, dtype or device; expected q's, with v's head size")
    require_writable("out", out, {public_name(call, name): x for name, x in call.items() if name != "out"})
    return out.copy_(result)


def _attend_to_cache(call: Call) -> Call:
    inputs = ("q", "k_cache", "v_cache")
    _check(call, inputs)
    for name in inputs:
        _check_rank(call, name, 4)
    q, out = call["q"], call.get("out")
    if out is None:
        like = q
        if _transforms():  # Under vmap it must be mapped over if any argument is.
            like = sum([x.new_zeros(()) for x in call.values() if isinstance(x, Tensor)], q.new_zeros(()))
        out = like.new_empty(out_shape(q, call["k_cache"], call["v_cache"]), dtype=out_dtype(q))
    operator = _schemas.kvcache_read if call.get("k") is None else _schemas.kvcache_append
    return {**_write(operator, {**call, "out": out}), "out": out}


def _transforms() -> list[Any]:
    """The kinds of torch.func's transforms that are under way."""
    if torch.compiler.is_dynamo_compiling():
        return []
    return [interpreter.key() for interpreter in torch._C._functorch.get_interpreter_stack() or ()]


def _write(operator: _schemas.Operator, call: Call) -> Call:
    """Calls an operator that writes. torch.func.functionalize knows how to undo that only for PyTorch's own."""
    if torch.compiler.is_dynamo_compiling():
        return operator(call)
    for name in operator.written:
        refuse_negated(name, call[name])
    if torch._C._functorch.TransformType.Functionalize not in _transforms():
        return operator(call)
    for first, second in combinations(operator.written, 2):
        if overlap(call[first], call[second]):  # Copying the second back would undo the writes to the first.
            raise Unsupported(
                f"{first} overlaps {second}, and torch.func.functionalize would keep the writes to only one of them; "
                "expected separate tensors, or slices that share no element"
            )
    keywords = dict(zip([x.name for x in operator.overload._schema.arguments], operator.arguments(call), strict=True))
    values = torch.ops.higher_order.auto_functionalized(operator.overload, **keywords)
    for name, value in zip(operator.written, values[-len(operator.written) :], strict=True):
        call[name].copy_(value)
    return dict(zip(operator.results, values, strict=False))
