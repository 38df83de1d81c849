"""Workspaces: the device memory in which a call keeps partial results, rotated queries and sums of gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

# A larger one is for a long prefill or backward pass, whose time hides an allocation.
MOST_KEPT_BYTES = 2**27
PER_THREAD_STREAM = 2  # cudaStreamPerThread: one handle for another stream in each thread.


class Memory(Protocol):
    def data_ptr(self) -> int: ...


@dataclass(frozen=True, slots=True)
class Workspace:
    memory: Memory
    address: int
    size: int
    stream: int
    keep_for: int | None  # The device for which it is kept after the call.


class Workspaces:
    """Keeps the last workspace of each device, which spares a decode call an allocation.

    A call takes it out until all its kernels are queued, as another thread's may come between them on the same stream.
    A graph cannot use a kept one, as it may be replayed on any stream at any time.
    """

    def __init__(self, empty: Callable[[int, int], Memory], most_kept_bytes: int = MOST_KEPT_BYTES) -> None:
        """`empty(device, size)` allocates bytes that may be dropped while the current stream still uses them."""
        self._empty, self._most_kept_bytes = empty, most_kept_bytes
        self._kept: dict[int, Workspace] = {}

    def take(self, device: int, stream: int, capture: int, size: int) -> Workspace | None:
        """At least `size` bytes for one call on the current stream, or None if the library is to borrow them."""
        if not capture:
            if stream == PER_THREAD_STREAM:  # PyTorch's allocator would hand one thread's memory to another.
                return None
            kept = self._kept.pop(device, None)
            if kept is not None and kept.stream == stream and kept.size >= size:
                return kept
            del kept  # The allocator may want its memory.
        memory = self._empty(device, size)
        keep_for = None if capture or size > self._most_kept_bytes else device
        return Workspace(memory, memory.data_ptr(), size, stream, keep_for)

    def give_back(self, workspace: Workspace) -> None:
        if workspace.keep_for is not None:
            self._kept[workspace.keep_for] = workspace
