from contextlib import contextmanager

from torch.utils._python_dispatch import TorchDispatchMode

from autotune_model import ops
from autotune_model.runners.grouped.operands import GroupedOperands, grouped_problem_of
from autotune_model.runners.operands import problem_of, w4a16_problem_of


def _grouped(act, weight, scale, alpha, offsets, prob=None, bias=None, tokens=None, glu=None):
    operands = GroupedOperands(act, weight, None, scale, alpha, offsets, prob, None, bias, tokens)
    return grouped_problem_of(operands, act.dtype, glu)


_PROBLEM_OF = {
    ops.w4a16_gemm: lambda *a: w4a16_problem_of(*(*a, None)[:5]),
    ops.nvfp4_gemm: lambda *a: problem_of(*a[:6], *a[7:]),
    ops.w4a16_grouped_gemm: _grouped,
}


@contextmanager
def gemm_calls():
    """Lists the problem of each call, as a GPU's dispatcher would see it."""
    problems = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op in _PROBLEM_OF:
                problems.append(_PROBLEM_OF[op](*args))
            return op(*args, **kwargs or {})

    with Recorder():
        yield problems
