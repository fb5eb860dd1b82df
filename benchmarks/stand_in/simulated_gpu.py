"""A GPU made of a clock, so that the hosts' own timing code runs on a CPU."""

import itertools
import math
import random
import zlib
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch

from autotune_model.hosts import profiles
from autotune_model.runners.base import Runner
from autotune_model.tactics.decoders import trtllm as decoders
from autotune_model.tactics.known_devices import known_device
from autotune_model.tactics.problem import Problem

CUTEDSL_TACTICS = [
    (tile, cluster, swap_ab, False)
    for tile in itertools.product((128, 256), (64, 128, 192, 256))
    for cluster in itertools.product((1, 2, 4), repeat=2)
    for swap_ab in (True, False)
    if tile[0] == 128 or cluster[0] % 2 == 0
]


class SimulatedGpu:
    """Runs invented Blackwell tactics, and remembers which it was asked for."""

    def __init__(self):
        self.device = known_device("NVIDIA B200")
        self.reseed(noise=0.0, seed=0)
        self.failing = set()
        self.launched = {}  # Tactics in order of first use, by (M, N, K).
        self.last_tactic = None
        self._now_us, self._graph = 0.0, None

    def reseed(self, noise, seed):
        self._noise, self._random = noise, random.Random(seed)

    def trtllm_tactics(self, m):
        return [
            *([("cuda_core", 0)] if m <= 8 else []),
            *(("cutlass", index) for index in range(32)),
            *(("cublaslt", index) for index in range(8)),
            *(("cutedsl", tactic) for tactic in CUTEDSL_TACTICS),
        ]

    def latency_us(self, m, n, k, tactic):
        """Waves of tiles, and a few percent that no model could know. Not a measurement."""
        backend, sub_tactic = ("cutlass", 0) if tactic == -1 else tactic
        tile = decoders.decode(backend, sub_tactic, 100, 32)
        quirk = 1 + 0.04 * zlib.crc32(repr(tactic).encode()) / 2**32
        memory_us = 1e6 * (0.56 * (m + n) * k + 2 * m * n) / self.device.memory_bytes_per_s
        if backend == "cuda_core":
            return (4 + memory_us * (1 + m)) * quirk
        tile_m, tile_n = tile.tile_m or 128, tile.tile_n or 128
        cluster_m, cluster_n = tile.cluster_m or 1, tile.cluster_n or 1
        clusters = math.ceil(m / tile_m / cluster_m) * math.ceil(n / tile_n / cluster_n)
        waves = math.ceil(clusters / (self.device.sm_count // (cluster_m * cluster_n)))
        wave_us = 2e6 * tile_m * tile_n * k * self.device.sm_count / 9e15
        return (3 + math.hypot(memory_us, waves * wave_us)) * quirk

    def run(self, m, n, k, tactic):
        self.launch((m, n, k), tactic, self.latency_us(m, n, k, tactic))

    def launch(self, shape, tactic, latency_us):
        self.last_tactic = tactic
        if tactic != -1:
            self.launched.setdefault(shape, {})[tactic] = None
        if tactic in self.failing:
            raise RuntimeError(f"{tactic} cannot launch")
        self._spend(latency_us)

    def _spend(self, latency_us):
        if self._graph is None:
            self._now_us += latency_us * self._random.lognormvariate(0, self._noise)
        else:
            self._graph.latency_us += latency_us

    @contextmanager
    def in_place_of_cuda(self):
        gpu = self

        class Event:
            def __init__(self, enable_timing):
                self.at_us = None

            def record(self):
                self.at_us = gpu._now_us

            def elapsed_time(self, later):
                return (later.at_us - self.at_us) / 1e3

        class Graph:
            latency_us = 0.0

            def replay(self):
                gpu._spend(self.latency_us)

        cuda = mock.patch.multiple(
            torch.cuda,
            Event=Event,
            CUDAGraph=Graph,
            graph=self._capture,
            stream=lambda stream: nullcontext(),
            current_stream=lambda: SimpleNamespace(synchronize=lambda: None),
            is_current_stream_capturing=lambda: self._graph is not None,
            get_device_name=lambda *_: self.device.name,
            get_device_capability=lambda *_: divmod(self.device.sm_version, 10),
            synchronize=lambda *_: None,
            _sleep=lambda clocks: None,
        )
        with cuda, mock.patch.object(profiles, "device_of", side_effect=lambda _: self.device):
            yield self

    @contextmanager
    def _capture(self, graph, pool=None):
        self._graph = graph
        try:
            yield
        finally:
            self._graph = None


class RecordedRunner(Runner):
    """A backend of ours whose kernels take as long as they did in a recorded sweep."""

    backend = "recorded"

    def __init__(self, recording, dtype, gpu):
        self._recording, self._dtype, self._gpu = recording, dtype, gpu

    def recorded(self, m, n, k):
        return Problem(m, n, k, self._dtype)

    def candidates(self, problem, device):
        return self._recording.candidates(self.recorded(problem.m, problem.n, problem.k))

    def bind(self, problem, device, sub_tactic):
        raise NotImplementedError("forward launches nothing")

    def get_valid_tactics(self, inputs, profile=None, **kwargs):
        problem = self.recorded(*shape_of(inputs))
        return [candidate.tactic for candidate in self._recording.candidates(problem)]

    def forward(self, inputs, *, tactic=-1, do_preparation=False, **kwargs):
        if tactic != -1:
            shape = shape_of(inputs)
            self._gpu.launch(shape, tactic, self.latency_us(shape, tactic))

    def latency_us(self, shape, tactic):
        return self._recording.latency_us(self.recorded(*shape), SimpleNamespace(tactic=tactic))

    def regret(self, shape, tactic):
        return self.latency_us(shape, tactic) / self._recording.best_us(self.recorded(*shape)) - 1


def shape_of(inputs):
    return len(inputs[0]), len(inputs[1]), 2 * inputs[0].shape[1]
