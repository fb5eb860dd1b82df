"""What a timing and a compile must be expected to save, as shares of a problem's latency."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np

from autotune_model.cost_models.arrays import Floats, Ints
from autotune_model.cost_models.learning.belief import Belief
from autotune_model.cost_models.learning.calibration import Calibration
from autotune_model.cost_models.learning.prior import DOUBT

Effort = Literal["predict", "default", "thorough", "exhaustive"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)

TIMING_PRICE = 0.0004
# Timings over the allowance raise their price, and timings saved lower it, within bounds.
# Counted in allowances, the debt of the first problems, which teach the most, is repaid slowly.
ALLOWANCES_PER_E_FOLD = 4.0
MAX_FALL, MAX_RISE = 3.0, 2.3  # In e-folds.
SCARCE_COMPILE_PRICE = 0.01  # Added once a warm-up has made its allowance of compiles.
MAX_COMPILE_PRICE = 0.05  # A larger saving is always worth a compile.
MODEL_PROBLEMS = 64
# What a kernel was expected to gain on earlier problems counts towards its compile, and fades.
FORGONE_FADING = 0.6
LEAST_COMPILE_SHARE = 0.2
# With this many timings stored by earlier warm-ups, this share of the allowance is saved.
SEASONED_TIMINGS, SEASONED_SAVING = 400, 0.3
THOROUGH = 4.0  # Its allowances are this many times larger, and its prices smaller.
# Errors of this many times the expected variance mean that the model is wrong: spend more.
ALARMING_SCALE = 3.0
ALARMING_NOISE_SD = 0.025
SMALL_TABLE_DOUBT = 0.22  # After a thousand rows.
MOST_OF_A_SWEEP = 2 / 3


class _Allowance(NamedTuple):
    timings: float  # For each problem.
    compiles: float  # For MODEL_PROBLEMS problems.
    compile_price: float  # Of the first. It is lower where a compile also teaches more.


_ALLOWANCES = {
    SMALL_TABLE_DOUBT: _Allowance(2.6, 23, 0.012),
    DOUBT["other GPU"]: _Allowance(3.6, 26, 0.008),
    DOUBT["roofline"]: _Allowance(7.2, 29, 0.0055),
}


class Prices:
    """Over a warm-up, prices drift so that timings go where they are worth the most."""

    def __init__(self, effort: Effort) -> None:
        self.problems = 0
        self.compiles = 0
        self._generosity = THOROUGH if effort == "thorough" else 1.0
        self._overspent_timings = 0.0
        self._forgone: dict[str | None, float] = {}  # By compile key.
        self._calibration: Calibration | None = None
        self._allowance = _ALLOWANCES[DOUBT["roofline"]]

    @property
    def of_timing(self) -> float:
        overspent = self._overspent_timings / self._allowance.timings
        drift = min(max(overspent / ALLOWANCES_PER_E_FOLD, -MAX_FALL), MAX_RISE)
        return TIMING_PRICE * math.exp(drift) / self._generosity

    @property
    def of_compile(self) -> float:
        # A long warm-up has more problems for each new kernel to serve.
        models = max(1.0, self.problems / MODEL_PROBLEMS)
        used = self.compiles / (self._allowance.compiles * math.sqrt(models))
        price = self._allowance.compile_price + SCARCE_COMPILE_PRICE * used**4
        return min(price, MAX_COMPILE_PRICE / self._generosity)

    def of_compiles(self, distinct: Sequence[str | None], number: Ints) -> Floats:
        """Of each tactic, given its key's number. A compile that serves several is worth more."""
        price = self.of_compile / np.sqrt(np.bincount(number))
        forgone = np.array([self._forgone.get(key, 0.0) for key in distinct])
        prices: Floats = np.maximum(price - forgone, LEAST_COMPILE_SHARE * price)[number]
        return prices

    def open_problem(self, belief: Belief) -> None:
        """The less is known of the likely winners, the more the problem is allowed."""
        if belief.calibration is not self._calibration:
            # The predictor has started over, so what was spent on its old view is forgiven.
            self._calibration, self._overspent_timings, self.compiles = belief.calibration, 0.0, 0
        contenders = np.exp(10 * (belief.mean.min() - belief.mean))
        doubt = np.average(belief.expectations.doubt, weights=contenders)
        timings, compiles, compile_price = (
            float(np.interp(doubt, list(_ALLOWANCES), column))
            for column in zip(*_ALLOWANCES.values(), strict=True)
        )
        factor = self._generosity * max(1.0, belief.calibration.scale / ALARMING_SCALE) ** 0.5
        experience = min(belief.calibration.stored_timings / SEASONED_TIMINGS, 1.0)
        timings *= 1 - SEASONED_SAVING * experience
        timings = min(timings, MOST_OF_A_SWEEP * len(belief.mean))
        timings *= max(1.0, belief.calibration.noise_sd / ALARMING_NOISE_SD)
        self._allowance = _Allowance(timings * factor, compiles * factor, compile_price / factor)

    def close_problem(self, timings: int, forgone: Mapping[str | None, float]) -> None:
        """``forgone`` is the gain that was expected of each kernel left uncompiled."""
        self._forgone = {
            key: FORGONE_FADING * self._forgone.get(key, 0.0) + forgone.get(key, 0.0)
            for key in {*self._forgone, *forgone}
        }
        self.problems += 1
        self._overspent_timings += timings - self._allowance.timings
