"""Workspaces: the device memory in which a call keeps partial results, rotated queries and sums of gradients."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from harken._control import Memory

# A larger one is for a long prefill or backward pass, whose time hides an allocation.
MOST_KEPT_BYTES = 2**27


@dataclass(frozen=True)
class Workspace:
    memory: Memory
    address: int
    size: int
    stream: int


class Workspaces(threading.local):
    """Each thread keeps its last workspace on each device, which spares a decode call an allocation.

    Threads cannot share one even on the same stream, where one's append may come between the other's append and its
    attention. A graph cannot use a kept one, as it may be replayed on any stream at any time.
    """

    def __init__(self, empty: Callable[[int, int], Memory]) -> None:
        """`empty(device, size)` allocates bytes that may be dropped while the current stream still uses them."""
        self._empty = empty
        self._kept: dict[int, Workspace] = {}

    def get(self, device: int, stream: int, capture: int, size: int) -> Workspace:
        """At least `size` bytes for one call on the current stream."""
        kept = self._kept.get(device)
        if kept is not None and kept.stream == stream and kept.size >= size and not capture:
            return kept
        memory = self._empty(device, size)
        workspace = Workspace(memory, memory.data_ptr(), size, stream)
        if not capture and size <= MOST_KEPT_BYTES:
            self._kept[device] = workspace
        return workspace
