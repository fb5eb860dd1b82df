"""Importing this registers ``torch.ops.autotune_model.*``."""

from autotune_model.ops.dense import nvfp4_gemm
from autotune_model.ops.grouped import (
    nvfp4_grouped_gemm,
    nvfp4_grouped_gemm_dglu,
    nvfp4_grouped_gemm_glu,
    nvfp4_grouped_gemm_quantized,
)
from autotune_model.ops.quantize import nvfp4_quantize, nvfp4_quantize_dynamic
from autotune_model.ops.w4a8 import supports_w4a8, w4a8_gemm
from autotune_model.ops.w4a16 import supports_w4a16, w4a16_gemm, w4a16_grouped_gemm

__all__ = [
    "nvfp4_gemm",
    "nvfp4_grouped_gemm",
    "nvfp4_grouped_gemm_dglu",
    "nvfp4_grouped_gemm_glu",
    "nvfp4_grouped_gemm_quantized",
    "nvfp4_quantize",
    "nvfp4_quantize_dynamic",
    "supports_w4a8",
    "supports_w4a16",
    "w4a8_gemm",
    "w4a16_gemm",
    "w4a16_grouped_gemm",
]
