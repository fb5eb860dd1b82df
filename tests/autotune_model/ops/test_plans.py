"""What the ops' shared fast path must not let through."""

import pytest
import torch

from autotune_model import ops
from autotune_model.runners import nvfp4
from autotune_model.runners.grouped.check import random_grouped_operands
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.problem import Problem
from tests.grouped_problems import grouped

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cache_dir")]


def calls():
    """Each op with arguments that it takes, of which the weight is the second."""
    dense = nvfp4.random_operands(Problem(4, 128, 256), "cuda")
    experts = random_grouped_operands(grouped(2, 4, 128, 256), "cuda")
    x = torch.randn(4, 256, device="cuda", dtype=torch.bfloat16)
    yield ops.nvfp4_gemm, [*dense[:5], torch.bfloat16]
    yield ops.nvfp4_grouped_gemm, [*experts[:7], torch.bfloat16]
    yield ops.w4a16_gemm, [x, dense.weight, *dense[3:5]]
    yield ops.w4a8_gemm, [x, dense.weight, *dense[3:5]]
    yield ops.w4a16_grouped_gemm, [x, experts.weight, *experts[3:6]]


def test_a_misaligned_weight_from_dlpack_is_refused_even_after_an_aligned_one():
    for op, arguments in calls():
        op(*arguments)
        weight = arguments[1]
        shifted = torch.from_dlpack(weight.new_empty(weight.numel() + 4)[4:].view_as(weight))
        assert (shifted.storage_offset(), shifted.data_ptr() % 16) == (0, 4)
        with pytest.raises(InputError, match="weight must start on a 16-byte boundary"):
            op(arguments[0], shifted, *arguments[2:])
    torch.cuda.synchronize()
