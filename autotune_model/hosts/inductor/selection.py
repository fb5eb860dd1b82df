"""The search for one of Inductor's ops, from its list of configs to its timings."""

import math
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from torch._inductor.async_compile import CompiledTritonKernels
from torch._inductor.codecache import PyCodeCache

from autotune_model.hosts.config_search import search_configs, search_of
from autotune_model.hosts.configs import COMPILE_WIDTH, ConfigBench
from autotune_model.hosts.inductor import describe
from autotune_model.hosts.patching import shadowed
from autotune_model.hosts.session import Session
from autotune_model.search.rounds import varied_best
from autotune_model.tactics import settings

LEAST_SHORTLIST = 8
_SHORTLIST_FACTORS = {"thorough": 2, "exhaustive": sys.maxsize}

Precompile = Callable[[Sequence[Any]], Callable[[], Any]]  # It starts, and its result waits.


class Selections:
    """What one process has chosen. A model's layers repeat the same few ops."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.tried: dict[Hashable, dict[str, float]] = {}  # Milliseconds, by a choice's hash.
        self._shortlists: dict[Hashable, set[int]] = {}

    def shortlist(self, op: str, configs: list[Any]) -> list[Any]:
        templates = [each for each in configs if describe.is_template_config(each)]
        length = max(LEAST_SHORTLIST, math.isqrt(len(templates)))
        length *= _SHORTLIST_FACTORS.get(settings.host_switch(), 1)
        if len(templates) <= length:
            return configs
        device, problem = describe.config_problem(op, templates[0])
        if not problem.is_gemm:  # Nothing but timings could rank them.
            return configs
        candidates = [describe.config_candidate(each) for each in templates]
        key = device, problem, length, hash(tuple(candidates))
        if key not in self._shortlists:
            predictor = search_of(self.session, device).predictor
            self._shortlists[key] = set(varied_best(predictor, problem, candidates, length))
        kept = self._shortlists[key]
        left_out = [each for i, each in enumerate(candidates) if i not in kept]
        for i, each in enumerate(templates):
            each.annotations.update(left_out=left_out, is_left_out=i not in kept)
        if self.session.is_auditing:
            return configs
        return [each for each in configs if not _is_left_out(each)]

    def start(
        self, selector: Any, op: str, inputs_key: str, choices: list[Any], precompile: Precompile
    ) -> Callable[[], Any]:
        if sum(map(describe.is_template, choices)) < 2:
            return precompile(choices)
        return _Selection(self, selector, op, inputs_key, choices, precompile)


class _Selection:
    """It stands where the host keeps the function that waits for its compiles."""

    def __init__(
        self,
        selections: Selections,
        selector: Any,
        op: str,
        inputs_key: str,
        choices: list[Any],
        precompile: Precompile,
    ) -> None:
        self._selections, self._selector = selections, selector
        self._op, self._inputs_key = op, inputs_key
        self._choices, self._precompile = choices, precompile
        templates = [each for each in choices if describe.is_template(each)]
        others = [each for each in choices if not describe.is_template(each)]
        shortlist = [each for each in templates if not _is_left_out(each)]
        self._is_one_round = len(shortlist) <= COMPILE_WIDTH
        self._wait = precompile(others + shortlist if self._is_one_round else others)

    def __call__(self) -> Any:
        """Only where we have stood aside."""
        self._wait()
        return self._precompile(self._choices)()

    @contextmanager
    def narrowed(
        self, choices: list[Any], operands: tuple[Any, ...], hint: int | None
    ) -> Iterator[tuple[list[Any], Callable[[], Any]]]:
        """The choices that were tried. Meanwhile, the host's timer answers with their timings."""
        selector, session = self._selector, self._selections.session
        host_benchmark = selector.benchmark
        hashes = cache(lambda choice: choice.hash_key())
        templates = sorted(filter(describe.is_template, choices), key=_is_left_out)
        key = self._op, self._inputs_key, hint, *map(hashes, templates)
        tried = self._selections.tried
        if key not in tried and (session.is_auditing or not self._is_saved(choices, hint)):
            tried[key] = self._search(
                templates, lambda each: host_benchmark([each], *operands, hint)[each]
            )
            session.finish()
        if not (known_ms := tried.get(key)):
            yield choices, self
            return

        def benchmark(asked: Any, *args: Any, **kwargs: Any) -> dict[Any, float]:
            ours = {each: known_ms[hashes(each)] for each in asked if each in templates}
            others = [each for each in asked if each not in ours]
            return {**(host_benchmark(others, *args, **kwargs) if others else {}), **ours}

        kept = [each for each in choices if each not in templates or hashes(each) in known_ms]
        with shadowed(selector, benchmark=benchmark):
            yield kept, self._wait

    def _is_saved(self, choices: list[Any], hint: int | None) -> bool:
        saved = self._selector.lookup(choices, self._op, self._inputs_key, None, hint)
        return len(saved) == len(choices)

    def _search(self, templates: list[Any], time_ms: Callable[[Any], float]) -> dict[str, float]:
        def compile_all(positions: list[int]) -> None:
            some = [templates[position] for position in positions]
            self._wait() if self._is_one_round else self._precompile(some)()

        def time_us(position: int) -> float:
            choice = templates[position]
            is_sound = not choice.failed and _take_workers_kernel(choice)
            return 1e3 * time_ms(choice) if is_sound else math.inf

        def audit_time_us(position: int) -> float:
            if position == 0:
                self()
            return time_us(position)

        candidates = [
            describe.choice_candidate(each) for each in templates if not _is_left_out(each)
        ]
        left_out = templates[0].annotations.get("left_out", ())
        if self._selections.session.is_auditing:  # Only those whose code could be generated.
            left_out = list(map(describe.choice_candidate, templates[len(candidates) :]))
        latency_us = search_configs(
            self._selections.session,
            *describe.choice_problem(self._op, templates[0]),
            ConfigBench(candidates, compile_all, time_us, set()),
            audit_time_us,
            left_out,
        )
        return {templates[position].hash_key(): us / 1e3 for position, us in latency_us.items()}


def _is_left_out(choice: Any) -> bool:
    """Of a config, or its choice. Only an audit generates these."""
    return bool(choice.annotations.get("is_left_out"))


def _take_workers_kernel(choice: Any) -> bool:
    """Time what a compile worker built. False if that kernel does not fit the GPU.

    The host looks for it in Triton's cache instead, whose key holds the version of ptxas. Workers
    use torch's ptxas and the main process Triton's, so it would compile each choice again, in turn.
    """
    request = choice.bmreq
    future = CompiledTritonKernels.get(Path(request.module_path).read_text())
    if future is None:
        return True
    try:
        kernel = future.result()
    except Exception as error:  # Any other failure is for the host's timer to meet and judge.
        return "out of resource" not in str(error)
    module = PyCodeCache.load_by_key_path(request.module_cache_key, request.module_path)
    setattr(module, request.kernel_name, kernel)
    return True
