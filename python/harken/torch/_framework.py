"""PyTorch as the native module sees it from inside an operator."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from harken._frameworks import Framework, PyTorch
from harken._native import GPU_NAME
from harken._workspace import Workspace


def _passing_workspace(device: int, stream: int, _capture: int, size: int) -> Workspace:
    memory = torch.empty(size, dtype=torch.uint8, device=torch.device(GPU_NAME, device))
    return Workspace(memory, memory.data_ptr(), size, stream)


class InOperator(PyTorch):
    """Keeps nothing that the calling thread allocates.

    Before it captures, mode="reduce-overhead" runs a graph once with that thread's allocations sent to the graph's own
    pool, where only the graph's results may stay alive.
    """

    seed: torch.Tensor | None = None

    def __init__(self) -> None:
        super().__init__()
        self.workspace = _passing_workspace

    def records(self, *_tensors: Any) -> bool:
        """The dispatcher has dealt with autograd already."""
        return False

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
