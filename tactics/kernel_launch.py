"""What a tactic launches, as a CUDA graph capture shows it."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class KernelLaunch:
    name: str  # Mangled. CUTLASS, cuBLASLt and trtllm-gen put tiles and stages in it.
    block: tuple[int, ...] = ()
    cluster: tuple[int, ...] = ()  # Zeros for none.
    shared_bytes: int = 0
    registers: int = 0
    # It follows the problem's sizes, so it is no part of which kernel this is.
    grid: tuple[int, ...] = field(default=(), compare=False)


# A tactic's kernels, in order. Unlike an index, it means the same in every version of a host.
Signature = tuple[KernelLaunch, ...]
