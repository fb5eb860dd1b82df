"""What is known about one GPU from earlier runs: winners, timings, and tactics that crashed."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

from autotune_model.store.quarantine import Quarantine
from autotune_model.store.winners import Winner, WinnerCache
from autotune_model.tactics import settings
from autotune_model.tactics.problem import Problem, layer_of
from autotune_model.tactics.setup import Setup

logger = logging.getLogger(__name__)


class Store:
    """The user's cache folder, as it applies to one GPU. Only timed winners are ever saved."""

    def __init__(self, setup: Setup, *, on_disk: bool = True) -> None:
        self.setup = setup
        self.on_disk = on_disk
        self.quarantine = Quarantine(quarantine_path() if on_disk else None, setup.device.name)
        self._by_layer: defaultdict[Problem, dict[int, Winner]] = defaultdict(dict)
        self._miss_reasons: dict[Problem, str] = {}
        self.cache = WinnerCache(
            settings.winners_dir(), setup.device.name, setup.timing_mode, setup.versions
        )
        self.load()

    def winners_of(self, problem: Problem) -> Mapping[int, Winner]:
        """Those of the problem's layer, by M."""
        return self._by_layer.get(layer_of(problem), {})

    def winners(self) -> list[Winner]:
        return [winner for layer in self._by_layer.values() for winner in layer.values()]

    def why_missing(self, problem: Problem) -> str | None:
        """Why the saved winners of the problem's layer do not apply, if there are any."""
        return self._miss_reasons.get(layer_of(problem))

    def add(self, winner: Winner) -> None:
        self._by_layer[layer_of(winner.problem)][winner.problem.m] = winner
        if self.on_disk and winner.latency_us is not None:
            self.cache.save(winner)

    def load(self) -> None:
        """Take in what has been saved since, by any process."""
        if not self.on_disk:
            return
        loaded = self.cache.load()
        for winner in loaded.winners:
            if winner.allowed_backends == self.setup.allowed_backends:
                self._by_layer[layer_of(winner.problem)][winner.problem.m] = winner
            else:
                reason = f"tuned among {', '.join(winner.allowed_backends)}"
                self._miss_reasons[layer_of(winner.problem)] = reason
        for miss in loaded.misses:
            if miss.problem is not None:
                self._miss_reasons[layer_of(miss.problem)] = miss.reason
        unreadable = Counter(miss.reason for miss in loaded.misses if miss.problem is None)
        if unreadable:
            first = next(iter(unreadable))
            logger.warning("Skipped %d saved winners: %s", unreadable.total(), first)


def quarantine_path() -> Path:
    return settings.cache_dir() / "quarantine.jsonl"
