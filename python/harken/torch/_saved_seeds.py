"""Keeps PyTorch's compiler from drawing dropout's seed a second time, for the backward pass.

To meet a small activation_memory_budget it repeats anything, random operators included, with new random numbers.
"""

import functools
from typing import Any

import torch

from harken.torch._calls import AttentionCall

_SEED = AttentionCall._fields.index("seed")


@functools.cache
def keep_seeds_for_backward() -> None:
    """A graph without harken's dropout is partitioned as before."""
    from torch._functorch import partitioners

    original = partitioners.choose_saved_values_set

    @functools.wraps(original)
    def choose_saved_values_set(graph: Any, node_info: Any, *arguments: Any, **options: Any) -> Any:
        saved = original(graph, node_info, *arguments, **options)
        calls = (node for node in graph.nodes if node.target is torch.ops.harken.attention.default)
        seeds = dict.fromkeys(node.args[_SEED] for node in calls if node.args[_SEED] is not None)
        # A checkpoint's seed is drawn again from the state that the first draw had.
        lost = [
            x for x in seeds if node_info.is_required_fw(x) and x not in saved and not partitioners.must_recompute(x)
        ]
        return [*saved, *lost]

    partitioners.choose_saved_values_set = choose_saved_values_set
