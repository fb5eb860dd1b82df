"""Geometry from a config's parameters, where they have the usual names."""

import re
from collections.abc import Hashable
from functools import cache

from autotune_model.tactics.candidate import Candidate

# Matched against a name in lower case, without its underscores.
_USUAL_NAMES = {
    **{f"tile_{axis}": rf"(b|block|tile)(size)?{axis}|{axis}(block|tile)(size)?" for axis in "mnk"},
    **{f"cluster_{axis}": rf"cluster(size)?{axis}" for axis in "mn"},
    "split_k": r"splitk|(num)?ksplits?",
    "stages": r"(num)?stages",
    "warps": r"(num)?warps",
    "group_m": r"group(size)?m",
}


def named_geometry(candidate: Candidate) -> dict[str, int]:
    return {
        field: value
        for name, value in candidate.parameters
        if (field := _field(name)) and type(value) is int
    }


def other_parameters(candidate: Candidate) -> list[tuple[str, Hashable]]:
    return [each for each in candidate.parameters if not _field(each[0])]


@cache
def _field(name: str) -> str | None:
    plain = name.lower().replace("_", "")
    return next((each for each, usual in _USUAL_NAMES.items() if re.fullmatch(usual, plain)), None)
