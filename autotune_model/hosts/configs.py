"""Configs that are dicts and compile in parallel, as the search sees them."""

import math
import os
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.errors import TacticFailedError
from autotune_model.tactics.problem import Problem

# The search is the same on every machine. With fewer cores, a round just takes longer.
COMPILE_WIDTH = 12
_TOKEN_NAMES = ("m", "tokens", "num_tokens", "n_rows", "t", "seq_len", "seqlen", "n_ctx")


def compile_threads() -> int:
    return min(os.cpu_count() or 1, COMPILE_WIDTH)


def candidate_of(family: str, config: Mapping[str, object]) -> Candidate:
    parameters = tuple((name, _literal(value)) for name, value in sorted(config.items()))
    key = f"{family}{parameters}"
    return Candidate(family, parameters, family=family, compile_key=key, parameters=parameters)


def problem_of(op: str, dtype: object, values: Mapping[str, object]) -> Problem:
    """Integers are sizes, and any other value is an option. M, N and K make it a GEMM."""
    sizes = {name: value for name, value in values.items() if type(value) is int and value >= 0}
    form = sorted(f"{name}={value}" for name, value in values.items() if name not in sizes)
    names = {name.lower(): name for name in sizes}
    n = k = 0
    if all(sizes.get(names.get(axis, "")) for axis in "mnk"):
        n, k = sizes.pop(names["n"]), sizes.pop(names["k"])
    main = next((names[each] for each in _TOKEN_NAMES if each in names), next(iter(sizes), ""))
    m = sizes.pop(main, 1)
    dtype_name = str(dtype).removeprefix("torch.")
    return Problem(m, n, k, dtype_name, dtype_name, op, 1, tuple(form), tuple(sizes.items()))


class ConfigBench:
    """For one problem. Configs go by position, and ``time_us`` gives inf for a failure.

    ``compiled`` holds compile keys, and is shared by the problems that the same binaries serve.
    """

    compile_width = COMPILE_WIDTH

    def __init__(
        self,
        candidates: Sequence[Candidate],
        compile_all: Callable[[list[int]], object],
        time_us: Callable[[int], float],
        compiled: set[str | None],
    ) -> None:
        self.candidates = candidates
        self.latency_us: dict[int, float] = {}
        self.timings = self.compiles = 0
        self.timing_s = self.compiling_s = 0.0
        self._positions = {id(each): position for position, each in enumerate(candidates)}
        self._compile_all, self._time_us, self._compiled = compile_all, time_us, compiled

    def position(self, candidate: Candidate) -> int:
        return self._positions[id(candidate)]

    def is_compiled(self, candidate: Candidate) -> bool:
        return candidate.compile_key in self._compiled

    def compile_ahead(self, candidates: Iterable[Candidate]) -> None:
        """It waits for them all, since busy cores would disturb the timings."""
        if new := [each for each in candidates if not self.is_compiled(each)]:
            began_s = time.perf_counter()
            self._compile_all([self.position(each) for each in new])
            self._compiled.update(each.compile_key for each in new)
            self.compiles += len(new)
            self.compiling_s += time.perf_counter() - began_s

    def measure(self, candidate: Candidate, best_us: float | None) -> Sequence[float]:
        self.compile_ahead([candidate])
        position, began_s = self.position(candidate), time.perf_counter()
        latency_us = self._time_us(position)
        self.timings += 1
        self.timing_s += time.perf_counter() - began_s
        if not 0 < latency_us < math.inf:
            self.latency_us[position] = math.inf
            raise TacticFailedError(f"its timer gave {latency_us}")
        self.latency_us[position] = min(latency_us, self.latency_us.get(position, math.inf))
        return (latency_us,)

    def check(self, candidate: Candidate) -> bool:
        """Even a predicted winner must have run once."""
        if self.position(candidate) not in self.latency_us:
            self.measure(candidate, None)
        return True


def _literal(value: object) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple(map(_literal, value))
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float and math.isfinite(value):
        return value
    # A function's repr holds its address, which another process would not recognise.
    return str(getattr(value, "__qualname__", None) or repr(value))
