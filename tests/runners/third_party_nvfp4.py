"""NVFP4 as compressed-tensors, which we did not write, computes it."""

from compressed_tensors.compressors import NVFP4PackedCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam


def compress(weight):
    """Its checkpoint tensors for a weight, and the values that it takes them to mean."""
    scheme = preset_name_to_scheme("NVFP4", ["Linear"])
    factor = generate_gparam(weight.min(), weight.max())
    blocks = weight.unflatten(1, (-1, 16))
    scales, zeros = calculate_qparams(blocks.amin(-1), blocks.amax(-1), scheme.weights, factor)
    state = {"weight": weight, "weight_scale": scales, "weight_global_scale": factor}
    values = fake_quantize(weight, scales, zeros, scheme.weights, global_scale=factor)
    return NVFP4PackedCompressor.compress(state, scheme), values
