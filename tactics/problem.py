"""What is computed."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True, order=True)
class Problem:
    """An op at given sizes. Tactics compete within one problem.

    With ``n`` and ``k`` it is a GEMM, ``out[m, n] = alpha * act[m, k] @ weight[n, k].T``, and has
    a roofline. Any other op has only ``m`` and ``sizes``.
    """

    m: int  # Tokens: of one batch entry, or of all experts together.
    n: int = 0  # Output features.
    k: int = 0  # Input features, in elements.
    dtype: str = "nvfp4"  # Of the operands: "nvfp4", "w4a16_nvfp4" or "bfloat16".
    output_dtype: str = "bfloat16"
    op: str = "gemm"  # "grouped_gemm", or any name that a host or a user gives.
    groups: int = 1  # Batch entries of a "gemm", experts of a "grouped_gemm".
    form: tuple[str, ...] = ()  # Sorted options that change the work: "bias", "column_major".
    sizes: tuple[tuple[str, int], ...] = ()  # Any others, by name.

    @property
    def is_gemm(self) -> bool:
        return self.n > 0 and self.k > 0


def layer_of(problem: Problem) -> Problem:
    """What stays the same as the number of tokens changes."""
    return replace(problem, m=0)


def sizes_of(problem: Problem) -> str:
    gemm_sizes = (("N", problem.n), ("K", problem.k)) if problem.is_gemm else ()
    named = (("M", problem.m), *gemm_sizes, *problem.sizes)
    return ", ".join(f"{name}={size}" for name, size in named)
