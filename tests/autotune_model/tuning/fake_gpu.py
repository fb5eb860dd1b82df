"""A pretend GPU over CPU tensors, so that the real bench, tuner and dispatch run with no card."""

from collections import Counter
from contextlib import nullcontext

import torch
from torch._C._dynamo.guards import _empty_strided_cpu

from autotune_model import ops, timing
from autotune_model.cost_models import tables
from autotune_model.measure import live
from autotune_model.ops import dispatcher, plans, runtime
from autotune_model.runners import first_use, nvfp4, unified
from autotune_model.runners.base import Runner, UnsupportedError
from autotune_model.runners.compile.kernel_spec import KernelSpec
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.geometry import Geometry
from autotune_model.tactics.known_devices import known_device
from autotune_model.tactics.problem import Problem

TILES = [(tile_m, tile_n) for tile_m in (8, 16, 32, 64, 128) for tile_n in (64, 128, 256)]


def toy_latency_us(m, tile):
    tile_m, tile_n = tile
    return (5 + -(-m // tile_m) * (1 + tile_m / 16)) * (1 + abs(tile_n - 128) / 640)


def toy_candidates(m):
    """A tile is valid only up to four times its height, as a split-K tactic might be."""
    return [
        Candidate("toy", tile, Geometry(*tile, tile_k=128), "toy", "1", compile_key=str(tile))
        for tile in TILES
        if m <= 4 * tile[0] or tile[0] == 128
    ]


class FakeGpu(Runner):
    """The backend, its compiler and the clock in one. ``faults`` maps a tile to what it does."""

    backend = "toy"
    can_compile = True

    def __init__(self, monkeypatch):
        self.device = known_device("NVIDIA H100 80GB HBM3")
        self.kernel_version = "1"
        self.faults = {}
        self.launcher_us = {}
        self.compiled = set()
        self.launched = []
        self.samples = Counter()
        self.drift = 1.0  # Each sample of a tactic is this many times the last.
        self.is_capturing = False
        self.is_ruined = False
        self._clock_us = self._host_us = 0.0
        for owner, name, value in [
            (unified, "_BUILT_IN", {}),
            (unified, "_runners", {"toy": self}),
            (unified, "kernel_cache", lambda: self),
            (dispatcher, "live_device", lambda index: self.device),
            (live, "_context_works", lambda gpu: not self.is_ruined),
            (tables, "shipped_tables", lambda device_name: ()),
            (timing, "Timer", self._timer),
            (timing, "_evicting_bytes", lambda: 1 << 20),
            (plans, "empty_strided", _empty_strided_cpu),
            (ops.dense, "current_gpu", lambda: -1),
            (torch.cuda, "current_device", lambda: -1),
            (torch.cuda, "synchronize", lambda: None),
            (torch.cuda, "device", lambda index: nullcontext()),
            (torch.cuda, "is_current_stream_capturing", lambda: self.is_capturing),
        ]:
            monkeypatch.setattr(owner, name, value)
        self.restart()

    def restart(self):
        """Forget all that a new process would not know."""
        runtime._dispatchers.clear()
        runtime._forget_choices()
        first_use._passed.clear()
        self.samples.clear()

    def gemm(self, m, n=64, k=64, **options):
        operands = nvfp4.random_operands(Problem(m, n, k), "cpu")[:5]
        return ops.dense._gemm_on_gpu(*operands, torch.bfloat16, **options)

    def served(self, m, **options):
        self.gemm(m, **options)
        return self.launched[-1]

    def candidates(self, problem, device):
        return toy_candidates(problem.m)

    def version(self, device):
        return self.kernel_version

    def kernels(self, problem, device, sub_tactic):
        return [KernelSpec("toy", device.arch, sub_tactic)]

    def is_compiled(self, spec):
        return spec.parameters in self.compiled

    def compile_ahead(self, specs):
        """Nothing finishes before it is waited for."""

    def bind(self, problem, device, sub_tactic):
        if sub_tactic not in [each.sub_tactic for each in toy_candidates(problem.m)]:
            raise UnsupportedError(f"{sub_tactic} cannot run M={problem.m}")
        self.compiled.add(sub_tactic)

        def launch(act_fp4, weight, act_sf, weight_scale, alpha, bias, out):
            self.launched.append(sub_tactic)
            fault = self.faults.get(sub_tactic)
            self.is_ruined |= fault == "ruins"
            if self.is_ruined or fault == "raises":
                raise RuntimeError("an illegal memory access")
            if fault == "hungry":
                raise torch.OutOfMemoryError("no room for scratch")
            self._clock_us += 1 if fault else toy_latency_us(problem.m, sub_tactic)
            self._host_us += self.launcher_us.get(sub_tactic, 0)
            if fault != "idle":
                operands = (act_fp4, weight, act_sf, weight_scale, alpha)
                out.copy_(nvfp4.reference_gemm(*operands, out.dtype, bias))
            if fault == "wrong":
                out[-1, -8:] += 4
            if fault == "scribbles":
                weight.zero_()

        return launch

    def _timer(self, mode):
        gpu = self

        class Timer:
            def sampler(self, launches):
                assert not gpu.is_capturing

                def sample():
                    gpu._clock_us = gpu._host_us = 0.0
                    launches[0]()
                    gpu.samples[gpu.launched[-1]] += 1
                    drift = gpu.drift ** gpu.samples[gpu.launched[-1]]
                    return drift * max(gpu._clock_us, gpu._host_us if mode == "eager" else 0)

                return sample

        return Timer()
