"""What a timing and a compile must be expected to save, as shares of a problem's latency."""

import math
from typing import Literal, NamedTuple, get_args

import numpy as np

from autotune_model.cost_models.belief import Belief
from autotune_model.cost_models.prior import DOUBT

Effort = Literal["predict", "default", "thorough", "exhaustive"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)

TIMING_PRICE = 0.0007
COMPILE_PRICE = 0.002
# Once a warm-up has made its allowance of compiles, the next costs this much more.
SCARCE_COMPILE_PRICE = 0.01
MAX_COMPILE_PRICE = 0.05  # A larger saving is always worth a compile.
THOROUGH = 4.0  # Its allowances are this many times larger, and its prices smaller.
# Timings over the allowance raise their price, and timings saved lower it, within bounds.
TIMINGS_PER_E_FOLD = 5.0
MAX_FALL, MAX_RISE = 3.0, 2.0  # In e-folds.
# Errors this many times the usual variance mean that the model is wrong, and add allowance.
ALARMING_SCALE = 3.0


class _Allowance(NamedTuple):
    doubt: float
    timings: float  # For each problem.
    compiles: float  # For a model of MODEL_PROBLEMS problems.


_ALLOWANCES = np.array(
    [
        _Allowance(DOUBT["table"], 2.7, 17),
        _Allowance(DOUBT["other GPU"], 3.6, 20),
        _Allowance(DOUBT["roofline"], 7.3, 32),
    ]
)
MODEL_PROBLEMS = 64


class Prices:
    """Over a warm-up, prices drift so that timings go where they are worth the most."""

    def __init__(self, effort: Effort) -> None:
        self.problems = 0
        self.compiles = 0
        self._generosity = THOROUGH if effort == "thorough" else 1.0
        self._overspent_timings = 0.0

    @property
    def of_timing(self) -> float:
        drift = min(max(self._overspent_timings / TIMINGS_PER_E_FOLD, -MAX_FALL), MAX_RISE)
        return TIMING_PRICE * math.exp(drift) / self._generosity

    def of_compile(self, belief: Belief) -> float:
        # A long warm-up has more problems for each new kernel to serve.
        models = max(1.0, self.problems / MODEL_PROBLEMS)
        used = self.compiles / (self._allowance(belief).compiles * math.sqrt(models))
        price = min(COMPILE_PRICE + SCARCE_COMPILE_PRICE * used**4, MAX_COMPILE_PRICE)
        return price / self._generosity

    def close_problem(self, belief: Belief, timings: int) -> None:
        self.problems += 1
        allowed = min(self._allowance(belief).timings, len(belief.mean) / 2)
        self._overspent_timings += timings - allowed

    def _allowance(self, belief: Belief) -> _Allowance:
        doubt = float(belief.expectations.doubt.mean())
        doubts, timings, compiles = _ALLOWANCES.T
        factor = self._generosity * math.sqrt(max(1.0, belief.calibration.scale / ALARMING_SCALE))
        return _Allowance(
            doubt,
            factor * float(np.interp(doubt, doubts, timings)),
            factor * float(np.interp(doubt, doubts, compiles)),
        )
