"""Where it is computed."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Device:
    """The facts about a GPU that decide which kernels run on it, and how fast."""

    name: str  # As the driver reports it.
    sm_version: int  # 90 for Hopper, 100 for B200.
    sm_count: int
    l2_bytes: int
    shared_bytes_per_sm: int
    memory_bytes_per_s: float  # Datasheet peak.
    fp16_flops: float  # Dense tensor-core peak, the same for bf16.
    fp4_flops: float | None = None  # None without FP4 tensor cores.

    @property
    def arch(self) -> str:
        """The compiler's name for this GPU, with its architecture-specific instructions."""
        return f"sm_{self.sm_version}a" if self.sm_version >= 90 else f"sm_{self.sm_version}"
