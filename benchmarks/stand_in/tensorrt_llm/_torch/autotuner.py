import inspect
import itertools
import logging
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

import torch
from tensorrt_llm import IS_2026_LINE
from tensorrt_llm._torch.profiling_cache import AutoTunerProfilingCache

logger = logging.getLogger(__name__)

CLOCKS_PER_MICROSECOND = 1700  # At or below an H100's, so that a delay is never too long.


class DistributedTuningStrategy(Enum):
    BROADCAST = "broadcast"
    INDEPENDENT = "independent"
    MERGE = "merge"
    PARALLEL = "parallel"


@dataclass(frozen=True)
class DynamicTensorSpec:
    input_idx: int
    dim_idx: int
    gen_tuning_buckets: Callable
    map_to_tuning_buckets: Callable


@dataclass(frozen=True)
class ConstraintSpec:
    input_idx: int
    dim_idx: int
    infer_shape: Callable


@dataclass(kw_only=True)
class TuningConfig:
    dynamic_tensor_specs: tuple = ()
    constraint_specs: tuple = ()
    inputs_pre_hook: Callable | None = None
    use_cold_l2_cache: bool = False  # The stand-in's ops all time with a warm L2.
    use_cuda_graph: bool = True
    distributed_tuning_strategy: DistributedTuningStrategy = DistributedTuningStrategy.INDEPENDENT


@dataclass
class OptimizationProfile:
    shapes: list = field(default_factory=lambda: [[]])
    varying: frozenset = frozenset()  # The inputs that have a dynamic or constrained dimension.

    def get_opt_shapes(self):
        return tuple(map(tuple, self.shapes))


class TunableRunner(ABC):
    @abstractmethod
    def get_valid_tactics(self, inputs, profile, **kwargs): ...

    @abstractmethod
    def forward(self, inputs, *, tactic=-1, do_preparation=False, **kwargs): ...

    def __call__(self, inputs, **kwargs):
        return self.forward(inputs, **kwargs)

    def unique_id(self):
        return tuple(vars(self).values())

    def should_profile_tactic_in_subprocess(self, custom_op, inputs, tactic, config, **kwargs):
        return False


@contextmanager
def _autotune(tune_mode=True, cache_path=None):
    tuner = AutoTuner.get()
    if cache_path and Path(cache_path).exists():
        tuner.profiling_cache.load_cache(cache_path, tuner.mapping.rank)
    previous, tuner.is_tuning_mode = tuner.is_tuning_mode, tune_mode
    try:
        yield
    finally:
        tuner.is_tuning_mode = previous
        if cache_path:
            tuner.profiling_cache.save_cache(cache_path, tuner.mapping.rank)


def _autotune_2026(tune_mode=True, cache_path=None, skip_dynamic_tuning_buckets=False):
    assert not skip_dynamic_tuning_buckets, "the stand-in has only the name"
    return _autotune(tune_mode, cache_path)


autotune = _autotune_2026 if IS_2026_LINE else _autotune


class _Capture:
    def __init__(self):
        self.calls = []

    def __iter__(self):
        choices = [
            [
                (runner, tactic)
                for runner in runners
                for tactic in runner.get_valid_tactics(inputs, OptimizationProfile(), **kwargs)
            ]
            for runners, inputs, kwargs in self.calls
        ]
        return itertools.product(*choices)


class AutoTuner:
    _CUDA_GRAPH_DELAY_MICRO_SECS = 100
    _instance = None

    def __init__(self, warmup=2, repeat=10, stream_delay_micro_secs=1000):
        self.warmup, self.repeat = warmup, repeat
        self.stream_delay_micro_secs = stream_delay_micro_secs
        self.is_tuning_mode = False
        self.profiling_cache = AutoTunerProfilingCache()
        self.stats = SimpleNamespace(failed_profiling_count=defaultdict(set))
        self.setup_distributed_state(SimpleNamespace(rank=0, tp_rank=0, tp_size=1), None)
        self._active_capture = None
        self._forced = []

    @classmethod
    def get(cls):
        if AutoTuner._instance is None:
            AutoTuner._instance = AutoTuner()
        return AutoTuner._instance

    def setup_distributed_state(self, mapping, dist):
        self.mapping, self._dist = mapping, dist

    def clear_cache(self):
        self.profiling_cache.cache.clear()

    @contextmanager
    def capture(self):
        self._active_capture = _Capture()
        try:
            yield self._active_capture
        finally:
            self._active_capture = None

    @contextmanager
    def replay(self, choices):
        self._forced = list(choices)
        yield

    def choose_one(self, custom_op, runners, tuning_config, inputs, **kwargs):
        if self._forced:
            return self._forced.pop(0)
        if self._active_capture is not None:
            self._active_capture.calls.append((runners, inputs, kwargs))
        cache, shapes = self.profiling_cache, [getattr(each, "shape", (0,)) for each in inputs]
        is_hit, index, tactic, _ = cache.search_cache(custom_op, runners, shapes, tuning_config)
        if is_hit or not self.is_tuning_mode:
            return runners[index], tactic
        assert all(isinstance(runner, TunableRunner) for runner in runners)
        strategy = tuning_config.distributed_tuning_strategy
        if strategy.name != "INDEPENDENT":
            cache.shared_ops.add(custom_op)
        if strategy.name != "BROADCAST" or self.mapping.rank == 0:
            for profile in _profiles(tuning_config, shapes):
                tensors = self._prepare_input_tensors(profile, inputs)
                wanted = profile.get_opt_shapes()
                if not cache.search_cache(custom_op, runners, wanted, tuning_config, False)[0]:
                    self._profile_runners(
                        custom_op, runners, tensors, profile, tuning_config, **kwargs
                    )
        self._maybe_sync_cache_data(strategy, custom_op)
        _, index, tactic, _ = cache.search_cache(custom_op, runners, shapes, tuning_config)
        return runners[index], tactic

    def _prepare_input_tensors(self, profile, inputs):
        return [
            torch.randint(-5, 5, shape, device=real.device).to(real.dtype)
            if index in profile.varying
            else real
            for index, (shape, real) in enumerate(zip(profile.shapes, inputs, strict=True))
        ]

    def _profile_runners(self, custom_op, runners, input_tensors, profile, tuning_config, **kwargs):
        config = tuning_config
        inputs = config.inputs_pre_hook(input_tensors) if config.inputs_pre_hook else input_tensors
        strategy = config.distributed_tuning_strategy
        listed = (runner.get_valid_tactics(inputs, profile, **kwargs) for runner in runners)
        is_alone = False
        if IS_2026_LINE:
            listed = list(listed)
            is_alone = sum(map(len, listed)) == 1 and strategy.name not in ("MERGE", "PARALLEL")
        best, had_failure = (None, None, math.inf), False
        for index, (runner, tactics) in enumerate(zip(runners, listed, strict=True)):
            share = tactics if is_alone else self._maybe_parallelize_tactics(tactics, strategy)
            if share and "do_preparation" in inspect.signature(runner.forward).parameters:
                runner(inputs, tactic=-1, do_preparation=True, **kwargs)
            key = self.profiling_cache.get_cache_key(
                custom_op, runner, profile.get_opt_shapes(), config, False
            )
            if is_alone:
                results = [(each, 0.0, None) for each in share]
                for each in share:
                    runner(inputs, tactic=each, **kwargs)
            else:
                results = self._sweep(custom_op, runner, index, inputs, share, config, kwargs)
            for tactic, time_ms, error in results:
                if error is not None:
                    had_failure = True
                    self.stats.failed_profiling_count[custom_op].add(key)
                if time_ms < best[2]:
                    best, best_key = (index, tactic, time_ms), key
        if best[0] is not None:
            self.profiling_cache.cache[best_key] = best
        return *best, had_failure

    def _sweep(self, op, runner, index, inputs, tactics, config, kwargs):
        remote = []
        if IS_2026_LINE and not self._is_distributed():
            is_remote = runner.should_profile_tactic_in_subprocess
            remote = [each for each in tactics if is_remote(op, inputs, each, config, **kwargs)]
        local = [each for each in tactics if each not in remote]
        results = _time_each(self._profile_single_kernel, runner, inputs, local, config, kwargs)
        if IS_2026_LINE:
            results += self._profile_tactics_in_subprocesses(
                op, runner, index, inputs, remote, config, **kwargs
            )
        return results

    if IS_2026_LINE:

        def _profile_tactics_in_subprocesses(
            self, custom_op, runner, runner_id, input_tensors, tactics, tuning_config, **kwargs
        ):
            """Starts no process, but like one, is out of sight of this tuner's methods."""
            worker = object.__new__(AutoTuner)
            vars(worker).update(warmup=self.warmup, repeat=self.repeat, _dist=None)
            time_ms = worker._profile_single_kernel
            return _time_each(time_ms, runner, input_tensors, tactics, tuning_config, kwargs)

    def _profile_single_kernel(
        self, runner, inputs, tactic, tuning_config, use_cuda_graph=False, **kwargs
    ):
        def launch(count):
            for _ in range(count):
                runner(inputs, tactic=tactic, **kwargs)

        is_merge = tuning_config.distributed_tuning_strategy.name == "MERGE"
        launch(self.warmup)
        time_ms = self._timed_pass(launch, 2, use_cuda_graph, is_merge)
        if time_ms <= 1 or (IS_2026_LINE and is_merge):
            time_ms = self._timed_pass(launch, self.repeat, use_cuda_graph, is_merge)
        logger.debug(
            "[Autotuner] Profiled runner=%s, tactic=%s, shapes=%s: %.6fms.",
            *(runner, tactic, [getattr(each, "shape", (0,)) for each in inputs], time_ms),
        )
        return time_ms

    def _timed_pass(self, launch, count, use_cuda_graph, is_merge):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph) if use_cuda_graph else nullcontext():
            launch(count if use_cuda_graph else 0)
        torch.cuda.current_stream().synchronize()
        if is_merge and self._dist:
            self._dist.barrier()
        delay_us = (
            self._CUDA_GRAPH_DELAY_MICRO_SECS if use_cuda_graph else self.stream_delay_micro_secs
        )
        torch.cuda._sleep(delay_us * CLOCKS_PER_MICROSECOND)
        start.record()
        graph.replay() if use_cuda_graph else launch(count)
        end.record()
        torch.cuda.current_stream().synchronize()
        return start.elapsed_time(end) / count

    def _is_distributed(self):
        return (
            self.mapping.tp_size * getattr(self.mapping, "cp_size", 1) > 1
            and self._dist is not None
        )

    def _maybe_parallelize_tactics(self, all_valid_tactics, strategy):
        if strategy.name != "PARALLEL" or (IS_2026_LINE and not self._is_distributed()):
            return all_valid_tactics
        return all_valid_tactics[self.mapping.tp_rank :: self.mapping.tp_size]

    def _maybe_sync_cache_data(self, strategy, custom_op):
        if strategy.name == "INDEPENDENT" or not self._is_distributed():
            return
        own = self.profiling_cache.get_specific_custom_op(custom_op)
        gathered = self._dist.tp_cp_allgather(obj=own)
        merged = {}
        for entries in gathered[:1] if strategy.name == "BROADCAST" else gathered:
            for key, entry in entries.items():
                if key not in merged or entry[-1] < merged[key][-1]:
                    merged[key] = entry
        self.profiling_cache.merge_cache_data(merged)


def _time_each(time_ms, runner, inputs, tactics, config, kwargs):
    common = {"runner": runner, "inputs": inputs, "tuning_config": config, **kwargs}
    results = []
    for tactic in tactics:
        try:
            took_ms = time_ms(tactic=tactic, use_cuda_graph=config.use_cuda_graph, **common)
            results.append((tactic, took_ms, None))
        except Exception as error:
            results.append((tactic, math.inf, repr(error)))
    return results


def _profiles(config, actual_shapes):
    def sizes(spec):
        actual = actual_shapes[spec.input_idx][spec.dim_idx]
        return sorted({*spec.gen_tuning_buckets(actual), actual})

    for point in itertools.product(*map(sizes, config.dynamic_tensor_specs)):
        shapes = [list(shape) for shape in actual_shapes]
        for spec, size in zip(config.dynamic_tensor_specs, point, strict=True):
            shapes[spec.input_idx][spec.dim_idx] = size
        for spec in config.constraint_specs:
            shapes[spec.input_idx][spec.dim_idx] = spec.infer_shape(shapes)
        specs = (*config.dynamic_tensor_specs, *config.constraint_specs)
        yield OptimizationProfile(shapes, frozenset(spec.input_idx for spec in specs))
