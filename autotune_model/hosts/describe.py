"""Turns a host's sweep into a problem and its candidates, knowing nothing of the op."""

import zlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple

import torch

from autotune_model.hosts.bench import COMPILE_S, SweepRun
from autotune_model.hosts.stepping_aside import FEW_TACTICS, is_raced
from autotune_model.hosts.sweep import DEFAULT_TACTIC, Gemm, Sweep, as_key
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.geometry import Geometry
from autotune_model.tactics.kernel_launch import Signature
from autotune_model.tactics.problem import Problem

# A capture takes its memory apart from eager launches'. Past this it could raise the peak.
MAX_RECAPTURE_TOKENS = 256
RECAPTURE_STEP = 8  # No library has tiles of fewer tokens.
SLOW_LAUNCHES = 2  # The first may only be loading the runner's library.
_UNKNOWN = Geometry()


class Field(NamedTuple):
    """A sweep's tactics by position, in the groups that are searched apart."""

    problem: Problem
    with_roofline: dict[int, Candidate]
    others: dict[int, Candidate]
    finalists: dict[int, Candidate]  # Always timed: a few, defaults, and kernels that change.


@dataclass
class LayerTactics:
    """What launching one layer's tactics has shown."""

    known: dict[Hashable, Candidate] = field(default_factory=dict)
    slow_launches: dict[str, int] = field(default_factory=dict)  # By backend.
    # Backends whose list means more than one thing.
    changing: set[str] = field(default_factory=set)
    recapture_tokens: int = 0
    winners_us: dict[int, float] = field(default_factory=dict)  # By tokens.

    def least_us(self, tokens: int) -> float:
        """More tokens take no less time."""
        return max((us for m, us in self.winners_us.items() if m <= tokens), default=0.0)


def problem_of(sweep: Sweep) -> Problem:
    tensors = [(i, each) for i, each in enumerate(sweep.inputs) if isinstance(each, torch.Tensor)]
    sizes = {(i, axis): size for i, each in tensors for axis, size in enumerate(each.shape)}
    ranks = {i: each.dim() for i, each in tensors}
    token_axis, *derived = (
        (i, axis % (ranks.get(i) or 1))
        for i, axis in (sweep.token_axis or next(iter(sizes), (0, 0)), *sweep.derived_axes)
    )
    tokens = sizes.pop(token_axis, 1)
    plain = [each for each in sweep.inputs if not isinstance(each, torch.Tensor)]
    options = repr(_stable([sweep.options(), plain])).encode()
    return Problem(
        max(tokens, 1),
        dtype="/".join(dict.fromkeys(dtype_name(each.dtype) for _, each in tensors)),
        op=sweep.op,
        form=(f"options {zlib.crc32(options):08x}",),
        sizes=tuple(
            (f"input{i}.{axis}", size)
            for (i, axis), size in sizes.items()
            if (i, axis) not in derived
        ),
    )


def _stable(value: object) -> object:
    """What is the same in every process, bucket and layer of one kind."""
    if isinstance(value, Mapping):
        return [(name, _stable(each)) for name, each in value.items()]
    if isinstance(value, list | tuple):
        return list(map(_stable, value))
    if isinstance(value, torch.Tensor):
        return value.dtype
    return (
        value if isinstance(value, int | float | str | Enum | torch.dtype) else type(value).__name__
    )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def field_of(run: SweepRun, problem: Problem, gemm: Gemm | None, layer: LayerTactics) -> Field:
    sweep = run.sweep
    decoded = dict(enumerate(gemm.candidates)) if gemm else {}
    with_roofline = {i: each for i, each in decoded.items() if each.geometry != _UNKNOWN}
    if sum(each.geometry.tile_n is not None for each in with_roofline.values()) <= FEW_TACTICS:
        with_roofline = {}
    keys = {
        position: (type(runner).__name__, as_key(tactic))
        for position, (runner, tactic) in enumerate(sweep.entries)
        if position not in with_roofline
    }
    runners, tactics = zip(*sweep.entries, strict=True)
    if run.has_short_timer and is_raced(tactics) and not any(map(sweep.has_pool, runners)):
        return Field(problem, with_roofline, {}, dict(_named(sweep, keys, decoded)))
    if new := {position: key for position, key in keys.items() if key not in layer.known}:
        for position, candidate in _described(run, dict(_named(sweep, new, decoded)), layer):
            layer.known[keys[position]] = candidate
    others = {position: layer.known[key] for position, key in keys.items() if key in layer.known}
    known = {position: each for position, each in others.items() if position not in new}
    is_due = layer.recapture_tokens <= problem.m <= MAX_RECAPTURE_TOKENS
    if known and is_due and run.has_short_timer:
        layer.recapture_tokens = RECAPTURE_STEP * problem.m
        _find_changing(run, known, layer)
    finalists = {
        position: each
        for position, each in others.items()
        if each.backend in layer.changing or each.sub_tactic == DEFAULT_TACTIC
    }
    for position, each in finalists.items():
        del others[position]
        finalists[position] = replace(each, kernels=())
    return Field(problem, with_roofline, others, finalists)


def _named(
    sweep: Sweep, keys: Mapping[int, tuple[str, Hashable]], decoded: Mapping[int, Candidate]
) -> Iterator[tuple[int, Candidate]]:
    parameters = sweep.parameters()
    for position, (backend, tactic) in keys.items():
        if position in decoded:
            yield position, decoded[position]
            continue
        family = backend
        match tactic:
            case (str(name), sub_tactic):  # A runner of several backends.
                backend, tactic = name, sub_tactic
        named = parameters.get(position, ())
        yield position, Candidate(backend, tactic, _UNKNOWN, family, sweep.version, None, named)


def _described(
    run: SweepRun, new: Mapping[int, Candidate], layer: LayerTactics
) -> Iterator[tuple[int, Candidate]]:
    """With a signature, or a compile key. A tactic that fails is tried again at the next bucket."""
    is_captured = run.has_short_timer
    for position, candidate in new.items():
        backend = candidate.backend
        if candidate.geometry.list_position is not None:
            layer.changing.add(backend)
        candidate = replace(candidate, geometry=_UNKNOWN)
        compile_key = f"{candidate.family} {backend} {candidate.sub_tactic!r}"
        if run.sweep.has_pool(run.sweep.entries[position].runner):
            yield position, replace(candidate, compile_key=compile_key)
        elif candidate.parameters or candidate.compile_key or backend in layer.changing:
            yield position, candidate
        elif not is_captured:  # Then nothing is launched but to time it.
            is_prebuilt = isinstance(candidate.sub_tactic, int)
            yield position, replace(candidate, compile_key=None if is_prebuilt else compile_key)
        elif layer.slow_launches.get(backend, 0) >= SLOW_LAUNCHES:
            yield position, replace(candidate, compile_key=compile_key)
        else:
            (first,) = run.first_launches([position], captures=True)
            if first.seconds > COMPILE_S:
                layer.slow_launches[backend] = layer.slow_launches.get(backend, 0) + 1
            if first.has_run:
                yield position, replace(candidate, kernels=first.kernels)


def _find_changing(run: SweepRun, known: Mapping[int, Candidate], layer: LayerTactics) -> None:
    """A library's ranked list names other kernels at other sizes. One of each backend tells."""
    sample = {each.backend: i for i, each in known.items() if each.kernels}
    positions = [i for backend, i in sample.items() if backend not in layer.changing]
    if not positions:
        return
    for position, first in zip(positions, run.first_launches(positions, True), strict=True):
        if first.kernels and _main_kernel(first.kernels) != _main_kernel(known[position].kernels):
            layer.changing.add(known[position].backend)


def _main_kernel(kernels: Signature) -> str:
    """Its helpers, such as routing, may well differ by size."""
    return max(kernels, key=lambda each: (each.shared_bytes, each.registers)).name
