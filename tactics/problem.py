"""What is computed."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True, order=True)
class Problem:
    """``out[m, n] = alpha * act[m, k] @ weight[n, k].T``. Tactics compete within one problem."""

    m: int  # Tokens: of one batch entry, or of all experts together.
    n: int  # Output features.
    k: int  # Input features, in elements.
    dtype: str = "nvfp4"  # Of the operands: "nvfp4", "w4a16_nvfp4" or "bfloat16".
    output_dtype: str = "bfloat16"
    op: str = "gemm"  # Or "grouped_gemm".
    groups: int = 1  # Batch entries of a "gemm", experts of a "grouped_gemm".
    form: tuple[str, ...] = ()  # Sorted options that change the work: "bias", "column_major".


def layer_of(problem: Problem) -> Problem:
    """What stays the same as the number of tokens changes."""
    return replace(problem, m=0)


def sizes_of(problem: Problem) -> str:
    return f"M={problem.m}, N={problem.n}, K={problem.k}"
