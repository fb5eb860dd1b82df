"""Tactics that crashed or hung on this kind of GPU, kept out until their kernels change."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

from autotune_model.files.atomic import append_lines
from autotune_model.tactics.candidate import Candidate, Tactic
from autotune_model.tactics.problem import Problem, layer_of

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_KEY_FIELDS = ("op", "backend", "sub_tactic", "version")


class Quarantine:
    """One JSON object a line in ``path``; with no path, nothing outlives the process."""

    def __init__(self, path: Path | None, device_name: str) -> None:
        self._path = path
        self._header = {"format": FORMAT_VERSION, "device": device_name}
        self._keys = set() if path is None else self._read(path)
        self._wrong: dict[Problem, set[Tactic]] = {}

    def admitted(self, problem: Problem, candidates: Sequence[Candidate]) -> Sequence[Candidate]:
        if wrong := self._wrong.get(layer_of(problem)):
            candidates = [each for each in candidates if each.tactic not in wrong]
        if self._keys:
            candidates = [each for each in candidates if _key(problem, each) not in self._keys]
        return candidates

    def distrust(self, problem: Problem, candidate: Candidate) -> None:
        """Keep a tactic that gave a wrong answer from this layer, for as long as this process."""
        self._wrong.setdefault(layer_of(problem), set()).add(candidate.tactic)

    def add(self, problem: Problem, candidate: Candidate, reason: str) -> None:
        key = _key(problem, candidate)
        self._keys.add(key)
        logger.warning("%s. It will not be tried again.", reason)
        if self._path is None:
            return
        record = {**self._header, **dict(zip(_KEY_FIELDS, key, strict=True)), "reason": reason}
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            append_lines(self._path, json.dumps(record).encode() + b"\n")
        except OSError as error:
            logger.warning("Could not note that in %s: %s", self._path, error)

    def _read(self, path: Path) -> set[tuple[str, ...]]:
        try:
            lines = path.read_bytes().splitlines()
        except OSError:
            return set()
        keys = set()
        for line in filter(None, lines):
            try:
                record = json.loads(line)
                if all(record[name] == value for name, value in self._header.items()):
                    keys.add(tuple(record[name] for name in _KEY_FIELDS))
            except (ValueError, KeyError, TypeError, RecursionError):
                logger.debug("Skipped a damaged line of %s", path)
        return keys


def _key(problem: Problem, candidate: Candidate) -> tuple[str, ...]:
    return (problem.op, candidate.backend, repr(candidate.sub_tactic), candidate.version)
