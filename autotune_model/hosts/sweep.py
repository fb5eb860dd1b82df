"""What a host is about to time: every tactic of one op at one bucket."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from autotune_model.hosts.answer import Entry
from autotune_model.tactics.candidate import Candidate, TimingMode
from autotune_model.tactics.problem import Problem

DEFAULT_TACTIC = -1


class Gemm(NamedTuple):
    """A sweep that a decoder or a runner can describe, with a candidate for each entry."""

    problem: Problem
    candidates: Sequence[Candidate]
    # Whether the kernels at a position are on disk. None where only trying them tells.
    is_prebuilt: Callable[[int], bool] | None = None


@dataclass(frozen=True)
class HostTimer:
    """How the host times a tactic, which is how we must."""

    time_ms: Callable[[Entry], float]
    is_graph: bool
    is_cold: bool
    warm_ups: int
    repeats: int
    delay_us: float
    is_plain: bool = True  # Events around the launches. We cannot stand in for any other kind.
    scope: Callable[[], AbstractContextManager[Any]] = nullcontext

    @property
    def mode(self) -> TimingMode:
        return ("graph_cold" if self.is_cold else "graph_warm") if self.is_graph else "eager"


@dataclass(frozen=True)
class Sweep:
    op: str
    entries: Sequence[Entry]
    inputs: Sequence[Any]
    token_axis: tuple[int, int] | None  # The input and dimension that the buckets run along.
    derived_axes: frozenset[tuple[int, int]]  # Others whose sizes follow from the tokens.
    options: Callable[[], object]  # Whatever else changes the work.
    version: str  # Of the host.
    timer: HostTimer
    launch: Callable[[Entry, int], object]  # Given which of the host's copies of the inputs to use.
    prepare: Callable[
        [Sequence[Entry], bool], None
    ]  # Before they run; and whether to compile them.
    has_pool: Callable[[Any], bool] = lambda runner: False  # So its tactics need compiling.
    gemm: Callable[[], Gemm | None] = lambda: None
    # Named parameters of the entries that have them, by position.
    parameters: Callable[[], Mapping[int, tuple[tuple[str, Hashable], ...]]] = dict
    compile_workers: int = 1
    is_compared: bool = False  # The winner's time will be set against other ranks' winners'.


def axes_of(config: Any) -> tuple[tuple[int, int] | None, frozenset[tuple[int, int]]]:
    """A tuning config's token axis and derived axes. FlashInfer's specs may name several each."""

    def named(spec: Any) -> list[tuple[int, int]]:
        if isinstance(spec.input_idx, int):
            return [(spec.input_idx, spec.dim_idx)]
        return list(zip(spec.input_idx, spec.dim_idx, strict=False))

    tokens = [axis for spec in config.dynamic_tensor_specs[:1] for axis in named(spec)]
    derived = [axis for spec in config.constraint_specs for axis in named(spec)]
    return next(iter(tokens), None), frozenset([*tokens[1:], *derived])


def as_key(tactic: object) -> Hashable:
    """Hosts allow any Python literal, and FlashInfer also its FFI arrays."""
    if isinstance(tactic, int | str | float | None):
        return tactic
    if isinstance(tactic, Sequence):
        return tuple(map(as_key, tactic))
    return repr(tactic)
