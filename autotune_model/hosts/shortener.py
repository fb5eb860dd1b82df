"""Stands between a host's tuner and its sweeps, and decides which of them to search."""

import gc
import importlib
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from autotune_model.hosts.answer import Answer
from autotune_model.hosts.session import Session
from autotune_model.hosts.stepping_aside import is_raced, repays_loading, why_leave_alone

if TYPE_CHECKING:
    from autotune_model.hosts.sweep import Sweep
    from autotune_model.hosts.sweep_search import SweepSearch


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
        reason = self._stepped_aside.get(op) or why_leave_alone(op, runners, len(tactics))
        is_loaded = "autotune_model.search" in sys.modules
        if not (
            reason or is_loaded or repays_loading(tactics, delay_us, has_buckets, self._host_s)
        ):
            reason = "its sweep is over before our search has loaded"
        if reason:
            self.leave_alone(op, reason)
        return not reason and not self.session.has_failed(op)

    def start_loading(self, tactics: Sequence[object]) -> None:
        """A runner's first launch loads its kernels, which takes longer and needs no GIL."""
        # A full collection takes 0.2 s in a server, and in mid-batch it starves the GPU.
        self._has_paused_gc |= gc.isenabled()
        gc.disable()
        if not ("autotune_model.search" in sys.modules or self._searches or is_raced(tactics)):
            threading.Thread(target=_preload).start()

    def get_ready(self, op: str) -> "SweepSearch":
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
        importlib.import_module("autotune_model.hosts.sweep_search")
        importlib.import_module("autotune_model.search")
