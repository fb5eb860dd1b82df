"""Our quantise and decode kernels, bit for bit against plain torch on the CPU."""

import pytest
import torch

from autotune_model.runners import nvfp4
from autotune_model.runners.backends.decode import bind_decode
from autotune_model.runners.live_device import live_device
from autotune_model.runners.operands import OUTPUT_DTYPES
from autotune_model.runners.quantize import quantize_dynamic_on_gpu, quantize_on_gpu

pytestmark = pytest.mark.gpu


def assert_quantises_as_torch_does(x, scale):
    packed, scales = quantize_on_gpu(x.cuda(), scale.cuda())
    expected_packed, expected_scales = nvfp4.quantize(x, scale)
    assert torch.equal(packed.cpu(), expected_packed)
    assert torch.equal(scales.cpu(), expected_scales)


@pytest.mark.parametrize("dtype", OUTPUT_DTYPES.values(), ids=str)
@pytest.mark.parametrize(
    "shape", [(1, 16), (31, 464), (129, 3696), (512, 4096), (3, 5, 464), (2, 130, 1024)], ids=str
)
def test_quantising_matches_from_zero_blocks_to_saturation(shape, dtype):
    generator = torch.Generator().manual_seed(0)
    blocks = (*shape[:-1], shape[-1] // 16)
    sizes = 2.0 ** torch.randint(-20, 4, (*blocks, 1), generator=generator)
    x = (torch.randn(*blocks, 16, generator=generator) * sizes).flatten(-2).to(dtype)
    assert_quantises_as_torch_does(x, 4 * nvfp4.global_scale_of(x))


@pytest.mark.parametrize("dtype", OUTPUT_DTYPES.values(), ids=str)
@pytest.mark.parametrize("shape", [(1, 16), (3, 5, 464), (129, 3696), (1100, 4112)], ids=str)
@pytest.mark.parametrize("place", [0, 0.6, 1])
def test_a_dynamic_scale_finds_the_largest_element_wherever_it_is(shape, dtype, place):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    x.view(-1)[int(place * (x.numel() - 1))] = -37.5
    weight_global_scale = torch.tensor([123.4])
    got = quantize_dynamic_on_gpu(x.cuda(), weight_global_scale.cuda())
    for each, expected in zip(got, nvfp4.quantize_dynamic(x, weight_global_scale), strict=True):
        assert torch.equal(each.cpu(), expected)


def test_ties_round_to_even_under_every_scale():
    ties = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    scales = torch.arange(1, nvfp4.E4M3_NAN, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    assert_quantises_as_torch_does(scales[:, None] * torch.cat((ties, -ties)), torch.ones(1))


def test_neighbours_of_ties_and_infinity_round_as_torch_rounds_them():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    near = [ties.nextafter(torch.tensor(towards)) for towards in (0.0, 9.0)]
    blocks = [torch.cat((*near, torch.tensor([-0.0, largest]))) for largest in (6, -torch.inf)]
    assert_quantises_as_torch_does(torch.stack(blocks), torch.ones(1))


def test_a_nan_spoils_its_own_block_and_no_other():
    x = torch.ones(2, 64, dtype=torch.bfloat16, device="cuda")
    x[1, 20] = torch.nan
    decoded = nvfp4.dequantize(*quantize_on_gpu(x, torch.ones(1, device="cuda")))
    assert decoded.isnan().nonzero().tolist() == [[1, column] for column in range(16, 32)]


def test_the_last_rows_are_quantised_past_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 8 << 30:
        pytest.skip("needs 8 GiB of free GPU memory")
    x = torch.zeros(851456, 2688, dtype=torch.bfloat16, device="cuda")
    scale = nvfp4.global_scale_of(x[-128:].normal_())
    packed, scales = quantize_on_gpu(x, scale)
    expected_packed, expected_scales = nvfp4.quantize(x[-128:].cpu(), scale.cpu())
    assert torch.equal(packed[-128:].cpu(), expected_packed)
    assert torch.equal(scales[-len(expected_scales) :].cpu(), expected_scales)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_decoding_a_slab_is_exact_for_every_code_and_scale(dtype):
    rows, k = 259, 464
    generator = torch.Generator().manual_seed(0)
    packed = torch.randint(256, (rows, k // 2), generator=generator, dtype=torch.uint8)
    blocks = torch.arange(rows * k // 16).view(rows, -1) % nvfp4.E4M3_NAN
    scales = nvfp4.swizzle_scales(blocks.to(torch.uint8), nvfp4.E4M3_NAN)
    out = torch.empty(rows - 128, k, dtype=OUTPUT_DTYPES[dtype], device="cuda")
    bind_decode(live_device(0), dtype, k)(packed.cuda(), scales.cuda(), 128, len(out), out)
    assert torch.equal(out.cpu().float(), nvfp4.dequantize(packed, scales)[128:])
