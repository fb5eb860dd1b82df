"""One call of an autotuned Triton kernel, as a problem, candidates and a bench."""

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any

import triton
import triton.testing
from triton.runtime._async_compile import AsyncCompileMode

from autotune_model.hosts.config_search import gpu_or_cpu, search_configs
from autotune_model.hosts.configs import ConfigBench, candidate_of, compile_threads, problem_of
from autotune_model.hosts.patching import shadowed
from autotune_model.hosts.session import Session
from autotune_model.tactics.problem import Problem

# Triton's own 25 and 100 would cost more than the compiles.
WARMUP_MS, REPEAT_MS = 1, 6
STOCK_TIMING_S = 0.125


class _KernelError(Exception):
    """The kernel or a user's hook raised. The host's sweep then meets the error itself."""


class Sweep:
    def __init__(
        self,
        tuner: Any,
        host_bench: Callable[..., Any],
        configs: Sequence[Any],
        args: tuple[Any, ...],
        meta: dict[str, Any],
    ) -> None:
        self._tuner, self._configs, self._args, self._meta = tuner, configs, args, meta
        self._host_bench = partial(host_bench, tuner, *args, **meta)
        named = {**tuner.nargs, **meta}
        self._named = {name: named[name] for name in tuner.arg_names if name in named}
        self._results: dict[int, Any] = {}  # As the host's timer gave them.
        self._compile_cpu_s = 0.0
        self._has_stock_timer = not tuner._do_bench and tuner.do_bench is triton.testing.do_bench

    def search(self, session: Session, compiled: dict[object, set[str | None]]) -> dict[int, Any]:
        """What ``_bench`` gave for each config that was tried."""
        op = self._tuner.base_fn.__name__
        tensors = [getattr(each, "base", each) for each in self._named.values()]
        index = next((t.get_device() for t in tensors if getattr(t, "is_cuda", False)), None)
        specialization = (index, *self._specialization())
        bench = ConfigBench(
            [candidate_of(op, each.all_kwargs()) for each in self._configs],
            self._compile_all,
            self._short_time_us,
            compiled.setdefault(specialization, set()),
        )
        is_first = not compiled[specialization]

        def estimate_sweep_s() -> float:
            """Triton compiles in turn, and only at the first of the sizes that share binaries."""
            compile_s = is_first * self._compile_cpu_s / max(bench.compiles, 1)
            return len(self._configs) * (compile_s + STOCK_TIMING_S * self._has_stock_timer)

        dtype = next((each.dtype for each in tensors if hasattr(each, "dtype")), "")
        try:
            tried = search_configs(
                *(session, gpu_or_cpu(index), self._problem(op, dtype), bench),
                self._audit_time_us,
                estimate_sweep_s=estimate_sweep_s,
            )
        except _KernelError as error:
            session.ops[op].left_alone = f"a config raised {error}"
            return {}
        return {position: self._results[position] for position in tried}

    def _problem(self, op: str, dtype: object) -> Problem:
        """A GEMM's sizes count even where its key leaves one out."""
        sizes = [name for name in self._named if name.lower() in ("m", "n", "k")]
        values = {name: self._named.get(name) for name in (*self._tuner.keys, *sizes)}
        plain = int | float | str
        return problem_of(op, dtype, {n: v for n, v in values.items() if isinstance(v, plain)})

    def _specialization(self) -> Iterator[Hashable]:
        """About what makes Triton compile a config again. A wrong guess costs only time."""
        for parameter in getattr(self._wrapped()[-1], "params", ()):
            value = self._named.get(parameter.name)
            if hasattr(value, "dtype"):
                yield str(getattr(value, "dtype"))  # noqa: B009
            elif parameter.is_constexpr:
                yield repr(value)
            elif type(value) is int and not parameter.do_not_specialize:
                yield value == 1, value % 16 == 0

    def _wrapped(self) -> list[Any]:
        """The decorators under the autotuner, down to the JIT function."""
        chain = [self._tuner.fn]
        while hasattr(inner := getattr(chain[-1], "fn", None), "run"):
            chain.append(inner)
        return chain

    def _compile_all(self, positions: list[int]) -> None:
        # An inner autotuner would time launches that never happen.
        if any(isinstance(each, triton.runtime.Autotuner) for each in self._wrapped()):
            return
        began_s = _cpu_s()
        # In a context of its own: after a failed compile, Triton leaves its mode switched on.
        with suppress(Exception), ThreadPoolExecutor(compile_threads()) as pool:
            copy_context().run(self._submit, pool, positions)
        self._compile_cpu_s += _cpu_s() - began_s

    def _submit(self, pool: ThreadPoolExecutor, positions: list[int]) -> None:
        """A config that fails here fails again when it is timed, under the host's own rules."""
        with AsyncCompileMode(pool):
            for config in map(self._configs.__getitem__, positions):
                current = {**self._meta, **config.all_kwargs(), "warmup": True}
                if config.pre_hook:  # It may set a descriptor's block shape.
                    config.pre_hook({**self._tuner.nargs, **current, "warmup": False})
                self._tuner.fn.run(*self._args, **current)

    def _short_time_us(self, position: int) -> float:
        timer = self._tuner.do_bench
        if self._has_stock_timer:
            timer = partial(timer, warmup=WARMUP_MS, rep=REPEAT_MS)
        with shadowed(self._tuner, do_bench=timer):
            result = self._bench(position)
        self._results[position] = min(result, self._results.get(position, result), key=_median_ms)
        return 1e3 * _median_ms(result)

    def _audit_time_us(self, position: int) -> float:
        result = self._results[position] = self._bench(position)
        return 1e3 * _median_ms(result)

    def _bench(self, position: int) -> Any:
        try:
            return self._host_bench(config=self._configs[position])
        except Exception as error:
            raise _KernelError(type(error).__name__) from error


def _cpu_s() -> float:
    """With that of children, such as ptxas."""
    return sum(os.times()[:4])


def _median_ms(result: Any) -> float:
    """A user's timer may ignore the quantiles, and give one number."""
    return float(result[0] if isinstance(result, Sequence) else result)
