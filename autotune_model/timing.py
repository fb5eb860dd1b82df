"""Times GPU work as a model serves it: in a CUDA graph, with the weights out of L2."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from autotune_model.tactics.candidate import TimingMode

Call = Callable[[], object]
Sampler = Callable[[], float]  # Each call runs the work once more, and gives us per launch.

# L2 is not strictly least-recently-used, so evicting a line takes more than its size in traffic.
EVICTING_L2_MULTIPLE = 2


class Timer:
    """Holds what timings on one GPU share. Use it with that GPU current."""

    def __init__(self, mode: TimingMode = "graph_cold") -> None:
        self._mode = mode
        rows = _evicting_bytes() // (4096 * torch.float32.itemsize)
        self._evictor = torch.zeros(rows, 4096, dtype=torch.float32, device="cuda")
        self._row_maxima = self._evictor.amax(dim=1)
        self._capture_stream = torch.cuda.Stream()
        # The events are nodes of the graph, so a host that is late to launch it adds nothing.
        in_graph = mode != "eager"
        self._start = torch.cuda.Event(enable_timing=True, external=in_graph)
        self._stop = torch.cuda.Event(enable_timing=True, external=in_graph)
        # All graphs take scratch memory from one pool, which lives as long as one of them does.
        self._pool = torch.cuda.graph_pool_handle()
        self._pool_keeper = self._capture(self._evict_l2)

    def sampler(self, launches: Sequence[Call]) -> Sampler:
        """Prepare to time the launches back to back. Each must have run once before."""
        run: Call = partial(self._run, launches)
        if self._mode != "eager":
            run = self._capture(run).replay
        stream = torch.cuda.current_stream()

        def sample() -> float:
            run()
            stream.synchronize()
            return float(self._start.elapsed_time(self._stop)) * 1e3 / len(launches)

        return sample

    def _run(self, launches: Sequence[Call]) -> None:
        if self._mode != "graph_warm":
            self._evict_l2()
        if self._mode == "eager":
            torch.cuda.synchronize()  # Or the host would get ahead and hide its own cost.
        self._start.record()
        for launch in launches:
            launch()
        self._stop.record()

    def _evict_l2(self) -> None:
        # By reading: writing would leave dirty lines for the timed kernel to write back.
        torch.amax(self._evictor, dim=1, out=self._row_maxima)

    def _capture(self, work: Call) -> torch.cuda.CUDAGraph:
        # torch.cuda.graph would also synchronise and empty the allocator's cache, every time.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._capture_stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph


def cold_rotation(
    weights: Sequence[Tensor], launches: int, share_read: float = 1.0
) -> list[Sequence[Tensor]]:
    """Weights for each launch, copied often enough that none finds its own in L2.

    A launch reads ``share_read`` of the bytes. Short of memory, there are fewer launches.
    """
    bytes_read = share_read * sum(tensor.nbytes for tensor in weights)
    wanted = min(launches, 1 + int(_evicting_bytes() // bytes_read))
    copies = [weights]
    try:
        while len(copies) < wanted:
            copies.append([tensor.clone() for tensor in weights])
    except torch.OutOfMemoryError:
        return [weights]
    return [copies[index % wanted] for index in range(launches)]


def time_cold(
    launch: Callable[..., object],
    weights: Sequence[Tensor],
    launches: int = 8,
    samples: int = 5,
) -> float:
    """The median time in us of ``launch(*weights)`` on the current GPU."""
    launch(*weights)
    calls = [partial(launch, *copy) for copy in cold_rotation(weights, launches)]
    sample = Timer().sampler(calls)
    return statistics.median(sample() for _ in range(samples))


def _evicting_bytes() -> int:
    l2_bytes: int = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return EVICTING_L2_MULTIPLE * l2_bytes
