"""A GPU in a worker process, so that a tactic that crashes or hangs costs only a restart."""

import multiprocessing
import os
import signal
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial
from multiprocessing.connection import Connection
from operator import attrgetter, methodcaller
from typing import Any, TypeVar, cast

from autotune_model.measure.gpu import (
    Gpu,
    GpuBench,
    GpuLostError,
    NoRoomError,
    TacticCrashedError,
)
from autotune_model.runners.compile.pool import COMPILE_TIMEOUT_S
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.errors import InputError, TacticFailedError
from autotune_model.tactics.problem import Problem, layer_of
from autotune_model.tactics.setup import Setup

T = TypeVar("T")

HANG_S = 30.0  # A timing takes milliseconds.
# Preparing may wait for another compile and then its own. Beyond Hopper it also runs the tactic.
PREPARE_S = 2 * COMPILE_TIMEOUT_S + HANG_S
EXIT_S = 5.0
POLL_S = 0.1

_SENT_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGXCPU)

# The caller deals with these. Any other error is a bug, and comes with the worker's traceback.
_EXPECTED_ERRORS = (
    TacticFailedError,
    GpuLostError,
    NoRoomError,
    InputError,
    OSError,
    ModuleNotFoundError,
)


class _WorkerLostError(ChildProcessError):
    pass


class _WorkerKilledError(ChildProcessError):
    """By a user, a scheduler or the system when it is short of memory: no tactic's fault."""


class _Worker:
    def __init__(self, open_gpu: Callable[[], Gpu]) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(open_gpu, far_end))
        self._process.start()
        far_end.close()
        self.listed: list[Candidate] = []  # All that it has sent, in order.

    def call(self, job: Callable[[Gpu], T], limit_s: float | None) -> T:
        try:
            self._pipe.send(job)
            if not self._answers_within(limit_s):
                raise _WorkerLostError(f"the worker process hung for {limit_s:g} s")
            result, error = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(EXIT_S)
            code = self._process.exitcode
            if code is not None and -code in _SENT_FROM_OUTSIDE:
                name = signal.Signals(-code).name
                raise _WorkerKilledError(f"the worker process was sent {name}") from None
            raise _WorkerLostError(f"the worker process died with exit code {code}") from None
        if error is not None:
            raise error
        return cast(T, result)

    def _answers_within(self, limit_s: float | None) -> bool:
        """Counted in short waits, so that a suspended job or worker uses up almost none of it."""
        waited_s = 0.0
        while not self._pipe.poll(POLL_S):
            waited_s += 0 if self._is_suspended() else POLL_S
            if limit_s is not None and waited_s >= limit_s:
                return False
        return True

    def _is_suspended(self) -> bool:
        flags = os.WSTOPPED | os.WNOHANG | os.WNOWAIT
        with suppress(ChildProcessError):  # It has just died.
            return os.waitid(os.P_PID, self._process.pid or 0, flags) is not None
        return False

    def stop(self, grace_s: float) -> None:
        self._pipe.close()
        self._process.join(grace_s)
        self._process.kill()
        self._process.join()


class WorkerGpu:
    """``open_gpu`` is pickled, and called in each new worker."""

    def __init__(self, open_gpu: Callable[[], Gpu], hang_s: float = HANG_S) -> None:
        self.hang_s = hang_s
        self.restarts = 0
        self._open_gpu = open_gpu
        self._worker: _Worker | None = None
        self._compiled_keys: defaultdict[Problem, set[str | None]] = defaultdict(lambda: {None})

    @cached_property
    def setup(self) -> Setup:
        return cast(Setup, self.call(attrgetter("setup")))

    def candidates(self, problem: Problem) -> Sequence[Candidate]:
        new, numbers, compiled_keys = self.call(partial(_listing, problem))
        assert self._worker is not None
        self._worker.listed += new
        self._compiled_keys[layer_of(problem)] |= compiled_keys
        return [self._worker.listed[number] for number in numbers]

    def bench(self, problem: Problem) -> "WorkerBench":
        return WorkerBench(self, problem, self._compiled_keys[layer_of(problem)])

    def prepare_quantizer(self, dtype_name: str) -> None:
        self.call(methodcaller("prepare_quantizer", dtype_name))

    def close(self) -> None:
        self._stop(EXIT_S)

    def call(self, job: Callable[[Gpu], T], limit_s: float | None = None) -> T:
        self._worker = self._worker or _Worker(self._open_gpu)
        return self._worker.call(job, limit_s)

    def call_blaming(self, candidate: Candidate, job: Callable[[Gpu], T], limit_s: float) -> T:
        """A call for which the tactic is to blame if the worker is lost."""
        if self._worker is None:
            self.call(attrgetter("setup"))  # Starting up is not the tactic's time, or its fault.
        try:
            return self.call(job, limit_s)
        except _WorkerKilledError as error:
            self._stop(0)
            raise TacticFailedError(f"{candidate.tactic}: {error}") from None
        except _WorkerLostError as error:
            reason = f"{candidate.tactic}: {error}"
        except GpuLostError as error:
            reason = str(error)
        self._stop(0)
        self.restarts += 1
        raise TacticCrashedError(reason)

    def _stop(self, grace_s: float) -> None:
        if self._worker is not None:
            self._worker.stop(grace_s)
            self._worker = None


class WorkerBench:
    def __init__(self, gpu: WorkerGpu, problem: Problem, compiled_keys: set[str | None]) -> None:
        self._gpu = gpu
        self._problem = problem
        self._compiled_keys = compiled_keys

    def is_compiled(self, candidate: Candidate) -> bool:
        return candidate.compile_key in self._compiled_keys

    def compile_ahead(self, candidates: Sequence[Candidate]) -> None:
        self._gpu.call(self._job("compile_ahead", candidates))

    def prepare(self, candidate: Candidate) -> None:
        self._gpu.call_blaming(candidate, self._job("prepare", candidate), PREPARE_S)
        self._compiled_keys.add(candidate.compile_key)

    def measure(self, candidate: Candidate, best_us: float | None) -> Sequence[float]:
        job = self._job("measure", candidate, best_us)
        return list(self._gpu.call_blaming(candidate, job, self._gpu.hang_s))

    def check(self, candidate: Candidate) -> bool:
        job = self._job("check", candidate)
        return bool(self._gpu.call_blaming(candidate, job, self._gpu.hang_s))

    def _job(self, method: str, *arguments: object) -> Callable[[Gpu], Any]:
        return partial(_on_bench, self._problem, methodcaller(method, *arguments))


def _on_bench(problem: Problem, call: Callable[[GpuBench], T], gpu: Gpu) -> T:
    return call(gpu.bench(problem))


# In a worker: the candidates that it has sent, by identity. Most serve many problems.
_sent: dict[int, tuple[int, Candidate]] = {}


def _listing(problem: Problem, gpu: Gpu) -> tuple[list[Candidate], list[int], set[str | None]]:
    """In one trip: the candidates not yet sent, every candidate's number, and the compiled keys."""
    candidates, bench = gpu.candidates(problem), gpu.bench(problem)
    by_key = {each.compile_key: each for each in candidates}
    compiled_keys = {key for key, each in by_key.items() if bench.is_compiled(each)}
    new = {id(each): each for each in candidates if id(each) not in _sent}
    for identity, candidate in new.items():
        _sent[identity] = len(_sent), candidate
    return list(new.values()), [_sent[id(each)][0] for each in candidates], compiled_keys


def _serve(open_gpu: Callable[[], Gpu], pipe: Connection) -> None:
    """Answer calls until the parent closes the pipe or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Standard output is the parent's report.
    gpu: Gpu | None = None
    with closing(pipe), suppress(EOFError, ConnectionError):
        while True:
            job = pipe.recv()
            reply: tuple[object, Exception | None]
            try:
                gpu = gpu or open_gpu()
                reply = (job(gpu), None)
            except _EXPECTED_ERRORS as error:
                reply = (None, error)
            except Exception:
                reply = (None, RuntimeError(f"In the worker process:\n{traceback.format_exc()}"))
            pipe.send(reply)
