"""Stands between a host's tuner and its sweeps, and decides which of them to search."""

import gc
import importlib
import re
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from autotune_model.hosts.session import Session

if TYPE_CHECKING:
    from autotune_model.hosts.sweep import Sweep
    from autotune_model.hosts.sweep_search import SweepSearch

# On an H100's host: what loading the search takes, and a host's least for one timing.
LOADING_S, LEAST_TIMING_S = 0.1, 0.001
USUAL_BUCKETS = 8
TOLERATED_LOSS = 0.02  # Of the time that the host has spent so far.
FEW_TACTICS = 4  # Ops that nest, or only trigger a compile, have no more.
# Neither host marks a collective, whose ranks must launch the same tactics in the same order.
_COLLECTIVE = re.compile(
    r"all_?reduce|all_?gather|all_?to_?all|reduce_?scatter|a2a|mega_?moe|\.comm\.|\.moe_ep\.", re.I
)


class Answer(NamedTuple):
    """For the host's own sweep. Tactics go by position, and one that is absent lost untimed."""

    latencies_ms: Mapping[int, float]  # The winner's, and any that are larger.
    errors: Mapping[int, Exception]

    def report(self, position: int) -> float:
        """What the host's timer would have done: a tactic that failed raises its error again."""
        if position in self.errors:
            raise self.errors[position]
        return self.latencies_ms.get(position, float("inf"))


class Shortener:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._calls: list[str] = []  # The ops being chosen, outermost first.
        self._nesting: set[str] = set()
        self._stepped_aside: dict[str, str] = {}
        self._host_s = 0.0
        self._has_paused_gc = False
        self._searches: dict[str, SweepSearch] = {}
        self._has_swept: defaultdict[str, bool] = defaultdict(bool)

    @contextmanager
    def choosing(self, op: str) -> Iterator[None]:
        """Around each of the host's ``choose_one``."""
        self._nesting.update(self._calls[-1:])
        self._calls.append(op)
        began_s = time.perf_counter()
        try:
            yield
        finally:
            self._calls.pop()
            self._resume_gc()
            if self._has_swept.pop(op, False):
                if op in self._searches:
                    with self.session.guard(op):
                        self._searches[op].release_memory()
                seconds = time.perf_counter() - began_s
                self.session.ops[op].seconds += seconds
                self._host_s += seconds

    def leave_alone(self, op: str, reason: str) -> None:
        self._resume_gc()
        self._has_swept[op] = True
        self.session.ops[op].left_alone = reason

    def takes_on(
        self,
        op: str,
        runners: Sequence[object],
        tactics: Sequence[object],
        delay_us: float,
        has_buckets: bool,
    ) -> bool:
        """Whether a sweep of these is worth searching. It imports nothing heavy to find out."""
        self._has_swept[op] = True
        reason = self._stepped_aside.get(op) or _why_leave_alone(op, runners, len(tactics))
        sweep_s = (
            len(tactics) * (LEAST_TIMING_S + delay_us / 1e6) * (USUAL_BUCKETS if has_buckets else 1)
        )
        may_compile = not all(isinstance(each, int) for each in tactics)
        is_loaded = self.session.has_searched or "autotune_model.search" in sys.modules
        if (
            not (reason or is_loaded or may_compile)
            and sweep_s + TOLERATED_LOSS * self._host_s < LOADING_S
        ):
            reason = "its sweep is over before our search has loaded"
        if reason:
            self.leave_alone(op, reason)
        return not reason and not self.session.has_failed(op)

    def get_ready(self, op: str) -> "SweepSearch":
        # A full collection takes 0.2 s in a server, and in mid-batch it starves the GPU.
        self._has_paused_gc |= gc.isenabled()
        gc.disable()
        if "autotune_model.search" not in sys.modules and not self._searches:
            # A runner's first launch loads its kernels, which takes longer and needs no GIL.
            threading.Thread(target=_preload).start()
        from autotune_model.hosts.sweep_search import SweepSearch

        if op not in self._searches:
            self._searches[op] = SweepSearch(self.session, op, lambda: op in self._nesting)
        return self._searches[op]

    def search(self, sweep: "Sweep", group: Any = None) -> Answer | None:
        """None if the host must sweep it after all. Every rank of ``group`` must call this."""
        op = sweep.op
        answer, reason = self.get_ready(op).run(sweep, group)
        if reason:
            self._stepped_aside[op] = reason
            self.leave_alone(op, reason)
        if answer is None:
            self._resume_gc()
        return answer

    def _resume_gc(self) -> None:
        if self._has_paused_gc:
            self._has_paused_gc = False
            gc.enable()


def _preload() -> None:
    with suppress(Exception):  # Whoever needs it meets the error.
        importlib.import_module("autotune_model.search")


def _why_leave_alone(op: str, runners: Sequence[object], tactics: int) -> str | None:
    names = [op, *(f"{type(each).__module__}.{type(each).__qualname__}" for each in runners)]
    if any(map(_COLLECTIVE.search, names)):
        return "it is a collective"
    if tactics <= FEW_TACTICS:
        return f"it has only {tactics} tactic{'s' * (tactics != 1)}"
    return None
