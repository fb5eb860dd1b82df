"""What a timing and a compile must be expected to save, as shares of a problem's latency."""

import math
from typing import Literal, NamedTuple, get_args

import numpy as np

from autotune_model.cost_models.arrays import Floats, Ints
from autotune_model.cost_models.learning.belief import Belief
from autotune_model.cost_models.learning.calibration import Calibration
from autotune_model.cost_models.learning.table_sources import RESIDUAL

Effort = Literal["predict", "default", "thorough", "exhaustive"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)

TIMING_PRICE = 0.0004
# Timings over the allowance raise their price, and timings saved lower it, within bounds.
# Counted in allowances, the debt of the first problems, which teach the most, is repaid slowly.
ALLOWANCES_PER_E_FOLD = 3.0
MAX_FALL, MAX_RISE = 3.0, 4.0  # In e-folds.
# The same goes for compiles, which come mostly with a model's first layer.
PACE_EXPONENT = 0.45
SHARING_EXPONENT = 0.3  # On the count of tactics that one compile serves.
MAX_COMPILE_FALL = 1.0  # In e-folds, with nothing compiled.
MAX_COMPILE_PRICE = 0.05  # A larger saving is always worth a compile.
MODEL_PROBLEMS = 56
TYPICAL_TACTICS, TACTICS_EXPONENT = 100, 0.2  # More tactics are allowed more compiles.
# With this many timings stored by earlier warm-ups, this share of the allowance is saved.
AMPLE_STORED_TIMINGS, STORED_SAVING = 400, 0.3
THOROUGH = 4.0  # Its allowances are this many times larger, and its prices smaller.
# Errors of this many times the expected variance mean that the model is wrong: spend more.
ALARMING_SCALE = 3.0
ALARMING_NOISE_SD = 0.025
SMALL_TABLE_RESIDUAL = 0.22  # After a thousand rows.
MOST_OF_A_SWEEP = 2 / 3


class _Allowance(NamedTuple):
    timings: float  # For each problem.
    compiles: float  # For MODEL_PROBLEMS problems.
    compile_price: float  # When on pace. It is lower where a compile also teaches more.


_ALLOWANCES = {
    SMALL_TABLE_RESIDUAL: _Allowance(2.6, 13, 0.018),
    RESIDUAL["other GPU"]: _Allowance(3.5, 16, 0.015),
    RESIDUAL["roofline"]: _Allowance(7.1, 27, 0.0078),
}


class Prices:
    """Over a warm-up, prices drift so that timings go where they are worth the most."""

    def __init__(self, effort: Effort) -> None:
        self.problems = 0
        self.compiles = 0
        self.residual = RESIDUAL["roofline"]  # Of the open problem's likely winners.
        self._generosity = THOROUGH if effort == "thorough" else 1.0
        self._overspent_timings = 0.0
        self._calibration: Calibration | None = None
        self._allowance = _ALLOWANCES[RESIDUAL["roofline"]]

    @property
    def of_timing(self) -> float:
        overspent = self._overspent_timings / self._allowance.timings
        drift = min(max(overspent / ALLOWANCES_PER_E_FOLD, -MAX_FALL), MAX_RISE)
        return TIMING_PRICE * math.exp(drift) / self._generosity

    @property
    def of_compile(self) -> float:
        allowed = self._allowance.compiles
        pace = allowed * ((self.problems + 1) / MODEL_PROBLEMS) ** PACE_EXPONENT
        ahead = self.compiles - pace
        drift = min(ahead / allowed, 9) if ahead > 0 else MAX_COMPILE_FALL * ahead / pace
        price = self._allowance.compile_price * math.exp(drift)
        return min(price, MAX_COMPILE_PRICE) / self._generosity

    def of_compiles(self, number: Ints) -> Floats:
        """Of each tactic, given its key's number. A compile that serves several is worth more."""
        prices: Floats = (self.of_compile / np.bincount(number) ** SHARING_EXPONENT)[number]
        return prices

    def open_problem(self, belief: Belief) -> None:
        """The less is known of the likely winners, the more the problem is allowed."""
        if belief.calibration is not self._calibration:
            # The predictor has started over, so what was spent on its old view is forgiven.
            self._calibration, self._overspent_timings, self.compiles = belief.calibration, 0.0, 0
        contenders = np.exp(10 * (belief.mean.min() - belief.mean))
        self.residual = float(contenders @ belief.expectations.residual / contenders.sum())
        timings, compiles, compile_price = (
            float(np.interp(self.residual, list(_ALLOWANCES), column))
            for column in zip(*_ALLOWANCES.values(), strict=True)
        )
        factor = self._generosity * max(1.0, belief.calibration.scale / ALARMING_SCALE) ** 0.5
        experience = min(belief.calibration.stored_timings / AMPLE_STORED_TIMINGS, 1.0)
        timings *= 1 - STORED_SAVING * experience
        timings = min(timings, MOST_OF_A_SWEEP * len(belief.mean))
        timings *= max(1.0, belief.calibration.noise_sd / ALARMING_NOISE_SD)
        breadth = (len(belief.mean) / TYPICAL_TACTICS) ** TACTICS_EXPONENT
        compiles, compile_price = compiles * breadth, compile_price / breadth
        self._allowance = _Allowance(timings * factor, compiles * factor, compile_price / factor)

    def close_problem(self, timings: float) -> None:
        self.problems += 1
        self._overspent_timings += timings - self._allowance.timings
