"""Mends PyTorch's compiler where it would send an operator's writes to the wrong part of a tensor, with no error."""

import functools
import sys
from typing import Any

import torch

_aten = torch.ops.aten


def mend_view_offsets() -> None:
    """Each stage of the compiler runs an operator's fake kernel first, so a call from there need import nothing."""
    if functionalization := sys.modules.get("torch._higher_order_ops.auto_functionalize"):
        _slice_only_from_the_start(functionalization)
    if lowering := sys.modules.get("torch._inductor.lowering"):
        _lower_symbolic_offsets(lowering)
        _count_offsets_from_inputs(lowering)


@functools.cache
def _slice_only_from_the_start(functionalization: Any) -> None:
    """A written view is made again as a slice of its base, whose own offset is forgotten. None asks for as_strided."""
    if original := getattr(functionalization, "try_use_slice", None):

        def try_use_slice(base: torch.Tensor, view: torch.Tensor) -> Any:
            return original(base, view) if _expression(base.storage_offset()) == 0 else None

        functionalization.try_use_slice = try_use_slice


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def _lower_symbolic_offsets(lowering: Any) -> None:
    """Without this rule a symbolic offset is taken for 0, and `cache[1]` is written at `cache[0]`."""
    operator = _aten.sym_storage_offset.default
    if operator not in lowering.lowerings or operator in lowering.fallbacks:
        lowering.lowerings[operator] = lambda _view: _expression(lowering.V.graph.current_node.meta["val"])
        lowering.fallbacks.discard(operator)


@functools.cache
def _count_offsets_from_inputs(lowering: Any) -> None:
    """as_strided counts from the start of the storage, but PyTorch 2.11 adds its offset to an input's own address."""
    original = lowering.lowerings[_aten.as_strided.default]

    @functools.wraps(original)
    def as_strided(*arguments: Any, **options: Any) -> Any:
        view, node = original(*arguments, **options), lowering.V.graph.current_node
        if len(arguments) != 4 or arguments[3] is None or not _views_an_input_of_our_graph(node):
            return view
        own_offset = _expression(node.args[0].meta["val"].storage_offset())
        if own_offset == 0 or (view.get_layout().offset - arguments[3]).expand() != 0:  # A newer one has subtracted it.
            return view
        return original(*arguments[:3], arguments[3] - own_offset, **options)

    lowering.lowerings[_aten.as_strided.default] = as_strided


def _views_an_input_of_our_graph(node: Any) -> bool:
    return (
        node.target is _aten.as_strided.default
        and node.args[0].op == "placeholder"
        and any(getattr(other.target, "namespace", None) == "harken" for other in node.graph.nodes)
    )
