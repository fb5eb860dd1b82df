"""Predicts each tactic's latency: a roofline, corrected by perf tables and by new timings."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune_model.cost_models import roofline
from autotune_model.cost_models.belief import Belief
from autotune_model.cost_models.features import H, points_of, scales, similarity
from autotune_model.cost_models.tables import Table
from autotune_model.tactics.candidate import Candidate, TimingMode
from autotune_model.tactics.device import Device
from autotune_model.tactics.problem import Problem

H.update(window=160, forget=0.97)


@dataclass(frozen=True, slots=True)
class Prediction:
    latency_us: float
    uncertainty: float  # Of the logarithm of the latency: 0.05 is about 5%.
    provenance: str
    limit: str  # The cost with the largest share.


class Predictor:
    def __init__(
        self, device: Device, tables: Sequence[Table] = (), timing_mode: TimingMode = "graph_cold"
    ) -> None:
        self.device, self.timing_mode = device, timing_mode
        self._kinds = {}
        self._theta = np.zeros((0, len(roofline.COSTS)))
        self._seen = None
        self._y = np.zeros(0)
        self._gap = np.zeros(0)
        self._surprise = [6.0, 6.0]

    def predict(self, problem: Problem, candidates: Sequence[Candidate]) -> list[Prediction]:
        b = self.belief(problem, candidates)
        return [
            Prediction(
                float(np.exp(m)), float(v**0.5 * b.spread()), "roofline", roofline.COSTS[c.argmax()]
            )
            for m, v, c in zip(b.mean, b.variance, b.points.costs_us)
        ]

    def rank(self, problem: Problem, candidates: Sequence[Candidate]) -> list[Candidate]:
        return [
            candidates[i]
            for i in np.argsort(self.belief(problem, candidates).expected(), kind="stable")
        ]

    def observe(self, problem: Problem, candidate: Candidate, latency_us: float) -> None:
        belief = self.belief(problem, [candidate])
        belief.update(0, [latency_us])
        self.learn(belief, np.ones(1, dtype=bool))

    def belief(self, problem, candidates):
        kind = np.array(
            [
                self._kinds.setdefault((problem.dtype, c.backend, c.family), len(self._kinds))
                for c in candidates
            ],
            dtype=int,
        )
        if len(self._kinds) > len(self._theta):
            self._theta = np.vstack(
                [self._theta, np.zeros((len(self._kinds) - len(self._theta), len(roofline.COSTS)))]
            )
        new = points_of(
            self.device,
            roofline.size_rows([problem]),
            roofline.geometry_rows([c.geometry for c in candidates]),
            kind,
        )
        geo, loc, state, prob, cost = scales()
        if self._seen is None:
            self._seen = new[:0]
        distance = (
            ((self._seen.problem - new.problem[:1]) * prob * [2, 1, 1, 1, 1, 1, 1]) ** 2
        ).sum(1)
        near = np.argsort(distance, kind="stable")[: int(H["window"])]
        p = self._seen[near] + new
        n = len(near)
        theta = self._theta[p.kind]
        f, J = roofline.log_latency(p.costs_us, theta)
        mean = f - (J * theta).sum(1) + H["pos"] * p.position * np.where(p.is_opaque, 1, 0.3)
        G = p.geometry * geo
        P = (p.problem - new.problem[:1]) * prob
        L = np.hstack([p.geometry * loc, p.state * state, P])
        Jg = np.hstack([J * cost * H["a_geom"], np.full((len(p), 1), H["a_const"])])
        Jc = J * cost
        nugget = H["a_nugget"] ** 2 + p.is_opaque * H["a_opaque"] ** 2

        def K(a, b):
            lin = Jc[a] @ Jc[b].T
            kp = similarity(P[a], P[b])
            k = (
                (Jg[a] @ Jg[b].T) * similarity(G[a], G[b])
                + H["a_local"] ** 2 * similarity(L[a], L[b])
                + H["a_kind"] ** 2 * lin
                + H["a_kproblem"] ** 2 * kp
            )
            k *= p.kind[a][:, None] == p.kind[b]
            return k + H["a_shared"] ** 2 * lin + H["a_problem"] ** 2 * kp

        old, cand = slice(0, n), slice(n, None)
        k = K(old, slice(None))
        Koo = k[:, :n] + np.diag(nugget[:n] + H["noise"] ** 2 + (H["a_bad"] * self._gap[near]) ** 2)
        W = np.linalg.solve(Koo, np.column_stack([k[:, n:], self._y[near] - mean[:n]]))
        alpha, W = W[:, -1], W[:, :-1]
        Koc = k[:, n:]
        diag = (
            (Jg[cand] ** 2).sum(1)
            + (Jc[cand] ** 2).sum(1) * (H["a_kind"] ** 2 + H["a_shared"] ** 2)
            + H["a_local"] ** 2
            + H["a_problem"] ** 2
            + H["a_kproblem"] ** 2
            + nugget[cand]
        )
        pull = Jc[:n] * cost * alpha[:, None]
        for each in np.unique(kind):
            target = H["a_shared"] ** 2 * pull.sum(0) + H["a_kind"] ** 2 * pull[
                p.kind[:n] == each
            ].sum(0)
            self._theta[each] += 0.5 * (np.clip(target, -2.5, 2.5) - self._theta[each])
        full = K(cand, cand) + np.diag(nugget[cand])

        def column(i):
            return full[i] - W[:, i] @ Koc

        blind = np.array(
            [c.geometry.tile_n is None and c.geometry.list_position is None for c in candidates],
            dtype=bool,
        )
        return Belief(
            new,
            mean[cand] + alpha @ Koc,
            column,
            diag - (W * Koc).sum(0),
            self._surprise[0] / self._surprise[1],
            blind,
        )

    def learn(self, belief, is_sound) -> None:
        timings = [(i, y) for i, y in belief.timings if is_sound[i]]
        if not timings:
            return
        index, y = map(np.array, zip(*timings))
        self._seen = self._seen + belief.points[index]
        self._y = np.append(self._y, y)
        self._gap = np.append(self._gap, y - y.min())
        for z2 in belief.surprises:
            self._surprise = [
                self._surprise[0] * H["forget"] + z2,
                self._surprise[1] * H["forget"] + 1,
            ]
