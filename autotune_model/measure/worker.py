"""A rig in a worker process, so that a tactic that crashes or hangs costs only a restart."""

import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any, cast

from autotune_model.measure.rig import (
    GpuLostError,
    Listing,
    NoRoomError,
    Rig,
    TacticCrashedError,
)
from autotune_model.runners.compile.pool import COMPILE_TIMEOUT_S
from autotune_model.tactics.candidate import Tactic
from autotune_model.tactics.errors import InputError, TacticFailedError
from autotune_model.tactics.problem import Problem
from autotune_model.tactics.setup import Setup

HANG_S = 30.0  # A timing takes milliseconds.
# Preparing may wait for another compile and then its own. Beyond Hopper it also runs the tactic.
PREPARE_S = 2 * COMPILE_TIMEOUT_S + HANG_S
EXIT_S = 5.0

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


class _Worker:
    def __init__(self, make_rig: Callable[[], Rig]) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(make_rig, far_end))
        self._process.start()
        far_end.close()

    def call(self, method: str, arguments: tuple[object, ...], limit_s: float | None) -> Any:
        try:
            self._pipe.send((method, arguments))
            if not self._pipe.poll(limit_s):
                raise _WorkerLostError(f"the worker process hung for {limit_s:g} s")
            result, error = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(EXIT_S)
            code = self._process.exitcode
            raise _WorkerLostError(f"the worker process died with exit code {code}") from None
        if error is not None:
            raise error
        return result

    def stop(self, grace_s: float) -> None:
        self._pipe.close()
        self._process.join(grace_s)
        self._process.kill()
        self._process.join()


class IsolatedRig:
    """``make_rig`` is pickled, and called in each new worker."""

    def __init__(self, make_rig: Callable[[], Rig], hang_s: float = HANG_S) -> None:
        self._make_rig = make_rig
        self._hang_s = hang_s
        self._worker: _Worker | None = None
        self.restarts = 0

    def facts(self) -> Setup:
        return cast(Setup, self._call("facts"))

    def listing(self, problem: Problem) -> Listing:
        return cast(Listing, self._call("listing", problem))

    def compile_ahead(self, problem: Problem, tactics: Sequence[Tactic]) -> None:
        self._call("compile_ahead", problem, tactics)

    def prepare(self, problem: Problem, tactic: Tactic) -> None:
        self._try("prepare", problem, tactic, limit_s=PREPARE_S)

    def prepare_quantizer(self, dtype_name: str) -> None:
        self._call("prepare_quantizer", dtype_name)

    def measure(self, problem: Problem, tactic: Tactic, best_us: float | None) -> Sequence[float]:
        samples_us = self._try("measure", problem, tactic, best_us, limit_s=self._hang_s)
        return cast(Sequence[float], samples_us)

    def check(self, problem: Problem, tactic: Tactic) -> bool:
        return bool(self._try("check", problem, tactic, limit_s=self._hang_s))

    def close(self) -> None:
        self._stop(EXIT_S)

    def _try(
        self, method: str, problem: Problem, tactic: Tactic, *rest: object, limit_s: float
    ) -> object:
        """A call for which the tactic is to blame if the worker is lost."""
        if self._worker is None:
            self.facts()  # Starting up is not the tactic's time, or its fault.
        try:
            return self._call(method, problem, tactic, *rest, limit_s=limit_s)
        except _WorkerLostError as error:
            reason = f"{tactic}: {error}"
        except GpuLostError as error:
            reason = str(error)
        self._stop(0)
        self.restarts += 1
        raise TacticCrashedError(reason)

    def _call(self, method: str, *arguments: object, limit_s: float | None = None) -> object:
        self._worker = self._worker or _Worker(self._make_rig)
        return self._worker.call(method, arguments, limit_s)

    def _stop(self, grace_s: float) -> None:
        if self._worker is not None:
            self._worker.stop(grace_s)
            self._worker = None


def _serve(make_rig: Callable[[], Rig], pipe: Connection) -> None:
    """Answer calls until the parent closes the pipe or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Standard output is the parent's report.
    rig: Rig | None = None
    with closing(pipe), suppress(EOFError, ConnectionError):
        while True:
            method, arguments = pipe.recv()
            reply: tuple[object, Exception | None]
            try:
                rig = rig or make_rig()
                reply = (getattr(rig, method)(*arguments), None)
            except _EXPECTED_ERRORS as error:
                reply = (None, error)
            except Exception:
                reply = (None, RuntimeError(f"In the worker process:\n{traceback.format_exc()}"))
            pipe.send(reply)
