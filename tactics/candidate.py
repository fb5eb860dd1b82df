"""A tactic, and what the search needs to know about it before it runs."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

from autotune_model.tactics.geometry import Geometry
from autotune_model.tactics.kernel_launch import Signature

# A Python literal: ``ast.literal_eval(repr(sub_tactic))`` gives it back.
SubTactic = Hashable
Tactic = tuple[str, SubTactic]

# "graph_cold" is a CUDA graph with the weights out of L2, as a model serves them.
TimingMode = Literal["graph_cold", "graph_warm", "eager"]


@dataclass(frozen=True, slots=True)
class Candidate:
    backend: str
    sub_tactic: SubTactic
    geometry: Geometry = field(default_factory=Geometry)
    # Whose kernels these are: our "cutlass" is not TensorRT-LLM's. Empty when unknown.
    family: str = ""
    # Changes when the family's speed does, which turns its older timings into a weak prior.
    version: str = ""
    # Candidates with equal keys share one compile. None when there is nothing to compile.
    compile_key: str | None = None
    # A config's named values, which are Python literals: (("BLOCK_M", 64), ("num_warps", 4)).
    parameters: tuple[tuple[str, Hashable], ...] = ()
    kernels: Signature = ()  # Empty where it cannot be captured, or has yet to be compiled.

    @property
    def tactic(self) -> Tactic:
        return (self.backend, self.sub_tactic)
