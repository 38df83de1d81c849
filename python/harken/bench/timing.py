"""How a call is timed, and how fast the device can possibly go."""

import statistics
import time
import timeit
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import torch

from harken import InvalidArgument, devices
from harken.bench.results import Latency

Call = Callable[[], Any]  # It returns the output, or in a backward case a sequence of gradients.

ROUNDS = 3
REPLAYS = 9
REST_SECONDS = 0.040
FLUSH_BYTES = 256 << 20
# Neither probe reaches the hardware's limit: the best attention kernels pass the matrix product by about 5 %.
PEAK_MARGIN = 1.25


@dataclass(frozen=True)
class Peak:
    operations_per_second: float
    bytes_per_second: float
    # What an idle device might reach, where that can be told on a busy one.
    idle_operations_per_second: float = 0.0
    idle_bytes_per_second: float = 0.0

    def best_with(self, other: "Peak") -> "Peak":
        return Peak(*map(max, astuple(self), astuple(other)))


class Clock:
    """Times calls on the CPU, by the wall clock."""

    product_size = 1024
    product_types: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float32)  # Most CPUs are faster in float32.
    read_size = 1

    def __init__(self, device: torch.device, name: str) -> None:
        self.device, self.name = device, name
        # Caches are emptied by reading: writing would leave dirty lines, which slow the next kernel.
        self._flush = torch.ones(FLUSH_BYTES // 4, device=device).sum

    def capture(self, call: Call) -> Call:
        """The form in which a call is timed. The call must have run once."""
        return call

    def _round(self, replay: Call) -> list[float]:
        seconds = []
        for _ in range(REPLAYS):
            self._flush()
            start = time.perf_counter()
            replay()
            seconds.append(time.perf_counter() - start)
        return seconds

    def time(self, replays: Mapping[str, Call]) -> dict[str, Latency]:
        """Interleaves the calls, so that a change in clock speed or temperature meets them all."""
        rounds: dict[str, list[list[float]]] = {name: [] for name in replays}
        for _ in range(ROUNDS):
            for name, replay in replays.items():
                time.sleep(REST_SECONDS)
                rounds[name].append(self._round(replay))
        return {name: _summarise(seconds) for name, seconds in rounds.items()}

    def measure_peak(self) -> Peak:
        """The best rates of a large matrix product and of a large read. Constant inputs draw the least power."""

        def fastest(call: Call) -> float:
            call()
            return min(self._round(self.capture(call)))

        size = self.product_size
        matrices = (torch.ones(size, size, dtype=dtype, device=self.device) for dtype in self.product_types)
        products = [partial(torch.mm, matrix, matrix.T) for matrix in matrices]
        memory = torch.ones(self.read_size * FLUSH_BYTES // 4, device=self.device)

        def rates(seconds: Callable[[Call], float]) -> tuple[float, float]:
            return 2 * size**3 / min(map(seconds, products)), memory.nbytes / seconds(memory.sum)

        return Peak(*rates(fastest), *(rates(_idle_seconds) if self.device.type == "cpu" else ()))


def _idle_seconds(call: Call) -> float:
    """One thread's CPU time, shared among all threads. Unlike the wall clock, it stops while other programs run."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        calls, seconds = timeit.Timer(call, timer=time.thread_time).autorange()
    finally:
        torch.set_num_threads(threads)
    return seconds / calls / threads


class CudaClock(Clock):
    """Times replays of a CUDA graph, by events, which leaves the host's share of a call out."""

    product_size = 8192
    product_types = (torch.bfloat16,)
    read_size = 4

    def __init__(self, device: torch.device) -> None:
        torch.cuda.set_device(device)
        # A graph cannot be captured on the default stream. With all work on this one, whatever a library sets up
        # per stream is there before the capture.
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        torch.cuda.set_stream(self._stream)
        super().__init__(device, torch.cuda.get_device_name(device))

    def capture(self, call: Call) -> Call:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream):
            out = call()
        return partial(_replay, graph, out, call)

    def _round(self, replay: Call) -> list[float]:
        event = partial(torch.cuda.Event, enable_timing=True)
        events = [(event(), event()) for _ in range(REPLAYS)]
        for start, end in events:
            self._flush()  # It also keeps the GPU busy while the host queues the next three.
            start.record(self._stream)
            replay()
            end.record(self._stream)
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in events]


def _replay(graph: torch.cuda.CUDAGraph, out: Any, _captured: Call) -> Any:
    """The captured call is held because it owns tensors that the graph reads."""
    graph.replay()
    return out


def _summarise(rounds: list[list[float]]) -> Latency:
    lower, _, upper = statistics.quantiles([seconds for one_round in rounds for seconds in one_round])
    return Latency(statistics.median(map(statistics.median, rounds)), (upper - lower) / 2)


def open_clock(name: str | None) -> Clock:
    """The clock of the named device; by default the first GPU, else the CPU."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    name = name or ("cuda" if gpus else "cpu")
    device = "cuda:0" if name == "cuda" else name
    if device == "cpu":
        threads = torch.get_num_threads()
        return Clock(torch.device(device), f"{devices()[0].description}, {threads} thread{'s' * (threads > 1)}")
    if device not in gpus:
        raise InvalidArgument(f"--device is {name!r}, but PyTorch has only {', '.join(['cpu', *gpus])}")
    return CudaClock(torch.device(device))
