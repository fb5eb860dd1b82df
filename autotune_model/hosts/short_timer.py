"""Times a batch of a host's tactics in the host's mode, for little more than their kernels take."""

import math
import statistics
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch

from autotune_model import timing
from autotune_model.hosts.sweep import HostTimer

# A graph shortens a longer call by under 1%, and takes a launch beforehand and a capture.
MAX_GRAPH_CALL_US = 200.0
SHORT_GRAPH_US = 3000.0  # A graph's first replay can take 50 us more, so a short one runs twice.
EVICTION_US = 40.0
NODE_US = 12.0  # To record an event, or to instantiate a graph's node.

_Groups = Sequence[Sequence[timing.Call]]


class ShortTimer:
    """It serves one op, and holds memory until it is closed."""

    def __init__(self, host: HostTimer) -> None:
        # Not the timer itself, which holds the first bucket's inputs.
        self._is_graph, self._is_cold, self._repeats = host.is_graph, host.is_cold, host.repeats
        self._graph_mode = host.mode
        self._timer: timing.Timer | timing.QueuedTimer | None = None
        self._events_us: dict[bool, float] = {}  # What the events around a group add to it.
        self._use(host.is_graph)

    def needs_graph(self, latency_us: Any) -> Any:
        """Of a number or an array."""
        return self._is_graph & (latency_us < MAX_GRAPH_CALL_US)

    def cost_us(self, latency_us: Any, launches: Any) -> Any:
        """Of arrays."""
        each_us = latency_us + EVICTION_US * self._is_cold
        launch_us = getattr(self._timer, "launch_us", timing.FIRST_LAUNCH_US)
        cost_us = each_us.clip(launch_us) * launches + NODE_US
        if self._is_graph:
            graphed = self.needs_graph(latency_us)
            cost_us[graphed] = ((2 * each_us + launch_us) * (launches + 0.5) + NODE_US)[graphed]
        return cost_us

    def time_us(
        self, launches: _Groups, expected_us: Sequence[float], in_graph: bool
    ) -> list[float]:
        """Of one launch of each, or nan."""
        self._use(in_graph)
        if self._is_cold:  # Each launch is a sample of its own, after an eviction.
            pairs = zip(launches, expected_us, strict=True)
            groups, group_us = zip(*(([it], us) for each, us in pairs for it in each), strict=True)
            samples = iter(self._groups_us(groups, group_us))
            return [_median(list(islice(samples, len(each)))) for each in launches]
        if in_graph not in self._events_us:
            found = self._groups_us([[timing.idle], [timing.idle] * 5] * 4, [0.0] * 8)
            once_us, often_us = _median(found[2::2]), _median(found[3::2])
            self._events_us[in_graph] = once_us - (often_us - once_us) / 4
        totals = [len(each) * us for each, us in zip(launches, expected_us, strict=True)]
        # Or a tactic would gain by being timed over more launches.
        return [
            max(us - self._events_us[in_graph] * (1 - len(each) / self._repeats), us / 2)
            / len(each)
            for each, us in zip(launches, self._groups_us(launches, totals), strict=True)
        ]

    def close(self) -> None:
        self._timer = None
        if self._is_graph or self._is_cold:
            torch.cuda.empty_cache()

    def _use(self, in_graph: bool) -> None:
        if not isinstance(self._timer, timing.Timer if in_graph else timing.QueuedTimer):
            self._timer = None  # The next takes over its memory.
            self._timer = (
                timing.Timer(self._graph_mode) if in_graph else timing.QueuedTimer(self._is_cold)
            )

    def _groups_us(self, groups: _Groups, expected_us: Sequence[float]) -> list[float]:
        if isinstance(self._timer, timing.QueuedTimer):
            return self._timer.time_us(groups, expected_us)
        assert self._timer
        sample = self._timer.batch_sampler([[timing.idle], *groups])  # The first runs 4 us long.
        return (sample() if sum(first := sample()) < SHORT_GRAPH_US else first)[1:]


def _median(samples: Sequence[float]) -> float:
    return math.nan if any(map(math.isnan, samples)) else statistics.median(samples)
