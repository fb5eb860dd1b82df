"""Chooses whole rounds of configs, where many compile at once and a timing costs little."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from autotune_model.cost_models.arrays import Bools, Floats, numbered
from autotune_model.cost_models.gemm.kernels import operands_of
from autotune_model.cost_models.gemm.parameters import named_geometry
from autotune_model.cost_models.general.belief import WalkBelief
from autotune_model.cost_models.general.space import SpaceModel
from autotune_model.cost_models.predictor import Predictor
from autotune_model.search.trial import Request, Trial
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.device import Device
from autotune_model.tactics.problem import Problem

# What a round's likeliest config must be expected to gain, as a share of the latency.
COMPILING_ROUND_PRICE = 0.005
COMPILED_PRICE = 0.0005
MAX_ROUNDS = 3  # That compile, for up to MANY_CONFIGS. Each doubling beyond earns two more.
MANY_CONFIGS = 256
# A pick cuts the hopes of configs that differ in one parameter by this share, in two by its square.
CROWDING = 0.4
OPTIMISM = 2.0  # Standard deviations, of a round's boldest pick.
SETTLED = 0.02  # A later size is done once a round gains less than this.
MAX_ACCUMULATORS = 128  # For each thread. Twice as many spill.
FIRST_ERROR = 0.1  # Of a roofline among the best configs, in log latency.
NEAR_TIE = 0.03
FINALISTS = 3


def varied_best(
    predictor: Predictor, problem: Problem, candidates: Sequence[Candidate], count: int
) -> list[int]:
    """The likeliest winners before any timing, and not too alike."""
    belief = predictor.belief(problem, candidates)
    hopes = _first_hopes(belief.cautious_mean, fitting(predictor.device, problem, candidates))
    return _varied(hopes, _codes(candidates), count)


def _first_hopes(log_us: Floats, fits: Bools | bool) -> Floats:
    """By prediction. Expected gains would favour the oddest configs, which are the least known."""
    fitting_us = np.where(fits, log_us, math.inf)
    hopes: Floats = np.exp((fitting_us.min() - fitting_us) / FIRST_ERROR)
    return hopes


def fitting(device: Device, problem: Problem, candidates: Sequence[Candidate]) -> Bools:
    """What a roofline assumes: tiles are pipelined, and fit shared memory and registers."""
    act_bytes, weight_bytes, _ = operands_of(problem)

    def fits(tile_m: int = 0, tile_n: int = 0, tile_k: int = 0, **others: int) -> bool:
        stage_bytes = tile_k * (tile_m * act_bytes + tile_n * weight_bytes)
        threads = 32 * others.get("warps", 8)
        is_held = device.sm_version >= 100 or tile_m * tile_n <= MAX_ACCUMULATORS * threads
        # Before Hopper, the stage that is being multiplied is in registers.
        stages = others.get("stages", 1) - (device.sm_version < 90)
        is_pipelined = others.get("stages") != 1
        return is_held and is_pipelined and stages * stage_bytes <= device.shared_bytes_per_sm

    found = np.array([fits(**named_geometry(each)) for each in candidates])
    return found if found.any() else ~found


class RoundPlanner:
    """For one problem. ``generosity`` divides the prices, and multiplies the rounds by its root."""

    def __init__(
        self, trial: Trial[Any], width: int, generosity: float, fits: Bools | bool
    ) -> None:
        self._fits = fits
        self._trial, self._width, self._generosity = trial, width, generosity
        self._codes = _codes(trial.candidates)
        doublings = max(math.log2(len(trial.candidates) / MANY_CONFIGS), 0)
        self._rounds_left = round((MAX_ROUNDS + 2 * doublings) * math.sqrt(generosity))
        is_general = isinstance(trial.belief, WalkBelief)
        self._space = SpaceModel(trial.candidates) if is_general else None
        self._best_us: list[float] = []  # After each round.
        self._has_repeated = False

    def next_batch(self, leader: int) -> list[Request]:
        trial = self._trial
        if len(trial.candidates) <= self._width:
            picks = trial.untimed.tolist()
        else:
            picks = self._explore(self._space, leader) if self._space else self._likeliest(leader)
        if picks:
            self._rounds_left -= bool(trial.needs_compile[picks].any() or self._space)
            trial.compile_ahead(np.array(picks))
            return [Request(number, "it is among the likeliest to win") for number in picks]
        return [Request(number, "to settle a tie") for number in self._ties()]

    def _likeliest(self, leader: int) -> list[int]:
        trial = self._trial
        if not trial.standings():
            hopes = _first_hopes(trial.belief.cautious_mean, self._fits)
            return _varied(np.where(trial.is_untimed, hopes, -1.0), self._codes, self._width)
        gains = np.where(trial.is_untimed, trial.belief.expected_gains(leader) * self._fits, -1.0)
        ready = np.where(trial.needs_compile, -1.0, gains)
        ready[ready < COMPILED_PRICE / self._generosity] = -1.0
        if ready.max() > 0:
            return _varied(ready, self._codes, self._width // 2)
        is_worth_it = self._rounds_left > 0 and (
            gains.max() > COMPILING_ROUND_PRICE / self._generosity
        )
        if is_worth_it:
            return _varied(gains, self._codes, self._width)
        return []

    def _explore(self, space: SpaceModel, leader: int) -> list[int]:
        """With no roofline, earlier sizes choose the first round, and its timings the others.

        Sizes come in any order, so earlier ones are not trusted to end the search.
        """
        trial = self._trial
        untimed, tried = trial.untimed, np.flatnonzero(~trial.is_untimed)
        if not space.has_traits:
            return list(untimed.tolist())
        if trial.belief.is_informed and not len(tried):
            hopes = trial.belief.expected_gains(leader) + COMPILED_PRICE
            hopes[leader] = math.inf
            return _varied(hopes * np.where(trial.needs_compile, 0.1, 1), self._codes, self._width)
        if not trial.standings():
            shuffled = np.random.default_rng(0).uniform(1, 1.1, len(trial.candidates))
            return _varied(np.where(trial.is_untimed, shuffled, -1.0), self._codes, self._width)
        latency_us = np.where(trial.is_working, trial.latency_us, math.inf)[tried]
        *earlier_us, best_us = self._best_us = [*self._best_us, latency_us.min()]
        has_settled = earlier_us and best_us > earlier_us[-1] * (1 - SETTLED / self._generosity)
        if self._rounds_left <= 0 or (trial.belief.is_informed and has_settled):
            return []
        mean, variance = space.predict(tried, latency_us)
        boldness = np.linspace(0, OPTIMISM / (1 + (self._rounds_left == 1)), self._width)
        places: list[int] = []
        for bound in (mean - boldness[:, None] * np.sqrt(variance))[: len(untimed), untimed]:
            bound[places] = math.inf
            places.append(int(bound.argmin()))
        return list(untimed[places].tolist())

    def _ties(self) -> list[int]:
        trial = self._trial
        if self._has_repeated:
            return []
        self._has_repeated = True
        best = sorted(trial.standings(), key=trial.latency_us.item)[:FINALISTS]
        tied = [i for i in best if trial.latency_us[i] < trial.latency_us[best[0]] * (1 + NEAR_TIE)]
        return tied if len(tied) > 1 else []


def _codes(candidates: Sequence[Candidate]) -> Floats:
    """[parameter, config]: equal values have equal codes."""
    configs = [{"": each.backend, **dict(each.parameters)} for each in candidates]
    names = sorted({name for config in configs for name in config})
    return np.array([numbered([each.get(name) for each in configs])[1] for name in names])


def _varied(hopes: Floats, codes: Floats, count: int) -> list[int]:
    """The most hopeful, each making those like it less so. A negative hope is never picked."""
    hopes, picks = hopes.copy(), []
    for _ in range(min(count, int((hopes >= 0).sum()))):
        picks.append(pick := int(hopes.argmax()))
        hopes[pick] = -1.0
        differences = np.maximum((codes != codes[:, pick, None]).sum(axis=0), 1)
        hopes *= 1 - CROWDING**differences
    return picks
