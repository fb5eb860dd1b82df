"""Tactics that crashed, hung or were wrong on this kind of GPU, until their kernels change."""

import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from autotune_model.files.atomic import append_lines
from autotune_model.tactics.candidate import Candidate, Tactic
from autotune_model.tactics.problem import Problem, layer_of

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_KEY_FIELDS = ("op", "backend", "sub_tactic", "version")

_Key = tuple[str, ...]


class Quarantine:
    """One JSON object a line in ``path``; with no path, nothing outlives the process."""

    def __init__(self, path: Path | None, device_name: str) -> None:
        self._path = path
        self._header = {"format": FORMAT_VERSION, "device": device_name}
        self._crashed: set[_Key] = set()
        self._wrong: defaultdict[str, set[_Key]] = defaultdict(set)  # By layer, as text.
        self._wrong_in_this_run: defaultdict[Problem, set[Tactic]] = defaultdict(set)
        if path is not None:
            self._read(path)

    def admitted(
        self, problem: Problem, candidates: Sequence[Candidate], *, is_checked: bool = False
    ) -> Sequence[Candidate]:
        """A caller that checks results may retry those that were wrong in an earlier run."""
        if wrong := self._wrong_in_this_run.get(layer_of(problem)):
            candidates = [each for each in candidates if each.tactic not in wrong]
        barred = self._crashed
        if self._wrong and not is_checked:
            barred = barred.union(self._wrong.get(_layer_text(problem), ()))
        if barred:
            candidates = [each for each in candidates if _key(problem, each) not in barred]
        return candidates

    def distrust(self, problem: Problem, candidate: Candidate) -> None:
        """Keep a tactic that gave a wrong answer from serving this layer unchecked."""
        self._wrong_in_this_run[layer_of(problem)].add(candidate.tactic)
        key, layer = _key(problem, candidate), _layer_text(problem)
        if key not in self._wrong[layer]:
            self._wrong[layer].add(key)
            self._save(key, layer=layer, reason=f"a wrong answer at M={problem.m}")

    def add(self, problem: Problem, candidate: Candidate, reason: str) -> None:
        self._crashed.add(key := _key(problem, candidate))
        logger.warning("%s. It will not be tried again.", reason)
        self._save(key, reason=reason)

    def _save(self, key: _Key, **details: str) -> None:
        if self._path is None:
            return
        record = {**self._header, **dict(zip(_KEY_FIELDS, key, strict=True)), **details}
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            append_lines(self._path, json.dumps(record).encode() + b"\n")
        except OSError as error:
            logger.warning("Could not note that in %s: %s", self._path, error)

    def _read(self, path: Path) -> None:
        try:
            lines = path.read_bytes().splitlines()
        except OSError:
            return
        for line in filter(None, lines):
            try:
                record = json.loads(line)
                if all(record[name] == value for name, value in self._header.items()):
                    keys = self._wrong[record["layer"]] if "layer" in record else self._crashed
                    keys.add(tuple(record[name] for name in _KEY_FIELDS))
            except (ValueError, KeyError, TypeError, RecursionError):
                logger.debug("Skipped a damaged line of %s", path)


def _key(problem: Problem, candidate: Candidate) -> _Key:
    return (problem.op, candidate.backend, repr(candidate.sub_tactic), candidate.version)


def _layer_text(problem: Problem) -> str:
    types = f"{problem.dtype}>{problem.output_dtype}"
    return f"{problem.groups}x{problem.n}x{problem.k} {types} {problem.form} {problem.sizes}"
