from autotune_model.tactics.problem import Problem

FORMS = [
    (),
    ("quantized",),
    ("swiglu",),
    ("geglu",),
    ("quantized", "swiglu"),
    ("geglu", "quantized"),
    ("geglu", "preactivation"),
    ("backward", "swiglu"),
    ("backward", "geglu"),
]


def grouped(experts, m, n, k, form=(), dtype="bfloat16"):
    return Problem(m, n, k, "nvfp4", dtype, "grouped_gemm", experts, tuple(sorted(form)))
