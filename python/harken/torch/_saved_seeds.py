"""Keeps PyTorch's compiler from drawing dropout's seed a second time, for the backward pass.

To meet a small activation_memory_budget it repeats anything, random operators included, with new random numbers.
"""

import functools
import importlib
from typing import Any

import torch

from harken.torch._calls import AttentionCall

_SEED = AttentionCall._fields.index("seed")


@functools.cache
def keep_seeds_for_backward() -> None:
    """A graph without harken's dropout is partitioned as before."""
    partitioners: Any = importlib.import_module("torch._functorch.partitioners")
    original = partitioners.choose_saved_values_set

    @functools.wraps(original)
    def choose_saved_values_set(graph: Any, node_info: Any, *arguments: Any, **options: Any) -> Any:
        saved = original(graph, node_info, *arguments, **options)
        calls = (node for node in graph.nodes if node.target is torch.ops.harken.attention.default)
        seeds = dict.fromkeys(node.args[_SEED] for node in calls if node.args[_SEED] is not None)
        return [*saved, *(seed for seed in seeds if node_info.is_required_fw(seed) and seed not in saved)]

    partitioners.choose_saved_values_set = choose_saved_values_set
