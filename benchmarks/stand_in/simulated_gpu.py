"""A GPU made of a clock, so that the hosts' own timing code runs on a CPU."""

import itertools
import math
import random
import time
import zlib
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch

from autotune_model import timing
from autotune_model.hosts import bench, capture, devices, launcher
from autotune_model.runners.base import Runner
from autotune_model.tactics.decoders import trtllm as decoders
from autotune_model.tactics.decoders.blackwell import cutlass_sm10x
from autotune_model.tactics.kernel_launch import KernelLaunch
from autotune_model.tactics.known_devices import known_device
from autotune_model.tactics.problem import Problem

CUTEDSL_TACTICS = [
    (tile, cluster, swap_ab, False)
    for tile in itertools.product((128, 256), (64, 128, 192, 256))
    for cluster in itertools.product((1, 2, 4), repeat=2)
    for swap_ab in (True, False)
    if tile[0] == 128 or cluster[0] % 2 == 0
]
CUTLASS_TILES = [
    cutlass_sm10x(tile, cluster)
    for tile in ((128, 128, 256), (128, 256, 256), (128, 64, 128), (128, 256, 128))
    for cluster in ((1, 1), (1, 2), (2, 1), (2, 2), (1, 4), (4, 2), (2, 4), (4, 4))
]


class SimulatedGpu:
    """Runs invented Blackwell tactics, and remembers which it was asked for."""

    def __init__(self):
        self.device = known_device("NVIDIA B200")
        self.reseed(noise=0.0, seed=0)
        self.failing = set()
        self.launched = {}  # Tactics in order of first use, by (M, N, K).
        self.last_tactic = None
        self.launches = 0
        self.compile_rounds, self.compiled = 0, set()
        self.can_capture = True  # A signature.
        self.keeps_up = False  # With the CPU, as when a call synchronises.
        self.now_us, self._graph, self._kernels = 0.0, None, None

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
        tile = _tile(backend, sub_tactic)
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

    def compile(self, tactics, workers=1):
        new = set(tactics) - self.compiled
        self.compile_rounds += math.ceil(len(new) / workers)
        self.compiled |= new

    def run(self, m, n, k, tactic):
        tile = _tile(*(("cutlass", 0) if tactic == -1 else tactic))
        sizes = (tile.tile_m, tile.tile_n, tile.tile_k, tile.cluster_m, tile.cluster_n)
        kernels = (KernelLaunch("gemm_{}x{}x{}_{}x{}".format(*sizes)),)
        self.launch((m, n, k), tactic, self.latency_us(m, n, k, tactic), kernels)

    def launch(self, shape, tactic, latency_us, kernels=()):
        if self._kernels is not None:
            self._kernels += kernels
            return
        self.launches += 1
        if isinstance(tactic, tuple) and tactic[0] == "cutedsl":
            self.compile([tactic])
        self.last_tactic = tactic
        if tactic != -1:
            self.launched.setdefault(shape, {})[tactic] = None
        if tactic in self.failing:
            raise RuntimeError(f"{tactic} cannot launch")
        self._spend(latency_us)

    def _spend(self, latency_us):
        def spend():
            self.now_us += latency_us * self._random.lognormvariate(0, self._noise)

        self._enqueue(spend)

    def _enqueue(self, work):
        work() if self._graph is None else self._graph.append(work)

    def _signature_of(self, launch):
        self._kernels = ()
        try:
            launch()
            return self._kernels if self.can_capture else ()
        finally:
            self._kernels = None

    @contextmanager
    def in_place_of_cuda(self):
        gpu = self

        class Event:
            def __init__(self, enable_timing, external=False):
                self.at_us = None

            def record(self, stream=None):
                gpu._enqueue(lambda: setattr(self, "at_us", gpu.now_us))

            def query(self):
                return gpu.keeps_up

            def elapsed_time(self, later):
                return (later.at_us - self.at_us) / 1e3

        class Graph(list):
            def capture_begin(self, *args, **kwargs):
                gpu._graph = self

            def capture_end(self):
                gpu._graph = None

            def replay(self):
                for work in self:
                    work()

        @contextmanager
        def capturing(graph, pool=None):
            graph.capture_begin()
            try:
                yield
            finally:
                graph.capture_end()

        def sleep(clocks):
            us = clocks / timing.CLOCKS_PER_US
            self._enqueue(lambda: setattr(self, "now_us", self.now_us + us))

        cuda = mock.patch.multiple(
            torch.cuda,
            Event=Event,
            CUDAGraph=Graph,
            Stream=lambda: None,
            graph=capturing,
            graph_pool_handle=lambda: None,
            stream=lambda stream: nullcontext(),
            current_stream=lambda: SimpleNamespace(synchronize=lambda: None),
            is_current_stream_capturing=lambda: self._graph is not None,
            get_device_name=lambda *_: self.device.name,
            get_device_capability=lambda *_: divmod(self.device.sm_version, 10),
            synchronize=lambda *_: None,
            _sleep=sleep,
        )
        # A round of compiles takes a second.
        clock = SimpleNamespace(perf_counter=lambda: time.process_time() + self.compile_rounds)
        found = dict.fromkeys(("named_device", "described_device"), lambda _: self.device)
        with (
            cuda,
            mock.patch.multiple(devices, **found),
            mock.patch.object(bench, "time", clock),
            mock.patch.object(launcher, "time", clock),
            mock.patch.object(capture, "signature_of", self._signature_of),
            mock.patch.object(timing, "_L2Evictor", return_value=lambda: None),
        ):
            yield self


def _tile(backend, sub_tactic):
    return (
        CUTLASS_TILES[sub_tactic] if backend == "cutlass" else decoders.decode(backend, sub_tactic)
    )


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
