"""Finds shared memory where the library cannot, as it is given a copy of a written tensor or one slice at a time."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch

from harken._errors import InvalidArgument


def require_writable(name: str, tensor: Tensor, others: dict[str, Any]) -> None:
    """The library's refusals, for a tensor that a result is copied into. Dynamo can tell only a tensor's identity."""
    is_visible = not torch.compiler.is_dynamo_compiling()
    for other_name, other in others.items():
        if isinstance(other, Tensor) and (tensor is other or (is_visible and overlap(tensor, other))):
            raise _refusal(name, other_name)
    refuse_negated(name, tensor)
    if is_visible and not tensor.is_contiguous() and any(_repeats(tensor, axis) for axis in range(tensor.ndim)):
        raise _refusal(name, "itself")


def refuse_negated(name: str, tensor: Tensor) -> None:
    if not torch.compiler.is_dynamo_compiling() and tensor.is_neg():
        raise InvalidArgument(f"{name} is a lazily negated view; pass {name}.resolve_neg()")


def require_slices_apart(name: str, tensor: Tensor, axis: int, others: dict[str, tuple[Any, int | None]]) -> None:
    """Under vmap, no call may write what another reads or writes. Within each call, the library checks."""
    if _repeats(tensor, axis):
        raise _refusal(name, "itself")
    size = tensor.shape[axis]
    for other_name, (other, other_axis) in others.items():
        if not isinstance(other, Tensor) or not overlap(tensor, other):
            continue
        if other_axis is None or any(
            overlap(tensor.select(axis, index), other.narrow(other_axis, start, end - start))
            for index in range(size)
            for start, end in ((0, index), (index + 1, size))
        ):
            raise _refusal(name, other_name)


def _refusal(name: str, other: str) -> InvalidArgument:
    return InvalidArgument(
        f"{name} overlaps {other} in memory, and the call writes {name}; "
        "expected separate tensors, or slices that share no element"
    )


def _repeats(tensor: Tensor, axis: int) -> bool:
    size = tensor.shape[axis]
    return bool(size > 1) and overlap(tensor.narrow(axis, 0, 1), tensor.narrow(axis, 1, size - 1))


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether they share a byte, in any slice of a vmap that is under way."""
    a, b = _unwrapped(a), _unwrapped(b)
    if not all(x.layout is torch.strided and not x.is_nested and torch._C._has_storage(x) for x in (a, b)):
        return False
    if torch._C._is_alias_of(a, b):  # type: ignore[attr-defined]
        gap = 0
    elif any(map(_functorch.is_functionaltensor, (a, b))):  # It wraps each input as if it had memory of its own.
        return overlap(*(_functorch.get_unwrapped(x) if _functorch.is_functionaltensor(x) else x for x in (a, b)))
    elif a.device == b.device and _has_memory(a) and _has_memory(b):
        gap = b.untyped_storage().data_ptr() - a.untyped_storage().data_ptr()
        if not -b.untyped_storage().nbytes() < gap < a.untyped_storage().nbytes():
            return False
    else:
        return False
    if any(_known(x.numel()) == 0 for x in (a, b)):
        return False
    # A byte of both lies some steps above a's lowest, and some below b's highest.
    steps_a, steps_b = _steps(a), _steps(b)
    gap += _known(b.storage_offset()) * b.element_size() - _known(a.storage_offset()) * a.element_size()
    highest = gap + sum(step * most for step, most in steps_b.items())
    return _is_sum(highest, sorted((steps_a + steps_b).items(), reverse=True))


def _unwrapped(x: Tensor) -> Tensor:
    while _functorch.is_batchedtensor(x) or _functorch.is_gradtrackingtensor(x):
        x = _functorch.get_unwrapped(x)
    return x


def _has_memory(x: Tensor) -> bool:
    return not x.is_meta and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__


def _known(size: Any) -> int:
    """A symbolic size as it is in this trace, which stays symbolic."""
    return int((size.node.hint or 0) if isinstance(size, torch.SymInt) else size)


def _steps(x: Tensor) -> Counter[int]:
    """How often each step, in bytes, can be taken."""
    steps = Counter({1: x.element_size() - 1})
    for size, stride in zip(x.shape, x.stride(), strict=True):
        if step := _known(stride) * x.element_size():
            steps[step] += _known(size) - 1
    return steps


def _is_sum(total: int, steps: list[tuple[int, int]]) -> bool:
    """Large steps first. In the usual layouts each then has one or two counts that the rest could complete."""
    if not steps:
        return total == 0
    (step, most), *rest = steps
    least = max(0, -((sum(size * count for size, count in rest) - total) // step))
    return any(_is_sum(total - count * step, rest) for count in range(least, min(most, total // step) + 1))
