"""Chooses the first timings of a layer that has thousands of configs."""

import math

import numpy as np

from autotune_model.cost_models.general.belief import WalkBelief
from autotune_model.cost_models.general.space import SpaceModel
from autotune_model.search.trial import Request, Trial

TIMINGS = 100  # A config that fails counts too.
RANDOM_TIMINGS = 12
ROUND = 4  # As many as hosts compile at once.
DISTANCE = 1.5  # Squared, between two typical configs. Large spaces are rugged.


class SpaceExplorer:
    def __init__(self, trial: Trial[WalkBelief], generosity: float) -> None:
        self._trial = trial
        self._model = SpaceModel(trial.candidates, DISTANCE)
        self._allowed = round(TIMINGS * generosity)

    def next_batch(self) -> list[Request]:
        trial = self._trial
        untimed, tried = trial.untimed, np.flatnonzero(~trial.is_untimed)
        if not self._model.has_traits:
            return [Request(number, "nothing is known of it") for number in untimed.tolist()]
        left = min(self._allowed - len(tried), len(untimed))
        if len(tried) < RANDOM_TIMINGS or not trial.timings:
            count = min(RANDOM_TIMINGS - len(tried) % RANDOM_TIMINGS, len(untimed))
            picks = np.random.default_rng(len(tried)).choice(untimed, count, replace=False)
        elif left > 0:
            latency_us = np.where(trial.is_working, trial.latency_us, math.inf)[tried]
            picks = np.array(self._model.likeliest(tried, latency_us, min(left, ROUND)))
        else:
            return []
        trial.compile_ahead(picks)
        return [Request(number, "to explore a large space") for number in picks.tolist()]
