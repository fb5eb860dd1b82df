"""Problems and tactics as the commands show them."""

from autotune_model.tactics.candidate import Tactic
from autotune_model.tactics.problem import Problem


def kind_of(problem: Problem) -> str:
    """All but M, N and K: "grouped_gemm x128 nvfp4>bfloat16 swiglu", "rms_norm hidden=4096"."""
    words = [problem.op]
    if problem.groups > 1:
        words.append(f"x{problem.groups}")
    if problem.dtype:
        is_one_type = not problem.is_gemm or problem.output_dtype in ("", problem.dtype)
        words.append(problem.dtype if is_one_type else f"{problem.dtype}>{problem.output_dtype}")
    if problem.sizes:
        words += [f"{name}={size}" for name, size in problem.sizes]
    return " ".join([*words, *problem.form])


def layer_label(problem: Problem) -> str:
    sizes = f" N={problem.n} K={problem.k}" if problem.is_gemm else ""
    return kind_of(problem) + sizes


def tactic_label(tactic: Tactic) -> str:
    return f"{tactic[0]} {tactic[1]!r}"
