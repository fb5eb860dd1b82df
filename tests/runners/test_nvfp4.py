import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autotune_model.runners import nvfp4
from autotune_model.tactics.problem import Problem


def e4m3_value(bits):
    exponent, mantissa = divmod(bits, 8)
    return math.ldexp(mantissa, -9) if exponent == 0 else math.ldexp(8 + mantissa, exponent - 10)


@pytest.mark.parametrize(("rows", "k"), [(1, 16), (129, 464), (256, 1024)])
def test_bytes_and_values_are_those_of_compressed_tensors(rows, k):
    from tests.runners.third_party_nvfp4 import compress

    x = torch.randn(rows, k, generator=torch.Generator().manual_seed(k))
    x *= torch.logspace(-3, 1, rows)[:, None]
    theirs, their_values = compress(x)
    factor = nvfp4.global_scale_of(x)
    torch.testing.assert_close(factor, theirs["weight_global_scale"])
    packed, scales = nvfp4.quantize(x, factor)
    assert torch.equal(scales, nvfp4.swizzle_scales(theirs["weight_scale"]))
    assert torch.equal(packed, theirs["weight_packed"])
    torch.testing.assert_close(nvfp4.dequantize(packed, scales) / factor, their_values)


@given(batch=st.integers(1, 2), rows=st.integers(0, 300), blocks=st.integers(1, 10))
def test_scales_lie_at_tensorrt_llms_offsets(batch, rows, blocks):
    generator = torch.Generator().manual_seed(0)
    scales = torch.randint(127, (batch, rows, blocks), generator=generator, dtype=torch.uint8)
    swizzled = nvfp4.swizzle_scales(scales, padding=nvfp4.E4M3_NAN)
    r, c = torch.meshgrid(torch.arange(rows), torch.arange(blocks), indexing="ij")
    tiles = math.ceil(blocks / 4)
    offsets = ((r // 128) * tiles + c // 4) * 512 + (r % 32) * 16 + ((r % 128) // 32) * 4 + c % 4
    entries = swizzled.view(batch, nvfp4.scale_bytes(rows, 16 * blocks))
    assert torch.equal(entries[:, offsets], scales)
    assert (swizzled != nvfp4.E4M3_NAN).sum() == scales.numel()
    assert torch.equal(nvfp4.unswizzle_scales(swizzled, rows, 16 * blocks, (batch,)), scales)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_every_code_times_every_scale_decodes_exactly(dtype):
    every_code = torch.tensor([code | (code + 1) << 4 for code in range(0, 16, 2)])
    scales = nvfp4.swizzle_scales(torch.arange(127, dtype=torch.uint8)[:, None], nvfp4.E4M3_NAN)
    decoded = nvfp4.dequantize(every_code.byte().expand(127, 8), scales, dtype)
    values = [sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
    assert decoded.tolist() == [[v * e4m3_value(bits) for v in values] for bits in range(127)]


def test_ties_go_to_the_even_code():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0])
    rounded = torch.tensor([0.0, 1.0, 1.0, 2.0, 2.0, 4.0, 4.0, 6.0])
    decoded = nvfp4.dequantize(*nvfp4.quantize(torch.cat([ties, -ties])[None], 1.0))
    assert torch.equal(decoded[0], torch.cat([rounded, -rounded]))


def test_large_values_saturate_and_tiny_blocks_become_zero():
    x = torch.tensor([1e9, -torch.inf, 1e-9, 0.0])[:, None].expand(4, 16)
    assert nvfp4.dequantize(*nvfp4.quantize(x, 1.0))[:, 0].tolist() == [2688, -2688, 0, 0]


def test_the_reference_is_the_sum_that_defines_the_gemm():
    operands = nvfp4.random_operands(Problem(2, 3, 48, form=("bias",)), "cpu")
    act, weight = (nvfp4.dequantize(operands[i], operands[i + 2]).tolist() for i in (0, 1))
    expected = [
        [
            operands.alpha.item() * math.fsum(map(float.__mul__, token, feature)) + bias
            for feature, bias in zip(weight, operands.bias.tolist(), strict=True)
        ]
        for token in act
    ]
    assert nvfp4.reference_gemm(*operands[:5], torch.float64, operands.bias).tolist() == expected


def test_random_operands_repeat_and_leave_the_global_generator_alone():
    state, problem = torch.get_rng_state(), Problem(5, 6, 32, form=("bias",))
    first, again, other = (nvfp4.random_operands(problem, "cpu", seed) for seed in (1, 1, 2))
    assert all(map(torch.equal, first, again))
    assert not torch.equal(first.weight, other.weight)
    assert torch.equal(state, torch.get_rng_state())
