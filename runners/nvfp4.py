"""The NVFP4 format in TensorRT-LLM's layout, in plain torch on any device.

Two E2M1 codes share a byte, the even element in the low nibble. Each 16 elements along K share
an E4M3 scale, and scales are stored in tiles of 128 rows by 4 blocks. Leading dimensions are
batch entries, whose scales lie one entry after another.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from autotune_model.tactics.problem import Problem

BLOCK = 16  # Elements that share a scale.
TILE_ROWS = 128
TILE_BLOCKS = 4
E2M1_MAX = 6.0
E4M3_MAX = 448.0
E4M3_NAN = 0x7F
FP8_SHORTFALL = 8.0  # Values decoded to E4M3 are this much too small, so that the largest fits.
# The ``Problem.dtype`` of NVFP4 weights with activations that are in the output's 16-bit dtype.
W4A16 = "w4a16_nvfp4"


class Operands(NamedTuple):
    """The inputs of one GEMM, in the order that a launch takes them."""

    act: Tensor
    weight: Tensor
    act_sf: Tensor | None  # None if the activation is in 16 bits.
    weight_scale: Tensor
    alpha: Tensor
    bias: Tensor | None = None


def scale_bytes(rows: int, k: int) -> int:
    """The size of the swizzled scales of a [rows, k] matrix, padding included."""
    row_tiles, block_tiles = _tile_counts(rows, k // BLOCK)
    return row_tiles * block_tiles * TILE_ROWS * TILE_BLOCKS


def swizzle_scales(scales: Tensor, padding: int = 0) -> Tensor:
    """Row-major E4M3 scales [..., rows, K/16] to the flat bytes that the GEMM takes."""
    rows, blocks = scales.shape[-2:]
    row_tiles, block_tiles = _tile_counts(rows, blocks)
    # Not torch's pad, which in 2.9 refuses a matrix with no rows.
    padded_shape = (*scales.shape[:-2], row_tiles * TILE_ROWS, block_tiles * TILE_BLOCKS)
    padded = scales.new_full(padded_shape, padding, dtype=torch.uint8)
    padded[..., :rows, :blocks] = scales.view(torch.uint8)
    all_row_tiles = scales.shape[:-2].numel() * row_tiles
    return padded.reshape(all_row_tiles, 4, 32, block_tiles, TILE_BLOCKS).transpose(1, 3).flatten()


def unswizzle_scales(swizzled: Tensor, rows: int, k: int, batch: tuple[int, ...] = ()) -> Tensor:
    """The inverse of ``swizzle_scales``: bytes [*batch, rows, K/16], without the padding."""
    row_tiles, block_tiles = _tile_counts(rows, k // BLOCK)
    tiles = swizzled.view(torch.uint8).reshape(*batch, row_tiles, block_tiles, 32, 4, TILE_BLOCKS)
    padded = tiles.transpose(-4, -2).reshape(
        *batch, row_tiles * TILE_ROWS, block_tiles * TILE_BLOCKS
    )
    return padded[..., :rows, : k // BLOCK]


def take_rows(packed: Tensor, scales: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The values and swizzled scales of those rows of a matrix, or of each in a batch."""
    *batch, count, half_k = packed.shape
    row_major = unswizzle_scales(scales, count, 2 * half_k, tuple(batch))
    return packed.view(torch.uint8)[..., rows, :], swizzle_scales(row_major[..., rows, :])


def global_scale_of(x: Tensor) -> Tensor:
    """The factor that maps the largest finite magnitude in ``x`` to the largest in NVFP4."""
    if not x.numel():
        return x.new_ones(1, dtype=torch.float32)
    finite = x.nan_to_num(0.0, 0.0, 0.0)
    largest = vector_norm(
        finite, torch.inf, dtype=torch.promote_types(x.dtype, torch.float32)
    ).float()
    return torch.div(E2M1_MAX * E4M3_MAX, largest).nan_to_num(posinf=1.0).reshape(1)


def quantize(x: Tensor, global_scale: Tensor | float) -> tuple[Tensor, Tensor]:
    """``x * global_scale`` as packed codes [..., rows, K/2] and swizzled scales.

    Scales and codes are rounded to nearest, ties to even, and saturate.
    """
    blocks = x.float().unflatten(-1, (x.shape[-1] // BLOCK, BLOCK))
    factor = global_scale.float().reshape(()) if isinstance(global_scale, Tensor) else global_scale
    wanted = blocks.abs().amax(-1) / E2M1_MAX * factor
    scales = wanted.clamp(max=E4M3_MAX).to(torch.float8_e4m3fn)
    divisors = scales.float().unsqueeze(-1)
    codes = _round_to_e2m1(torch.where(divisors > 0, blocks * factor / divisors, 0.0)).flatten(-2)
    return codes[..., 0::2] | codes[..., 1::2] << 4, swizzle_scales(scales)


@torch.no_grad()
def quantize_dynamic(x: Tensor, weight_global_scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """``quantize`` at the global scale of ``x`` itself, and the alpha that undoes both scales."""
    global_scale = global_scale_of(x)
    return *quantize(x, global_scale), weight_global_scale.reshape(1).reciprocal() / global_scale


def dequantize(packed: Tensor, scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Code times block scale, [..., rows, K], with no global scale. Exact in 16 bits too."""
    if dtype == torch.float8_e4m3fn:
        return dequantize(packed, scales, torch.bfloat16).div_(FP8_SHORTFALL).to(dtype)
    *batch, rows, half_k = packed.shape
    block_scales = unswizzle_scales(scales, rows, 2 * half_k, tuple(batch))
    packed = packed.view(torch.uint8)
    codes = torch.stack((packed & 0xF, packed >> 4), dim=-1)
    # A code moved into the sign, low exponent and high mantissa bits of E4M3 is its value / 64.
    sixty_fourths = ((codes & 8) << 4 | (codes & 7) << 2).view(torch.float8_e4m3fn).to(dtype)
    factors = block_scales.view(torch.float8_e4m3fn).to(dtype).unsqueeze(-1) * 64
    values = sixty_fourths.reshape(*batch, rows, 2 * half_k // BLOCK, BLOCK) * factors
    return values.flatten(-2)


def reference_gemm(
    act_fp4: Tensor,
    weight: Tensor,
    act_sf: Tensor | None,
    weight_scale: Tensor,
    alpha: Tensor,
    output_dtype: torch.dtype = torch.float64,
    bias: Tensor | None = None,
) -> Tensor:
    """``alpha * act @ weight.T + bias``, summed in float64 and narrowed at the end.

    With no ``act_sf``, the activation is taken as it is. ``alpha`` may have an element a feature.
    """
    act = (act_fp4 if act_sf is None else dequantize(act_fp4, act_sf)).double()
    out = act @ dequantize(weight, weight_scale).double().mT * alpha.double().flatten()
    return (out if bias is None else out + bias).to(output_dtype)


def random_operands(problem: Problem, device: torch.device | str, seed: int = 0) -> Operands:
    """Operands whose outputs are of order 1, with NaN in the scales' padding.

    torch's own random state is left alone.
    """
    generator = torch.Generator(device).manual_seed(seed)
    batch = (problem.groups,) if problem.groups > 1 else ()

    def random_bytes(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(
            low, high, (*batch, *shape), generator=generator, dtype=torch.uint8, device=device
        )

    def random_scales(rows: int) -> Tensor:
        from_half_to_two = random_bytes(0x30, 0x40, rows, problem.k // BLOCK)
        return swizzle_scales(from_half_to_two, padding=E4M3_NAN)

    def normal(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype, device=device)

    m, n, k, dtype = problem.m, problem.n, problem.k, getattr(torch, problem.output_dtype)
    bias = normal(n).to(dtype) if "bias" in problem.form else None
    is_packed = problem.dtype != W4A16
    act = random_bytes(0, 256, m, k // 2) if is_packed else normal(m, k, dtype=dtype).mul_(3)
    weight = random_bytes(0, 256, n, k // 2)
    act_sf, weight_scale = random_scales(m) if is_packed else None, random_scales(n)
    alpha = torch.full((1,), 0.1 * max(k, 1) ** -0.5, dtype=torch.float32, device=device)
    if "feature_alpha" in problem.form:
        alpha = alpha * (0.5 + normal(n).sigmoid())
    return Operands(act, weight, act_sf, weight_scale, alpha, bias)


def _tile_counts(rows: int, blocks: int) -> tuple[int, int]:
    return (rows + TILE_ROWS - 1) // TILE_ROWS, (blocks + TILE_BLOCKS - 1) // TILE_BLOCKS


def _round_to_e2m1(x: Tensor) -> Tensor:
    # Codes are evenly spaced within [0, 2], [2, 4] and [4, 6], and round() sends ties to even.
    size = x.abs().clamp(max=E2M1_MAX)
    steps = torch.where(
        size < 2,
        (2 * size).round(),
        torch.where(size < 4, size.round() + 2, (size / 2).round() + 4),
    )
    return steps.to(torch.uint8) | x.signbit().to(torch.uint8) << 3
