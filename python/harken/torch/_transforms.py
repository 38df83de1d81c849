"""Gives an operator its kernels for autograd and vmap.

torch.library.register_autograd would fail under torch.func.grad, and drop a forward-mode tangent without a word.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

from harken._errors import InvalidArgument, Unsupported
from harken._fields import Call, public_name
from harken.torch import _flops, _schemas
from harken.torch._autograd import ATTENTION, Derivative, function_of
from harken.torch._framework import IN_OPERATOR, NO_GRADIENT
from harken.torch._overlap import require_slices_apart
from harken.torch._watching import is_transforming

_NO_GRADIENT_INTO = (
    "requires a gradient, which a call with out= cannot give under vmap or as attention_into; call it without out="
)


def _why_no_gradient(operator: _schemas.Operator, name: str, call: Call) -> str:
    """vmap hides from a call that its inputs require a gradient, so one with out= takes the operator that has none."""
    is_for_out = operator is _schemas.attention_into and name in (*ATTENTION.inputs, "out")
    return _NO_GRADIENT_INTO if is_for_out and call["block_table"] is None else NO_GRADIENT


def register_autograd(operator: _schemas.Operator, derivative: Derivative | None) -> None:
    function: Any = derivative and function_of(derivative, f"harken_{operator.overload._opname}_", is_operator=True)

    def kernel(keys: Any, *arguments: Any) -> Any:
        def run() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return operator.overload.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

        def run_in_function(_call: Call) -> Call:
            # A Function turns both modes off, but an outer transform has yet to see the call.
            with torch.set_grad_enabled(is_transforming()), forward_ad._set_fwd_grad_enabled(is_transforming()):
                return operator.named(run())

        if torch._C._len_torch_dispatch_stack():
            _flops.teach_counters()
        if forward_ad._current_level >= 0:
            for name, x in (call := operator.call(arguments)).items():
                if isinstance(x, Tensor):
                    IN_OPERATOR.refuse_tangent(public_name(call, name), x)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            for name, x in (call := operator.call(arguments)).items():
                if getattr(x, "requires_grad", False) and not (derivative and name in derivative.inputs):
                    raise Unsupported(f"{name} {_why_no_gradient(operator, name, call)}")
            with enable_single_level_autograd_function():
                return function.apply(run_in_function, call, operator.names, *arguments)
        results = run()
        if operator.written and is_transforming():  # The native module sees only the tensors inside their wrappers.
            torch.autograd.graph.increment_version([arguments[operator.names.index(x)] for x in operator.written])
        return results

    _schemas.LIBRARY.impl(operator.overload, kernel, "Autograd", with_keyset=True)


def _no_slices(fake: Callable[..., Any], axes: tuple[int | None, ...], arguments: tuple[Any, ...]) -> Any:
    """The results of vmap over an empty axis."""

    def one_slice(x: Tensor, axis: int | None) -> Tensor:
        return torch.empty([size for i, size in enumerate(x.shape) if i != axis], dtype=x.dtype, device="meta")

    def stack(like: Tensor) -> Tensor:
        empty: Tensor = arguments[0].new_empty((0, *like.shape), dtype=like.dtype)
        for x in arguments:
            if like.is_floating_point() and getattr(x, "requires_grad", False):
                empty = empty + x.sum()  # So that x gets a gradient of zeros.
        return empty

    results = fake(*(one_slice(x, i) if isinstance(x, Tensor) else x for x, i in zip(arguments, axes, strict=True)))
    return tree_map_only(Tensor, stack, results)


def register_vmap(operator: _schemas.Operator, fake: Callable[..., Any]) -> None:
    """One call for each slice, which is right whatever is mapped: lengths, tables, sinks or dropout's seed."""

    def rule(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
        call, axis_of = operator.call(arguments), dict(zip(operator.names, axes, strict=False))
        for name in operator.written:
            if axis_of[name] is None:
                raise InvalidArgument(f"{name} is written under vmap; expected it to be mapped over too")
        for name in operator.written:
            others = {public_name(call, x): (call[x], axis_of.get(x)) for x in call if x != name}
            require_slices_apart(name, call[name], axis_of[name], others)
        if info.batch_size == 0:
            return _no_slices(fake, axes, arguments), 0 if operator.results else None
        slices = [
            [x if axis is None else x.select(axis, index) for x, axis in zip(arguments, axes, strict=True)]
            for index in range(info.batch_size)
        ]
        results = [operator.named(operator.overload(*one)) for one in slices]
        stacks = {name: torch.stack([one[name] for one in results]) for name in operator.results}
        return operator.values(stacks), 0 if operator.results else None

    torch.library.register_vmap(operator.overload, rule, lib=_schemas.LIBRARY)
