"""Times GPU work as a model serves it: in a CUDA graph, with the weights out of L2."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

import torch
from torch import Tensor

from autotune_model.tactics.candidate import TimingMode

Call = Callable[[], object]
Sampler = Callable[[], float]  # Each call runs the work once more, and gives us per launch.

# L2 is not strictly least-recently-used, so evicting a line takes more than its size in traffic.
EVICTING_L2_MULTIPLE = 2
CLOCKS_PER_US = 2000  # A slower clock only lengthens a delay.
FIRST_LAUNCH_US, EVENT_US = 40.0, 20.0  # Of CPU time.
PATIENCE = (1.15, 3.0, 12.0)  # The CPU's lead in each attempt, over what it should need.
SURE_SHARE = 0.85  # Of a kernel's expected time, that counts towards the lead.

_Span = tuple[torch.cuda.Event, torch.cuda.Event]


class Timer:
    """Holds what timings on one GPU share. Use it with that GPU current."""

    def __init__(self, mode: TimingMode = "graph_cold") -> None:
        self._mode = mode
        self._evict_l2 = None if mode == "graph_warm" else _L2Evictor()
        # The events are nodes of the graph, so a host that is late to launch it adds nothing.
        self._events = _Events(in_graph=mode != "eager")
        self._capture_stream = torch.cuda.Stream()
        # All graphs take scratch memory from one pool, which lives as long as one of them does.
        self._pool = torch.cuda.graph_pool_handle()
        self._pool_keeper = self._capture(self._events[0].record)

    def sampler(self, launches: Sequence[Call]) -> Sampler:
        """Prepare to time the launches back to back. Each must have run once before."""
        sample = self.batch_sampler([launches])
        return lambda: sample()[0] / len(launches)

    def batch_sampler(self, groups: Sequence[Sequence[Call]]) -> Callable[[], list[float]]:
        """The same for many groups of launches in one graph. It gives each group's us."""
        step = 2 if self._evict_l2 else 1  # With nothing between, a group starts as the last stops.
        spans = [(self._events[step * i], self._events[step * i + 1]) for i in range(len(groups))]
        run: Call = partial(self._run, groups, spans)
        if self._mode != "eager":
            run = self._capture(run).replay
        stream = torch.cuda.current_stream()

        def sample() -> list[float]:
            run()
            stream.synchronize()
            return [1e3 * start.elapsed_time(stop) for start, stop in spans]

        return sample

    def _run(self, groups: Sequence[Sequence[Call]], spans: Sequence[_Span]) -> None:
        stream = torch.cuda.current_stream()
        for launches, (start, stop) in zip(groups, spans, strict=True):
            if self._evict_l2:
                self._evict_l2()
            if self._mode == "eager":
                torch.cuda.synchronize()  # Or the host would get ahead and hide its own cost.
            if self._evict_l2 or start is spans[0][0]:
                start.record(stream)
            for launch in launches:
                launch()
            stop.record(stream)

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


class QueuedTimer:
    """Times eager launches that the CPU has queued in advance, so that its cost is hidden.

    Hosts queue behind a delay of milliseconds. Here one tactic's kernels are the next one's delay.
    """

    def __init__(self, is_cold: bool) -> None:
        self.launch_us = FIRST_LAUNCH_US  # Of CPU time, as measured so far.
        self._evict_l2 = _L2Evictor() if is_cold else None
        self._events = _Events(in_graph=False)

    def time_us(
        self, groups: Sequence[Sequence[Call]], expected_us: Sequence[float]
    ) -> list[float]:
        """Each group's time, or nan if the GPU kept catching up, as when a call synchronises."""
        stream, events = torch.cuda.current_stream(), map(self._events.__getitem__, count())
        spans: list[_Span | None] = []
        start, idle_at_us = None, 0.0
        for launches, group_us in zip(groups, expected_us, strict=True):
            spans.append(None)
            for patience in PATIENCE:
                queued_us = idle_at_us - _now_us()
                lead_us = patience * (self.launch_us * len(launches) + EVENT_US)
                if start is None or queued_us < lead_us:
                    delay_us = lead_us + EVENT_US - max(queued_us, 0)
                    idle(delay_us)
                    start, idle_at_us = None, max(idle_at_us, _now_us()) + delay_us
                if self._evict_l2:
                    self._evict_l2()
                if start is None or self._evict_l2:
                    (start := next(events)).record(stream)
                began_us = _now_us()
                for launch in launches:
                    launch()
                # A first launch loads code, and says nothing of the next.
                each_us = min((_now_us() - began_us) / len(launches), 2 * self.launch_us)
                self.launch_us += (each_us - self.launch_us) / 4
                (stop := next(events)).record(stream)
                if not start.query():
                    spans[-1], start = (start, stop), stop
                    idle_at_us += SURE_SHARE * group_us
                    break
                start, idle_at_us = None, 0.0
        stream.synchronize()
        return [1e3 * span[0].elapsed_time(span[1]) if span else math.nan for span in spans]


class _Events(dict[int, torch.cuda.Event]):
    def __init__(self, in_graph: bool) -> None:
        self._in_graph = in_graph

    def __missing__(self, number: int) -> torch.cuda.Event:
        event = self[number] = torch.cuda.Event(enable_timing=True, external=self._in_graph)
        return event


class _L2Evictor:
    def __init__(self) -> None:
        rows = _evicting_bytes() // (4096 * torch.float32.itemsize)
        self._lines = torch.zeros(rows, 4096, dtype=torch.float32, device="cuda")
        self._row_maxima = self._lines.amax(dim=1)

    def __call__(self) -> None:
        # By reading: writing would leave dirty lines for the timed kernel to write back.
        torch.amax(self._lines, dim=1, out=self._row_maxima)


def idle(us: float = 2.0) -> None:
    """Keep the GPU busy with nothing."""
    torch.cuda._sleep(int(CLOCKS_PER_US * us))


def _now_us() -> float:
    return 1e6 * time.perf_counter()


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
