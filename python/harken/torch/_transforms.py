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

from harken._errors import InvalidArgument, Unsupported
from harken._frameworks import NO_GRADIENT, framework_of
from harken._watched import is_transforming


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
                    raise Unsupported(f"{name} {NO_GRADIENT}")
            with enable_single_level_autograd_function():
                return function.apply(keys, *arguments)
        results = run(keys, arguments)
        if written and is_transforming():  # The native module sees only the tensors inside a transform's wrappers.
            torch.autograd.graph.increment_version([arguments[place] for place in written])
        return results

    library.impl(operator, kernel, "Autograd", with_keyset=True)


def register_vmap(library: Any, operator: Any) -> None:
    """One call for each slice, which is right whatever is mapped: lengths, tables, sinks or dropout's seed."""
    written = _written(operator)

    def rule(info: Any, axes: tuple[int | None, ...], *arguments: Any) -> tuple[Any, Any]:
        for place in written:
            if axes[place] is None:
                name = operator._schema.arguments[place].name
                raise InvalidArgument(f"{name} is written under vmap; expected it to be mapped over too")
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
