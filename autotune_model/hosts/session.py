"""Our search inside one host: what it has learnt, what it has saved, and where it has failed."""

import json
import logging
import math
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from autotune_model.hosts import summary
from autotune_model.hosts.summary import OpSummary
from autotune_model.tactics import settings
from autotune_model.tactics.errors import InputError

# numpy and pyarrow are imported only when there is something to tune. So a start from a warm
# cache pays nothing, and a rank on which they are broken still takes its part in collectives.
if TYPE_CHECKING:
    from autotune_model.search import Effort, Search
    from autotune_model.tactics.candidate import Candidate, TimingMode
    from autotune_model.tactics.device import Device
    from autotune_model.tactics.measurement import Measurement
    from autotune_model.tactics.problem import Problem

logger = logging.getLogger(__package__)

AUDIT = "audit"
_SWITCH_WORDS = ("default", "thorough", "predict", "exhaustive", AUDIT)


class Learnt(NamedTuple):
    """One problem's timings. They become rows only when they are saved."""

    device_name: str
    mode: "TimingMode"
    problem: "Problem"
    candidates: Sequence["Candidate"]
    latencies_us: Sequence[float]  # inf where there is none.


class Session:
    def __init__(self, host: str) -> None:
        self.host = host
        self.rank: int | None = None  # Where the host knows better than the launcher's variables.
        self.ops: defaultdict[str, OpSummary] = defaultdict(OpSummary)  # Since the last finish.
        self.learnt: list[Learnt] = []
        self.swept: list[Measurement] = []  # By the host's timer, under audit.
        self._failed: set[str | None] = set()
        self._warnings: set[str] = set()
        self._searches: dict[tuple[object, ...], Search] = {}
        self._finished: list[tuple[str, OpSummary]] = []
        self._device_name = ""
        self._has_spoken = False
        self._saver: threading.Thread | None = None

    @property
    def is_auditing(self) -> bool:
        return settings.host_switch() == AUDIT

    def has_failed(self, op: str) -> bool:
        return op in self._failed or None in self._failed

    @contextmanager
    def guard(self, op: str | None = None) -> Iterator[None]:
        """An error of ours costs one warning, and leaves that op, or else all, to the host."""
        try:
            yield
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            if cause not in self._warnings:
                logger.warning(
                    "autotune-model is standing aside, and %s will time every tactic of %s: %s",
                    *(self.host, op or "every op", cause),
                    exc_info=logger.isEnabledFor(logging.DEBUG),
                )
            self._warnings.add(cause)
            self._failed.add(op)
            if op is not None:
                self.ops[op].left_alone = f"we failed with {cause}"

    def search(
        self, device: "Device", mode: "TimingMode", effort: "Effort", reads_tables: bool
    ) -> "Search":
        """Tables take 0.3 s to load, which only compiles or a roofline repay."""
        from autotune_model.cost_models.predictor import Predictor
        from autotune_model.search import Search

        self._device_name = device.name
        if (key := (device, mode, effort, reads_tables)) not in self._searches:
            if reads_tables:
                from autotune_model.cost_models.timing_store import TimingStore

                self.wait()
                store = TimingStore(settings.timings_dir(), device.name)
                predictor = Predictor.with_tables(device, mode, store)
            else:
                predictor = Predictor(device, (), mode)
            self._searches[key] = Search(predictor, effort)
        return self._searches[key]

    def finish(self) -> None:
        """Say what was done since the last call, and keep the timings for the next model."""
        ops, self.ops = dict(self.ops), defaultdict(OpSummary)
        if ops:
            logger.info("%s", summary.as_text(self.host, ops))
            self._finished += ops.items()
            rank = _launcher_rank() if self.rank is None else self.rank
            data = summary.as_json(self.host, rank, self._device_name, self._finished)
            path = settings.summaries_dir() / f"{self.host.lower()}-rank{rank}.json"
            learnt, self.learnt = self.learnt, []
            # pyarrow's import alone takes half as long as tuning an expert layer.
            self.wait()
            self._saver = threading.Thread(target=_save, args=(path, data, learnt, [*self.swept]))
            self._saver.start()
            if self.swept:
                logger.info("Draw the audit with: autotune-model report %s", path)
        elif not self._has_spoken and None not in self._failed:
            logger.info("autotune-model is on, and %s had nothing to tune", self.host)
        self._has_spoken = True

    def leave_alone(self, op: str, reason: str) -> None:
        """For a compiler, whose tuning has no end at which to say so."""
        if (op, reason) not in ((name, each.left_alone) for name, each in self._finished):
            self.ops[op].left_alone = reason
            with self.guard(op):
                self.finish()

    def wait(self) -> None:
        """Until all is saved."""
        if self._saver is not None:
            self._saver.join()


def effort_named(switch: str) -> "Effort":
    name: Any = "default" if switch in ("1", AUDIT) else switch
    if name not in _SWITCH_WORDS:
        raise InputError(
            f"{settings.HOST_SWITCH} must be 0, 1 or one of {', '.join(_SWITCH_WORDS)}, "
            f"not {switch!r}"
        )
    effort: Effort = name
    return effort


def _launcher_rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return int(rank) if (rank := os.environ.get("RANK", "")).isdecimal() else 0


def _save(
    path: Path, data: object, learnt: Sequence[Learnt], swept: Sequence["Measurement"]
) -> None:
    try:
        from autotune_model.files.atomic import write_file

        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, json.dumps(data, indent=1).encode())
        if learnt or swept:
            from autotune_model.cost_models.tables import write_table
            from autotune_model.cost_models.timing_store import TimingStore
            from autotune_model.tactics.measurement import Measurement

            for name in {each.device_name for each in learnt}:
                rows = [
                    Measurement(name, each.problem, candidate, us, (us,), each.mode)
                    for each in learnt
                    if each.device_name == name
                    for candidate, us in zip(each.candidates, each.latencies_us, strict=True)
                    if us < math.inf
                ]
                TimingStore(path.parents[1] / settings.timings_dir().name, name).append(rows)
            if swept:
                write_table(path.with_suffix(".parquet"), swept)
    except Exception as error:  # The winners are in the host's cache, so nothing else is lost.
        logger.warning("autotune-model could not save its summary or timings: %s", error)
