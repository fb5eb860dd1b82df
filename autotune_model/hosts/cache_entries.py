"""The picks in a host's own cache file, in the form that the cache commands show and compare."""

from collections.abc import Sequence
from dataclasses import dataclass

from autotune_model.store.winner_file import Entry, Winner
from autotune_model.tactics.candidate import Tactic
from autotune_model.tactics.problem import Problem

Shapes = tuple[tuple[int, ...], ...]  # Of the op's inputs. -1 follows from the others.

INPUTS_NAMED = 2  # The activation and the weight, in nearly every op.


@dataclass(frozen=True, slots=True)
class HostPick:
    op: str
    shapes: Shapes
    gemm: Problem | None  # Where the op is an NVFP4 GEMM that we can read.
    settings: str  # The rest of the host's key.
    section: str  # "shared" or "rank_3". Empty in a file that serves every rank.
    tactic: Tactic
    latency_us: float | None

    @property
    def m(self) -> int:
        return max(self.shapes[0][0], 0) if self.shapes and self.shapes[0] else 0

    @property
    def problem(self) -> Problem:
        form = (self.section,) if self.section else ()
        if gemm := self.gemm:
            return Problem(gemm.m, gemm.n, gemm.k, "", "", self.op, gemm.groups, form)
        # An input's first size may be the token count, so the others name the layer.
        sizes = tuple(
            (f"in{index}.{axis}", size)
            for index, shape in enumerate(self.shapes[:INPUTS_NAMED])
            for axis, size in enumerate(shape)
            if axis and size > 0
        )
        return Problem(self.m, 0, 0, "", "", self.op, form=form, sizes=sizes)


@dataclass(frozen=True, slots=True)
class HostCache:
    host: str
    version: str
    device_name: str
    picks: Sequence[HostPick]
    unreadable: Sequence[str]  # Where each damaged entry is.

    def entries(self, saved_at_s: float) -> list[Entry]:
        return [
            Entry(
                Winner(pick.problem, (), pick.tactic, pick.latency_us, effort=""),
                self.device_name,
                self.host,
                ((pick.tactic[0], self.version),),
                saved_at_s,
                f"{pick.shapes} {pick.settings}",
            )
            for pick in self.picks
        ]


def checked_shapes(shapes: Sequence[Sequence[object]]) -> Shapes:
    """Raises TypeError for anything else."""
    checked = tuple(
        tuple(size for size in each if type(size) is int and abs(size) < 2**63) for each in shapes
    )
    if list(map(len, checked)) != list(map(len, shapes)):
        raise TypeError("not a list of shapes")
    return checked
