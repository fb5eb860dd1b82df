"""Decides which tactic serves a problem on one GPU. It times nothing."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import torch

from autotune_model.cost_models.predictor import Predictor
from autotune_model.runners import first_use
from autotune_model.runners.base import AnyLaunch, UnsupportedError
from autotune_model.runners.live_device import live_device
from autotune_model.runners.unified import UnifiedRunner, backend_runner
from autotune_model.search.between_buckets import choose_between_buckets
from autotune_model.store.gpu_store import Store
from autotune_model.store.winners import Winner
from autotune_model.tactics import settings
from autotune_model.tactics.candidate import Candidate, Tactic
from autotune_model.tactics.errors import TacticFailedError
from autotune_model.tactics.problem import Problem, layer_of, sizes_of

logger = logging.getLogger(__name__)


class CacheMissError(RuntimeError):
    """In strict mode, a GEMM that no warm-up covered."""


class Dispatcher:
    """Use it with its GPU current."""

    def __init__(self, gpu: torch.device, allowed_backends: str | None) -> None:
        self.gpu = gpu
        self.device = live_device(gpu.index)
        self.runner = UnifiedRunner(allowed_backends=allowed_backends)
        self.store = Store(self.runner.setup(self.device))
        self.misses: set[Problem] = set()
        self._ready_layers: set[Problem] = set()
        self._warned_layers: set[Problem] = set()

    def choose(self, problem: Problem) -> tuple[Tactic, AnyLaunch]:
        is_capturing = torch.cuda.is_current_stream_capturing()
        winners = self.store.winners_of(problem)
        if winners and layer_of(problem) not in self._ready_layers and not is_capturing:
            self.ready(list(winners.values()))
            # The first choice between buckets reads and fits the tables: not in some later request.
            next(self._from_other_buckets(problem, winners, is_capturing), None)
            self._ready_layers.add(layer_of(problem))
        reasons = []
        for tactic in self._preferences(problem, winners, is_capturing):
            try:
                return tactic, self.runner.bind(problem, self.device, tactic)
            except (UnsupportedError, TacticFailedError) as error:
                logger.debug("%s cannot serve %s: %s", tactic, sizes_of(problem), error)
                reasons.append(str(error))
        cause = reasons[0] if reasons else "all of them have crashed or given a wrong answer"
        raise TacticFailedError(f"No tactic works for {sizes_of(problem)}: {cause}")

    def ready(self, winners: Sequence[Winner]) -> None:
        """Compile, load and if need be check these winners now, so that no request has to."""
        distinct = {(layer_of(each.problem), each.tactic): each for each in winners}.values()
        for winner in distinct:
            self.runner.compile_ahead(winner.problem, self.device, winner.tactic)
        for winner in distinct:
            try:
                self.runner.bind(winner.problem, self.device, winner.tactic)
            except (UnsupportedError, TacticFailedError) as error:
                logger.warning("A saved winner, %s, no longer runs: %s", winner.tactic, error)

    @cached_property
    def _predictor(self) -> Predictor:
        # It learns nothing from this machine, so every process with these winners chooses alike.
        return Predictor.with_tables(self.device, self.store.setup.timing_mode)

    def _preferences(
        self, problem: Problem, winners: Mapping[int, Winner], is_capturing: bool
    ) -> Iterator[Tactic]:
        """Lazily, since the first nearly always binds."""
        exact = winners.get(problem.m)
        if exact is not None and (not is_capturing or self._is_checked(problem, exact.tactic)):
            yield exact.tactic
            self._note_miss(problem, f"its saved winner, {exact.tactic}, no longer runs")
        elif not winners:
            self._note_miss(problem, self.store.why_missing(problem) or "never tuned")
        elif min(winners) <= problem.m <= max(winners):
            yield from self._from_other_buckets(problem, winners, is_capturing)
        else:
            self._note_miss(problem, f"the layer was tuned for M={min(winners)} to {max(winners)}")
        yield from self._predicted(problem, is_capturing)

    def _from_other_buckets(
        self, problem: Problem, winners: Mapping[int, Winner], is_capturing: bool
    ) -> Iterator[Tactic]:
        """The layer's winners, which are loaded and checked, from the best predicted at this M."""
        tuned_at = {m: (winner.tactic, winner.latency_us) for m, winner in sorted(winners.items())}
        remaining = [
            candidate
            for candidate in self.store.quarantine.admitted(problem, self._listed(problem, winners))
            if not is_capturing or self._is_checked(problem, candidate.tactic)
        ]
        while remaining:
            chosen = choose_between_buckets(self._predictor, problem, remaining, tuned_at)
            remaining.remove(chosen)
            yield chosen.tactic

    def _listed(self, problem: Problem, winners: Mapping[int, Winner]) -> list[Candidate]:
        """The winners that their runners offer at this M. Tables say nothing of others there."""
        tactics = {winner.tactic for winner in winners.values()}
        listed: list[Candidate] = []
        # Only the winners' backends, as a request is waiting.
        for backend in sorted({backend for backend, _ in tactics}):
            with suppress(UnsupportedError):
                listed += backend_runner(backend).candidates(problem, self.device)
        return [candidate for candidate in listed if candidate.tactic in tactics]

    def _predicted(self, problem: Problem, is_capturing: bool) -> Iterator[Tactic]:
        """The compiled tactics, best first, and then those that need compiling."""
        listed = self.runner.candidates(problem, self.device)
        candidates = self.store.quarantine.admitted(problem, listed)
        if is_capturing:
            # With none checked yet, binding any of them raises, and says how to warm up.
            checked = [each for each in candidates if self._is_checked(problem, each.tactic)]
            candidates = checked or candidates
        ranked = self._predictor.rank(problem, candidates) if candidates else []
        for compiled in (True, False):
            for candidate in ranked:
                if self.runner.is_compiled(problem, self.device, candidate.tactic) == compiled:
                    yield candidate.tactic

    def _is_checked(self, problem: Problem, tactic: Tactic) -> bool:
        return first_use.is_verified(problem, self.device, tactic)

    def _note_miss(self, problem: Problem, reason: str) -> None:
        self.misses.add(problem)
        message = f"No tuned tactic for {sizes_of(problem)} ({reason})"
        if settings.strict():
            raise CacheMissError(f"{message}, and AUTOTUNE_MODEL_STRICT is set")
        if layer_of(problem) not in self._warned_layers:
            self._warned_layers.add(layer_of(problem))
            logger.warning("%s: using a prediction. Run under autotune() to tune it.", message)
