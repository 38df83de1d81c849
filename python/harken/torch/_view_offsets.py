"""Mends PyTorch's compiler where it would send the writes of harken's operators to the wrong part of a tensor.

Other operators are compiled as if harken were not there.
"""

import functools
import importlib
import sys
import threading
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

_aten = torch.ops.aten
_SWAPPING = threading.RLock()


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def register_functionalization(library: Any, operator: Any) -> None:
    """A written view is made again as a slice of its base, whose own offset is forgotten. None asks for as_strided."""

    def functionalize(mode: Any, *call: Any) -> Any:
        rules: Any = importlib.import_module("torch._higher_order_ops.auto_functionalize")
        with _SWAPPING:
            original = rules.try_use_slice
            rules.try_use_slice = lambda base, view: (
                None if _expression(base.storage_offset()) != 0 else original(base, view)
            )
            try:
                return mode.__torch_dispatch__(*call)
            finally:
                rules.try_use_slice = original

    torch.library.register_torch_dispatch(operator, FunctionalTensorMode, functionalize, lib=library)


def mend_lowering() -> None:
    """Inductor runs an operator's fake kernel before it lowers a graph, so a call from there need import nothing."""
    if lowering := getattr(sys.modules.get("torch._inductor.graph"), "GraphLowering", None):
        _mend(lowering)


@functools.cache
def _mend(lowering: Any) -> None:
    original = lowering.call_function

    @functools.wraps(original)
    def call_function(self: Any, target: Any, arguments: Any, options: Any) -> Any:
        node = self.current_node
        # Inductor takes a symbolic offset for 0, and would write `cache[1]` at `cache[0]`.
        if target is _aten.sym_storage_offset.default and _places_an_argument_of_ours(node):
            return _expression(node.meta["val"])
        result = original(self, target, arguments, options)
        if target is _aten.as_strided.default and (excess := _excess_offset(node, arguments, result)) != 0:
            return original(self, target, (*arguments[:3], arguments[3] - excess), options)
        return result

    lowering.call_function = call_function


def _excess_offset(node: Any, arguments: Any, view: Any) -> Any:
    """as_strided counts from the start of the storage, but PyTorch 2.11 adds its offset to an input's own address."""
    if len(arguments) != 4 or arguments[3] is None or node.args[0].op != "placeholder":
        return 0
    if not _places_an_argument_of_ours(node) or (view.get_layout().offset - arguments[3]).expand() != 0:
        return 0  # A newer one has subtracted it.
    return _expression(node.args[0].meta["val"].storage_offset())


def _places_an_argument_of_ours(node: Any) -> bool:
    """Whether it reaches one of harken's operators through nothing but integers, views and copies."""
    waiting, seen = [node], {node}
    while waiting:
        for user in waiting.pop().users:
            if getattr(user.target, "namespace", None) == "harken":
                return True
            is_view = getattr(user.target, "is_view", False) or user.target is _aten.clone.default
            if user not in seen and (is_view or isinstance(user.meta.get("val"), torch.SymInt)):
                seen.add(user)
                waiting.append(user)
    return False
