"""Keeps PyTorch's compiler from drawing dropout's seed a second time, for the backward pass.

To meet a small activation_memory_budget it repeats anything, random operators included, with new random numbers.
"""

import functools
import importlib
from typing import Any

import torch

from harken.torch import _schemas


def _seed(node: Any) -> Any:
    into, wrappers = _schemas.attention_into.overload, torch.ops.higher_order
    for operator in (_schemas.attention, _schemas.attention_into):
        if node.target is operator.overload:
            return node.args[operator.names.index("dropout_seed")]
    if node.target in (wrappers.auto_functionalized, wrappers.auto_functionalized_v2) and node.args[0] is into:
        return node.kwargs["seed"]
    return None


@functools.cache
def keep_seeds_for_backward() -> None:
    """A graph without harken's dropout is partitioned as before."""
    partitioners: Any = importlib.import_module("torch._functorch.partitioners")
    original = partitioners.choose_saved_values_set

    @functools.wraps(original)
    def choose_saved_values_set(graph: Any, node_info: Any, *arguments: Any, **options: Any) -> Any:
        saved = original(graph, node_info, *arguments, **options)
        seeds = dict.fromkeys(seed for seed in map(_seed, graph.nodes) if seed is not None)
        return [*saved, *(seed for seed in seeds if node_info.is_required_fw(seed) and seed not in saved)]

    partitioners.choose_saved_values_set = choose_saved_values_set
