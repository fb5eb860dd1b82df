"""Fits the Gaussian process's terms by gradient descent, with torch for the gradients."""

from collections.abc import Callable, Mapping, Sequence
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor

from autotune_model.cost_models.arrays import Floats
from autotune_model.cost_models.gemm.features import LAYOUT
from autotune_model.cost_models.gemm.posterior import LEVEL
from autotune_model.cost_models.gemm.table_model import NOISE_SD
from autotune_model.cost_models.learning.calibration import LEAST_NOISE_SD
from autotune_model.cost_models.learning.gaussian_process import Term, spread
from benchmarks.fitting.episodes import TIMED, Episode, Moment, moment

STEPS, TABLE_STEPS, BATCH, LEARNING_RATE = 300, 150, 20, 0.08
FIRMNESS = 0.03  # With which each log constant is held to its start.
CLOSE = 0.1  # Of a tactic further behind the leader, it only matters that it is.
KERNEL_ROWS = 64


class FreeTerm:
    """A term whose constants can be fitted."""

    def __init__(self, term: Term) -> None:
        self._term = term
        self._start = torch.tensor([*term.sd.values(), *term.length.values()]).log()
        self.logs = self._start.clone().requires_grad_()

    def penalty(self) -> Tensor:
        return FIRMNESS * (self.logs - self._start).square().sum()

    def fitted(self) -> Term:
        values = iter(float(f"{each:.2g}") for each in self.logs.exp().tolist())
        sd, length = ({name: next(values) for name in each} for each in self._term[:2])
        return self._term._replace(sd=sd, length=length)

    def covariance(self, points: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Of [batch, point, feature]: the first ``count`` with all, and each one's variance."""
        term = self._term
        sd, length = self.logs.exp().split([len(term.sd), len(term.length)])
        amplitudes = _scaled(points, term.sd, sd)
        if term.scale:
            amplitudes = amplitudes * points[..., LAYOUT[term.scale]]
        result = amplitudes[:, :count] @ amplitudes.mT
        if term.length:
            place = _scaled(points - points[:, count - 1 : count], term.length, 1 / length)
            size = place.square().sum(-1) + 0.5
            result = result / (
                size[:, :count, None] + size[:, None] - 2 * place[:, :count] @ place.mT
            )
        if term.within:
            labels = points[..., LAYOUT[term.within]]
            result = result * (labels[:, :count] == labels.mT)
        return result, amplitudes.square().sum(-1)


def fit_terms(
    terms: Mapping[str, Term], loser_sd: float, families: Sequence[Sequence[Episode]]
) -> tuple[dict[str, Term], float]:
    """To predict how far each untimed tactic is from the leader. Each family counts alike."""
    free = {name: FreeTerm(term) for name, term in terms.items()}
    loser, level = FreeTerm(Term({"loser": loser_sd}, {})), FreeTerm(LEVEL)
    random, turns = np.random.default_rng(0), cycle(families)

    def loss() -> Tensor:
        moments = [
            moment(each[random.integers(len(each))], random) for each in islice(turns, BATCH)
        ]
        batch = Moment(
            *(torch.tensor(np.array(each)).float() for each in zip(*moments, strict=True))
        )
        parts = [term.covariance(batch.points, TIMED) for term in free.values()]
        with torch.no_grad():
            parts.append(level.covariance(batch.points.double(), TIMED))
        covariance, variance = (sum(each[1:], each[0]) for each in zip(*parts, strict=True))
        return _race_loss(batch, covariance, variance, loser.logs.exp())

    _descend([*free.values(), loser], loss, STEPS)
    return {name: term.fitted() for name, term in free.items()}, loser.fitted().sd["loser"]


def fit_table_term(term: Term, families: Sequence[Sequence[tuple[Floats, Floats]]]) -> Term:
    """To predict each row of a kernel from its others. Kernels are (points, roofline's errors)."""
    free, random, turns = FreeTerm(term), np.random.default_rng(0), cycle(families)

    def loss() -> Tensor:
        batch = []
        for kernels in islice(turns, BATCH):
            points, errors = kernels[random.integers(len(kernels))]
            rows = random.permutation(len(errors))[:KERNEL_ROWS]
            batch.append((points.T[rows], errors[rows]))
        points, errors = (torch.tensor(np.array(each)) for each in zip(*batch, strict=True))
        covariance, _ = free.covariance(points, KERNEL_ROWS)
        inverse = torch.linalg.inv(covariance + NOISE_SD**2 * torch.eye(KERNEL_ROWS))
        precision = inverse.diagonal(dim1=1, dim2=2)
        misses = (inverse @ errors[..., None])[..., 0] / precision
        return _surprisal(misses, 1 / precision).sum(1).mean()

    _descend([free], loss, TABLE_STEPS)
    return free.fitted()


def _race_loss(batch: Moment, covariance: Tensor, variance: Tensor, loser_sd: Tensor) -> Tensor:
    timed, untimed, leader = slice(TIMED), slice(TIMED, None), slice(TIMED - 1, TIMED)
    noise = LEAST_NOISE_SD**2 + (loser_sd * batch.gap) ** 2 + 1e4 * (1 - batch.is_used)
    factor = torch.linalg.cholesky(covariance[..., timed] + noise[:, timed].diag_embed())
    across = covariance[..., untimed] - covariance[..., leader]
    errors = (batch.truth - batch.mean)[:, timed, None]
    solved = torch.linalg.solve_triangular(factor, torch.cat([across, errors], 2), upper=False)
    explained, whitened = solved[..., :-1], solved[..., -1:]
    expected = batch.mean[:, untimed] - batch.mean[:, leader] + (explained * whitened).sum(1)
    apart = variance[:, untimed] + variance[:, leader] - 2 * covariance[:, -1, untimed]
    apart = (apart - explained.square().sum(1)).clamp(min=0) + 2 * LEAST_NOISE_SD**2
    behind = batch.truth[:, untimed] - batch.truth[:, leader]
    is_close, is_used = behind < CLOSE, batch.is_used[:, untimed]
    # The distribution function of Student's t with 4 degrees of freedom.
    x = (expected - CLOSE) / torch.sqrt(2 * apart + (expected - CLOSE) ** 2)
    far = -torch.log((1 + x) ** 2 * (2 - x) / 4 + 1e-9)
    losses = torch.where(is_close, _surprisal(behind - expected, apart), far) * is_used
    # Or the families with many near-ties would decide all.
    return (2.5 * losses.sum(1) / (2 + (is_close * is_used).sum(1)).sqrt()).mean()


def _surprisal(error: Tensor, variance: Tensor) -> Tensor:
    """Under Student's t with 4 degrees of freedom, up to a constant."""
    return variance.log() / 2 + 2.5 * torch.log1p(error**2 / (2 * variance))


def _scaled(points: Tensor, names: Mapping[str, float], values: Tensor) -> Tensor:
    rows, numbers = spread({name: number for number, name in enumerate(names)}, LAYOUT)
    return points[..., rows] * values[numbers[:, 0]]


def _descend(terms: Sequence[FreeTerm], loss: Callable[[], Tensor], steps: int) -> None:
    logs = [term.logs for term in terms]
    optimizer = torch.optim.Adam(logs)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, 2 * (1 - step / steps))
        optimizer.zero_grad()
        sum((term.penalty() for term in terms), loss()).backward()
        torch.nn.utils.clip_grad_norm_(logs, 3)
        optimizer.step()
