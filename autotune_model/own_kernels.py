"""``autotune_model.tune``: any function, tuned over configs that are dicts."""

import copy
import hashlib
import inspect
import logging
import math
import statistics
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from autotune_model.cost_models.predictor import Predictor
from autotune_model.hosts.config_search import as_device_allows, gpu_or_cpu
from autotune_model.hosts.configs import ConfigBench, candidate_of, compile_threads, problem_of
from autotune_model.search import EFFORTS, Effort, Search
from autotune_model.store.winners import Winner, WinnerCache
from autotune_model.tactics import settings
from autotune_model.tactics.device import Device
from autotune_model.tactics.errors import InputError, TacticFailedError
from autotune_model.tactics.problem import Problem, sizes_of

logger = logging.getLogger(__name__)

Config = Mapping[str, Any]
Call = Callable[[], object]
T = TypeVar("T")
SAMPLES = 5
MAX_REASONS = 3


class Choice(NamedTuple):
    config: Config
    latency_us: float
    tried: int  # Zero for a saved winner.
    failures: list[tuple[Config, str]]


def tune(
    function: Callable[..., T],
    configs: Iterable[Config],
    *,
    sizes: Callable[..., Mapping[str, object]] | None = None,
    compile: Callable[..., object] | None = None,
    timer: Callable[[Call], float] | None = None,
    effort: Effort = "default",
    version: str = "",
) -> "Tuned[T]":
    """A function that calls ``function(*args, **kwargs, **config)`` with the fastest config.

    The first call at new sizes searches, on copies of the arguments, and saves the winner.
    ``sizes(*args, **kwargs)`` names the sizes: by default, the arrays' shapes and the integers.
    ``compile`` takes what ``function`` does, and runs in several threads before a round's timings.
    ``timer(call)`` gives microseconds. Change ``version`` when code that ``function`` calls does.
    """
    return Tuned(function, list(configs), sizes, compile, timer, effort, version)


class Tuned(Generic[T]):
    def __init__(
        self,
        function: Callable[..., T],
        configs: list[Config],
        sizes: Callable[..., Mapping[str, object]] | None,
        compile: Callable[..., object] | None,
        timer: Callable[[Call], float] | None,
        effort: Effort,
        version: str,
    ) -> None:
        if not configs:
            raise InputError("tune needs at least one config")
        for each in configs:
            if not (isinstance(each, Mapping) and all(isinstance(name, str) for name in each)):
                raise InputError(f"each config must be a dict of keyword arguments, not {each!r}")
        if effort not in EFFORTS:
            raise InputError(f"effort must be one of {', '.join(EFFORTS)}, not {effort!r}")
        self._function, self._configs, self._sizes = function, configs, sizes
        self._compile, self._timer, self._effort = compile, timer, effort
        self._name = getattr(function, "__qualname__", type(function).__name__)
        # A position tells apart configs whose values print alike, such as two lambdas.
        self._candidates = [
            replace(candidate_of(self._name, each), sub_tactic=i, compile_key=str(i))
            for i, each in enumerate(configs)
        ]
        listing = [each.parameters for each in self._candidates]
        text = repr((_source(function), _source(timer), listing, effort, version))
        self._version = hashlib.sha256(text.encode()).hexdigest()[:16]
        self._choices: dict[Hashable, Choice] = {}
        self._searches: dict[Device, Search] = {}
        self._lock = threading.RLock()

    def __call__(self, *args: Any, **kwargs: Any) -> T:
        return self._function(*args, **kwargs, **self.choose(*args, **kwargs).config)

    def choose(self, *args: Any, **kwargs: Any) -> Choice:
        """What a call with these arguments would use, and what its search met."""
        named = {**{f"arg{i}": each for i, each in enumerate(args)}, **kwargs}
        arrays = [each for each in named.values() if hasattr(each, "shape")]
        values = self._sizes(*args, **kwargs) if self._sizes else _plain_sizes(named)
        dtypes = [getattr(each, "dtype", "") for each in arrays]
        gpu = next((each.get_device() for each in arrays if getattr(each, "is_cuda", False)), None)
        key = gpu, *dtypes, *values.items()
        if key not in self._choices:
            with self._lock:
                device = gpu_or_cpu(gpu)
                values = {n: int(v) if isinstance(v, np.integer) else v for n, v in values.items()}
                values["dtypes"] = " ".join(map(str, dtypes))
                problem = problem_of(self._name, dtypes[0] if dtypes else "", values)
                problem = as_device_allows(problem, device)
                self._choices[key] = self._saved_or_found(device, gpu, problem, args, kwargs)
        return self._choices[key]

    def _saved_or_found(
        self, device: Device, gpu: int | None, problem: Problem, args: Any, kwargs: Any
    ) -> Choice:
        mode, backend = settings.timing_mode(), f"{self._name} {self._version}"
        cache = WinnerCache(settings.own_winners_dir(), device.name, mode, {backend: ""})
        for winner in cache.load().winners:
            position = winner.tactic[1]
            is_listed = isinstance(position, int) and 0 <= position < len(self._configs)
            if winner.problem == problem and isinstance(position, int) and is_listed:
                return Choice(self._configs[position], winner.latency_us or math.nan, 0, [])
        if device not in self._searches:
            self._searches[device] = Search(Predictor(device, (), mode), self._effort)
        position, choice = self._search(self._searches[device], gpu, problem, args, kwargs)
        cache.save(Winner(problem, (backend,), (backend, position), choice.latency_us))
        return choice

    def _search(
        self, search: Search, gpu: int | None, problem: Problem, args: Any, kwargs: Any
    ) -> tuple[int, Choice]:
        args, kwargs = _copied(args), _copied(kwargs)  # The function may write to them.
        errors: dict[int, Exception] = {}

        def on_device() -> Any:
            return nullcontext() if gpu is None else sys.modules["torch"].cuda.device(gpu)

        def attempt(position: int, function: Callable[..., object], use: Any) -> Any:
            if position not in errors:
                try:
                    with on_device():
                        return use(partial(function, *args, **kwargs, **self._configs[position]))
                except Exception as error:
                    errors[position] = error
            return math.inf

        def compile_all(positions: list[int]) -> None:
            if compile := self._compile:
                with ThreadPoolExecutor(compile_threads()) as pool:
                    list(pool.map(lambda i: attempt(i, compile, lambda call: call()), positions))

        with on_device():
            timer = self._timer or (_cpu_time_us if gpu is None else _gpu_timer())
        bench = ConfigBench(
            self._candidates, compile_all, lambda i: attempt(i, self._function, timer), set()
        )
        with suppress(TacticFailedError):
            search.run_trial(problem, self._candidates, bench)
        failures = [
            (self._configs[i], repr(errors[i]) if i in errors else "the timer gave no latency")
            for i, latency_us in bench.latency_us.items()
            if latency_us == math.inf
        ]
        reasons = {why: f"{why} with {dict(config)}" for config, why in failures}
        report = (
            f"{len(failures)} of {len(self._configs)} configs of {self._name} failed at "
            f"{sizes_of(problem)}: {'; '.join(list(reasons.values())[:MAX_REASONS])}"
        )
        best = min(bench.latency_us, key=bench.latency_us.__getitem__)
        if bench.latency_us[best] == math.inf:
            raise TacticFailedError(report) from next(iter(errors.values()), None)
        if failures:
            logger.warning("%s", report)
        tried = len(bench.latency_us)
        return best, Choice(self._configs[best], bench.latency_us[best], tried, failures)


def _plain_sizes(named: Mapping[str, Any]) -> dict[str, object]:
    sizes: dict[str, object] = {}
    for name, value in named.items():
        if isinstance(value, int | str | np.integer):
            sizes[name] = value
        elif hasattr(value, "shape"):
            sizes.update({f"{name}[{axis}]": size for axis, size in enumerate(value.shape)})
    return sizes


def _copied(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if type(value) is dict:
        return {name: _copied(each) for name, each in value.items()}
    if hasattr(value, "requires_grad"):  # Unlike a clone, this keeps a view's strides.
        return copy.deepcopy(value.detach()).requires_grad_(value.requires_grad)
    return copy.deepcopy(value) if hasattr(value, "shape") else value


def _source(function: Any) -> str:
    """Tells two functions apart, and two versions of one."""
    if isinstance(function, partial):
        return repr((_source(function.func), function.args, function.keywords))
    code = getattr(function, "__code__", None)
    try:
        return inspect.getsource(function if code else type(function))
    except (OSError, TypeError):  # Typed at a prompt, or built in.
        return repr((code.co_code, code.co_names) if code else function)


def _cpu_time_us(call: Call) -> float:
    """The fastest of several runs, since other processes only ever add to one."""
    samples_s = []
    for _ in range(SAMPLES):
        began_s = time.perf_counter()
        call()
        samples_s.append(time.perf_counter() - began_s)
    return 1e6 * min(samples_s)


def _gpu_timer() -> Callable[[Call], float]:
    from autotune_model.timing import Timer

    timer = Timer(settings.timing_mode())

    def time_us(call: Call) -> float:
        call()
        sample = timer.sampler([call])
        return statistics.median(sample() for _ in range(2 * SAMPLES))

    return time_us
