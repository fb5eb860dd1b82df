"""Predicts each tactic's latency: a roofline, corrected by perf tables and then by timings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from autotune_model.cost_models.arrays import Bools, Floats
from autotune_model.cost_models.gemm.parameters import named_geometry
from autotune_model.cost_models.general.model import GeneralModel
from autotune_model.cost_models.learning.belief import T_90_PERCENT, Belief
from autotune_model.cost_models.learning.constants import Constants, shipped_constants
from autotune_model.cost_models.learning.table_sources import Provenance, TableSources
from autotune_model.tactics.candidate import Candidate, TimingMode
from autotune_model.tactics.device import Device
from autotune_model.tactics.measurement import Measurement
from autotune_model.tactics.problem import Problem

if TYPE_CHECKING:  # These take longer to import than many ops take to tune.
    from autotune_model.cost_models.gemm.posterior import Posterior
    from autotune_model.cost_models.tables import Table
    from autotune_model.cost_models.timing_store import TimingStore


@dataclass(frozen=True, slots=True)
class Prediction:
    latency_us: float
    uncertainty: float  # The standard deviation of the logarithm: 0.05 is about 5%.
    provenance: Provenance
    limit: str  # The cost with the largest share of the latency.

    @property
    def interval_us(self) -> tuple[float, float]:
        return interval_us(self.latency_us, self.uncertainty)


def interval_us(latency_us: float, uncertainty: float) -> tuple[float, float]:
    """Where nine in ten timings should fall."""
    factor = math.exp(T_90_PERCENT * uncertainty)
    return latency_us / factor, latency_us * factor


def has_roofline(problem: Problem, candidates: Sequence[Candidate]) -> bool:
    """Otherwise the problem is the general model's."""
    return problem.is_gemm and any(
        each.geometry.tile_n is not None
        or each.geometry.list_position is not None
        or "tile_n" in named_geometry(each)
        for each in candidates
    )


class Predictor:
    """For one GPU and timing mode. It fits tables when first asked, and is not thread-safe."""

    def __init__(
        self,
        device: Device,
        tables: Sequence["Table"] = (),
        timing_mode: TimingMode = "graph_cold",
        constants: Constants | None = None,
    ) -> None:
        self.device = device
        self.timing_mode = timing_mode
        self._constants = constants
        self._tables = tuple(tables)
        self._posteriors: dict[tuple[str, str], Posterior] = {}
        self.general = GeneralModel(self._stored)

    @classmethod
    def with_tables(
        cls, device: Device, timing_mode: TimingMode, store: "TimingStore | None" = None
    ) -> "Predictor":
        """From the shipped tables, and from what earlier warm-ups left in ``store``."""
        from autotune_model.cost_models.tables import shipped_tables

        stored = store.tables() if store else []
        return cls(device, [*shipped_tables(device.name), *stored], timing_mode)

    def predict(self, problem: Problem, candidates: Sequence[Candidate]) -> list[Prediction]:
        if not candidates:
            return []
        if not problem.is_gemm:
            return self._general_predictions(problem, candidates)
        belief, posterior = self.belief(problem, candidates), self.posterior(problem)
        columns = (
            np.exp(belief.mean).tolist(),
            belief.initial_uncertainty.tolist(),
            posterior.provenances(belief.expectations),
            posterior.limits(belief.expectations),
        )
        return list(map(Prediction, *columns))

    def rank(self, problem: Problem, candidates: Sequence[Candidate]) -> list[Candidate]:
        """The safest bet first. Equal predictions keep their order."""
        if not candidates:
            return []
        model = self if problem.is_gemm else self.general
        order = np.argsort(model.belief(problem, candidates).cautious_mean, kind="stable")
        return [candidates[index] for index in order]

    def observe(self, problem: Problem, candidate: Candidate, latency_us: float) -> None:
        if not problem.is_gemm:
            general = self.general.belief(problem, [candidate])
            general.update(0, latency_us)
            return self.general.learn(problem, general)
        belief = self.belief(problem, [candidate])
        belief.update(0, latency_us)
        return self.learn(problem, belief, is_sound=np.array([True]))

    def belief(self, problem: Problem, candidates: Sequence[Candidate]) -> Belief:
        """The joint prediction for one or more rivals. Its timings are kept only by ``learn``."""
        return self.posterior(problem).belief([problem], candidates)

    def compare(self, problems: Sequence[Problem], candidates: Sequence[Candidate]) -> Floats:
        """Cautious log latencies, [problem, candidate], for nearby token counts of one layer."""
        belief = self.posterior(problems[0]).belief(problems, candidates)
        return belief.cautious_mean.reshape(len(problems), -1)

    def learn(self, problem: Problem, belief: Belief, is_sound: Bools) -> None:
        """Keep the timings that ``belief`` has had, of the candidates that proved sound."""
        self.posterior(problem).learn(problem, belief, is_sound)

    def _general_predictions(
        self, problem: Problem, candidates: Sequence[Candidate]
    ) -> list[Prediction]:
        belief = self.general.belief(problem, candidates)
        columns = zip(np.exp(belief.mean).tolist(), belief.sd.tolist(), strict=True)
        return [Prediction(latency_us, sd, "timings", "unknown") for latency_us, sd in columns]

    def _stored(self, op: str) -> list[Measurement]:
        """Rows that have no roofline. This GPU's come last, as they are trusted most."""
        rows: list[Measurement] = []
        for table in self._tables:
            is_of_op = np.array([each.problem.op == op for each in table.conditions], dtype=bool)
            has_no_tile = np.array([each.geometry.tile_n is None for each in table.candidates])
            if is_of_op.any() and has_no_tile.any():
                is_wanted = is_of_op[table.conditions_of_row] & has_no_tile[table.candidate_of_row]
                rows += map(table.measurement, np.flatnonzero(is_wanted).tolist())
        here = (self.device.name, self.timing_mode)
        return sorted(rows, key=lambda each: (each.device_name, each.timing_mode) == here)

    def posterior(self, problem: Problem) -> "Posterior":
        key = (problem.op, problem.dtype)
        if key not in self._posteriors:
            from autotune_model.cost_models.gemm.posterior import Posterior

            constants = self._constants or shipped_constants()
            sources = TableSources(self._tables, self.device, self.timing_mode, like=problem)
            self._posteriors[key] = Posterior(self.device, sources, problem, constants)
        return self._posteriors[key]
