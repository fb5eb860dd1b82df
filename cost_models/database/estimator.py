"""The database's front: choose a card, dtype and mode once, then ask for any sizes."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from numbers import Integral
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from autotune_model.cost_models.arrays import Floats, Ints
from autotune_model.cost_models.database.answers import (
    EmpiricalNotImplementedError,
    Estimate,
    MissError,
    MissingSystemFlopsError,
    PerfDataNotAvailableError,
)
from autotune_model.cost_models.database.catalog import INSTALL_HINT, Card, Catalog, default_paths
from autotune_model.cost_models.database.ladder import Request, parse_policy
from autotune_model.cost_models.database.modes import MODES, StepBuilder
from autotune_model.cost_models.database.once import Once
from autotune_model.cost_models.database.operators import MOE, OPERATORS, PROFILES, Operator
from autotune_model.cost_models.database.rows import OUR_BACKEND, operator_sizes
from autotune_model.cost_models.database.steps import Step
from autotune_model.cost_models.table_schema import MAX_DIMENSION
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.problem import Problem

DEFAULT_BACKEND = "trtllm"
_DISTRIBUTION = re.compile(r"balanced|uniform|power_law_[\d.]+")


@dataclass(frozen=True, eq=False)
class Estimates:
    """A batch of answers. Indexing gives one in full, or raises that query's miss."""

    latency_ms: Floats  # NaN for a miss.
    _estimator: "Estimator"
    _details: Ints  # [step, row and coverage; query]

    def __len__(self) -> int:
        return len(self.latency_ms)

    def __getitem__(self, index: int) -> Estimate:
        latency_ms = self.latency_ms.item(index)
        if not latency_ms >= 0:
            raise self._estimator.miss()
        rank, row, coverage = self._details[:, index].tolist()
        return self._estimator.reached[rank].estimate(latency_ms, row, coverage)


class Estimator:
    """Answers for one request. Sizes come in the order of ``columns``, tokens first."""

    def __init__(self, request: Request, card: Card, steps: Callable[[], Iterator[Step]]) -> None:
        self.request, self.columns = request, request.operator.columns
        self.reached: dict[int, Step] = {}
        self._card, self._all_steps, self._once = card, steps, Once()

    def one(self, *sizes: int) -> Estimate:
        """Raises a MissError if the tables hold no answer."""
        if len(sizes) != len(self.columns):
            raise InputError(f"expected the sizes {', '.join(self.columns)}")
        for size in sizes:
            if type(size) is not int or not 0 < size <= MAX_DIMENSION:
                sizes = checked_sizes(self.columns, sizes)
                break
        rank = 0
        while step := self.reached.get(rank) or self._reach(rank):
            if estimate := step.one(sizes):
                return estimate
            rank += 1
        raise self.miss()

    def many(self, sizes: ArrayLike) -> Estimates:
        """``sizes`` has a row for each query. A miss does not disturb the other answers."""
        given = np.asarray(sizes)
        if given.ndim != 2 or given.shape[1] != len(self.columns) or given.dtype.kind not in "iu":
            raise InputError(f"expected rows of whole numbers: {', '.join(self.columns)}")
        columns = given.T.astype(float, order="C")
        for extreme in (columns.min(axis=1, initial=1), columns.max(axis=1, initial=1)):
            checked_sizes(self.columns, [int(size) for size in extreme])
        latency_ms, details = np.full(len(given), np.nan), np.zeros((3, len(given)), np.int64)
        for rank in count():
            pending = np.flatnonzero(np.isnan(latency_ms))
            if not pending.size or not (step := self._reach(rank)):
                break
            latency_ms[pending], *row_and_coverage = step.many(columns[:, pending])
            details[0, pending], details[1:, pending] = rank, row_and_coverage
        return Estimates(latency_ms, self, details)

    def miss(self) -> MissError:
        request = self.request
        name = request.operator.name
        wanted = " ".join([request.dtype, *(value for _, value in request.labels), name])
        where = " ".join(filter(None, [request.backend, request.version, "on", request.card]))
        if self.reached:
            return self._error(f"no {wanted} rows for {where} are near enough to this shape")
        tables = ", ".join(f"{k.backend} {k.version}" for k in self._card.tables if k.op == name)
        hint = f"its {name} tables are {tables}" if tables else f"it has none, and {INSTALL_HINT}"
        return self._error(f"no {wanted} rows for {where}; {hint}")

    def _error(self, message: str) -> MissError:
        if self.request.mode == "SILICON":
            return PerfDataNotAvailableError(message)
        return EmpiricalNotImplementedError(f"{message}; the transfer policy gives no donor")

    def _reach(self, rank: int) -> Step | None:
        """A step is built only when some query gets past all those before it."""
        step = self._once.get(rank, lambda: next(islice(self._all_steps(), rank, None), None))
        if step:
            self.reached[rank] = step
        return step


class PerfDatabase:
    """With no paths, it reads the installed aiconfigurator-core and our shipped tables.

    One database can serve many threads.
    """

    def __init__(self, paths: Sequence[Path | str] | None = None) -> None:
        self.catalog = Catalog(default_paths() if paths is None else [Path(p) for p in paths])
        self._builder = StepBuilder(self.catalog)
        self._once = Once()

    def estimator(
        self,
        system: str,
        dtype: str = "nvfp4",
        *,
        op: str = "gemm",
        backend: str | None = None,
        version: str | None = None,
        mode: str = "LEARNED",
        transfer_policy: str | Iterable[str] | None = None,
        distribution: str = "balanced",
        kernel_source: str | None = None,
    ) -> Estimator:
        operator = operator_named(op)
        dtype = _choice("dtype", dtype.lower(), PROFILES)
        mode = _choice("mode", mode.upper(), MODES)
        card = self.catalog.card(system)
        backend = backend.lower() if backend else _default_backend(card, dtype)
        labels = [("distribution", distribution)] if operator is MOE else []
        labels += [("kernel_source", kernel_source)] if kernel_source else []
        version = None if version == "current" else version
        policy = parse_policy(transfer_policy)
        request = Request(card.name, backend, version, operator, dtype, tuple(labels), mode, policy)
        return self._once.get(request, lambda: self._estimator(card, request))

    def estimate_problem(self, system: str, problem: Problem) -> Estimate:
        """LEARNED's answer for one of our problems, dense or grouped."""
        operator, sizes = operator_sizes(problem)
        if operator is not MOE and problem.groups > 1:
            raise InputError("the tables hold no batched GEMMs")
        return self.estimator(system, problem.dtype, op=operator.name).one(*sizes)

    def _estimator(self, card: Card, request: Request) -> Estimator:
        rates = card.rates(request.dtype, request.backend)
        if rates is None:
            peak = PROFILES[request.dtype].peak
            raise MissingSystemFlopsError(f"{card.name} has no {peak} to run {request.dtype} at")
        if not any(card.table_key(request.backend, request.version, op) for op in OPERATORS):
            self._refuse_unknown_names(request)
        self._refuse_unknown_distribution(card, request)
        return Estimator(request, card, lambda: self._builder.steps(request, rates))

    def _refuse_unknown_names(self, request: Request) -> None:
        """A backend or version that no card has is a slip of the keyboard, not missing data."""
        keys = [key for card in self.catalog.cards() for key in card.tables]
        backends = {DEFAULT_BACKEND, OUR_BACKEND, *(key.backend for key in keys)}
        _choice("backend", request.backend, sorted(backends))
        versions = sorted({key.version for key in keys if key.backend == request.backend})
        if request.version and versions:
            _choice(f"{request.backend} version", request.version, versions)

    def _refuse_unknown_distribution(self, card: Card, request: Request) -> None:
        """The last rung would answer for any name, as dense rows have no distribution."""
        name = dict(request.labels).get("distribution")
        key = card.table_key(request.backend, request.version, MOE.name)
        if name is not None and not _DISTRIBUTION.fullmatch(name):
            known = self.catalog.labels(key, "distribution") if key else ["balanced"]
            _choice("distribution", name, known)


def checked_sizes(columns: Sequence[str], sizes: Sequence[object]) -> tuple[int, ...]:
    """No tokens is a real case, as for a rank that gets none. No other size may be 0."""
    checked = []
    for index, (name, size) in enumerate(zip(columns, sizes, strict=True)):
        lowest = min(index, 1)
        if not isinstance(size, Integral) or not lowest <= int(size) <= MAX_DIMENSION:
            limits = f"from {lowest} to {MAX_DIMENSION}"
            raise InputError(f"{name} must be a whole number {limits}, not {size!r}")
        checked.append(int(size))
    return tuple(checked)


def operator_named(op: str) -> Operator:
    return OPERATORS[_choice("op", op.lower(), OPERATORS)]


def _choice(what: str, name: str, choices: Iterable[str]) -> str:
    if name not in choices:
        raise InputError(f"unknown {what} {name!r}; choose from {', '.join(choices)}")
    return name


def _default_backend(card: Card, dtype: str) -> str:
    """TensorRT-LLM, unless only others have a table here that can run this dtype."""
    usable = [key.backend for key in card.tables if card.rates(dtype, key.backend)]
    return usable[0] if usable and DEFAULT_BACKEND not in usable else DEFAULT_BACKEND
