"""PyTorch as the native module sees it from inside an operator."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from harken._frameworks import Framework, PyTorch


class InOperator(PyTorch):
    """Keeps nothing that the calling thread allocates.

    Before it captures, mode="reduce-overhead" runs a graph once with that thread's allocations sent to the graph's own
    pool, where only the graph's results may stay alive.
    """

    most_kept_bytes = 0
    seed: torch.Tensor | None = None

    def records(self, *_tensors: Any) -> bool:
        """The dispatcher has dealt with autograd already."""
        return False

    def refuse_unseen(self, name: str, tensor: Any) -> None:
        """And with tangents and tracers."""

    def draw_seed(self, q: Any) -> Any:
        return super().draw_seed(q) if self.seed is None else self.seed


FRAMEWORK = InOperator()


def framework_of(_kind: type) -> Framework:
    return FRAMEWORK


def seeded(seed: torch.Tensor | None) -> Callable[[type], Framework]:
    """A `framework_of` whose dropout uses `seed`."""
    if seed is None:
        return framework_of
    framework = copy.copy(FRAMEWORK)
    framework.seed = seed
    return lambda _kind: framework
