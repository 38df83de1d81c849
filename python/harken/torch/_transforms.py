"""Gives an operator its kernels for autograd and vmap.

torch.library.register_autograd would fail under torch.func.grad, and drop a forward-mode tangent without a word.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

from harken._errors import InvalidArgument, Unsupported
from harken._frameworks import NO_GRADIENT, framework_of
from harken._watched import is_transforming
from harken.torch._calls import AttentionCall
from harken.torch._overlap import require_slices_apart

_NO_GRADIENT_INTO = (
    "requires a gradient, which a call with out= cannot give under vmap or as attention_into; call it without out="
)


@dataclass(frozen=True)
class Derivative:
    inputs: tuple[str, ...]  # Those that may require a gradient.
    save: Callable[[Any, tuple[Any, ...], Any], None]  # Takes ctx, the arguments and the results.
    differentiate: Callable[..., dict[str, Tensor]]  # Takes ctx and the results' gradients.


def _written(operator: Any) -> list[int]:
    return [place for place, argument in enumerate(operator._schema.arguments) if argument.is_write]


def _as_the_caller_named(names: list[str], arguments: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    form = arguments[names.index("form")] if "form" in names else 0
    stacked = {3: {"q": "qkv"}, 2: {"k": "kv"}}.get(form, {})
    return ((stacked.get(name, name), argument) for name, argument in zip(names, arguments, strict=False))


def _why_no_gradient(operator: Any, name: str, arguments: tuple[Any, ...]) -> str:
    """vmap hides from a call that its inputs require a gradient, so one with out= takes the operator that has none."""
    if operator._opname != "attention_into" or name == "alibi_slopes":
        return NO_GRADIENT
    return _NO_GRADIENT_INTO if AttentionCall(*arguments[1:]).block_table is None else NO_GRADIENT


def register_autograd(library: Any, operator: Any, derivative: Derivative | None) -> None:
    names, written = [argument.name for argument in operator._schema.arguments], _written(operator)

    def run(keys: Any, arguments: tuple[Any, ...]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    def forward(ctx: Any, keys: Any, *arguments: Any) -> Any:
        assert derivative is not None
        # A Function turns both modes off, but an outer transform has yet to see the call.
        with torch.set_grad_enabled(is_transforming()), forward_ad._set_fwd_grad_enabled(is_transforming()):
            results = run(keys, arguments)
        derivative.save(ctx, arguments, results)
        return results

    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        assert derivative is not None
        gradients = derivative.differentiate(ctx, *incoming)
        needs = zip(names, ctx.needs_input_grad[1:], strict=False)  # The dispatcher drops trailing defaults.
        return None, *(gradients[name] if needed else None for name, needed in needs)

    # Like the node of a built-in operator, it serves just the transform whose turn it is.
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"harken_{operator._opname}_", (torch.autograd.function._SingleLevelFunction,), methods)

    def kernel(keys: Any, *arguments: Any) -> Any:
        if forward_ad._current_level >= 0:
            for name, argument in _as_the_caller_named(names, arguments):
                framework_of(type(argument)).refuse_tangent(name, argument)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            for name, argument in zip(names, arguments, strict=False):
                if getattr(argument, "requires_grad", False) and not (derivative and name in derivative.inputs):
                    raise Unsupported(f"{name} {_why_no_gradient(operator, name, arguments)}")
            with enable_single_level_autograd_function():
                return function.apply(keys, *arguments)
        results = run(keys, arguments)
        if written and is_transforming():  # The native module sees only the tensors inside a transform's wrappers.
            torch.autograd.graph.increment_version([arguments[place] for place in written])
        return results

    library.impl(operator, kernel, "Autograd", with_keyset=True)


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


def register_vmap(library: Any, operator: Any, fake: Callable[..., Any]) -> None:
    """One call for each slice, which is right whatever is mapped: lengths, tables, sinks or dropout's seed."""
    names, written = [argument.name for argument in operator._schema.arguments], _written(operator)

    def rule(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
        for place in written:
            if axes[place] is None:
                raise InvalidArgument(f"{names[place]} is written under vmap; expected it to be mapped over too")
        for place in written:
            name, named = names[place], zip(_as_the_caller_named(names, arguments), axes, strict=True)
            others = {other: (x, its_axis) for (other, x), its_axis in named if other != name}
            require_slices_apart(name, arguments[place], axes[place], others)
        if info.batch_size == 0:
            return _no_slices(fake, axes, arguments), 0 if operator._schema.returns else None
        results = [
            operator(*(x if axis is None else x.select(axis, index) for x, axis in zip(arguments, axes, strict=True)))
            for index in range(info.batch_size)
        ]
        if not operator._schema.returns:
            return None, None
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        return tuple(map(torch.stack, zip(*results, strict=True))), 0

    torch.library.register_vmap(operator, rule, lib=library)
