"""The small-M kernel for the CUDA cores, on any architecture from Hopper on.

Twice an E2M1 value is a small integer, so four ``dp4a`` cover a scale block exactly.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from autotune_model.runners.kernels import nvfp4_bits, ptx
from autotune_model.runners.kernels.direct import DirectKernel, Pair
from autotune_model.runners.kernels.entry import compile_entry
from autotune_model.runners.kernels.ptx import Value

# An integer added to these bits reads as the float 1.5 * 2**23 plus that integer, which is quicker
# than a conversion.
_MAGIC_BITS, _MAGIC = 0x4B400000, 1.5 * 2**23
# Weights are decoded with this added, which saves an instruction; the sum starts lower to match.
_WEIGHT_BIAS = nvfp4_bits.LARGEST_DOUBLED


class CudaCoreKernel(DirectKernel):
    pairs_per_warp = 32

    @property
    def sum_factor(self) -> float:
        return 0.25

    def accumulate(self, tokens: list[Pair], rows: list[Pair], sums: Value) -> None:
        decoded_tokens = [_decode_token(token) for token in tokens]
        for row, pair in enumerate(rows):
            for block, (weight_quads, weight_scale) in enumerate(_decode(pair, _WEIGHT_BIAS)):
                for token, blocks in enumerate(decoded_tokens):
                    act_quads, dot, act_scale = blocks[block]
                    for quads in zip(weight_quads, act_quads, strict=True):
                        dot = ptx.dot_bytes(*quads, dot)
                    scaled = ptx.fma(ptx.reinterpret(dot, Float32), act_scale, act_scale * -_MAGIC)
                    index = token * self.rows + row
                    sums[index] = ptx.fma(scaled, weight_scale, sums[index])

    def warp_sums(self, sums: list[Value], lane: Value) -> list[tuple[Value, Value]]:
        for distance in (1, 2, 4, 8, 16):
            kept = sent = sums
            if len(sums) > 1:  # Each lane keeps half of its sums, and hands half to its partner.
                odd, twos = (lane & distance) != 0, list(zip(sums[::2], sums[1::2], strict=True))
                kept = [cutlass.select_(odd, second, first) for first, second in twos]
                sent = [cutlass.select_(odd, first, second) for first, second in twos]
            sums = [
                mine + cute.arch.shuffle_sync_bfly(theirs, distance)
                for mine, theirs in zip(kept, sent, strict=True)
            ]
        return [(lane, sums[0])]


def _decode(pair: Pair, bias: int) -> list[tuple[list[Value], Value]]:
    """For each of two blocks: four words of doubled and biased values, and the scale."""
    quads = [quad for word in pair.words for quad in nvfp4_bits.decode_word_to_bytes(word, bias)]
    scales = nvfp4_bits.scales_to_floats(pair.two_scales)
    return [(quads[:4], scales[0]), (quads[4:], scales[1])]


def _decode_token(pair: Pair) -> list[tuple[list[Value], Value, Value]]:
    """For each of two blocks: signed bytes, the start of a dot product, and the scale."""
    blocks = []
    for biased, scale in _decode(pair, 0x80):
        quads = [quad ^ ptx.every_byte(0x80) for quad in biased]
        start = Int32(_MAGIC_BITS)
        for quad in quads:
            start = ptx.dot_bytes(quad, ptx.every_byte(256 - _WEIGHT_BIAS), start)
        blocks.append((quads, start, scale))
    return blocks


def build(arch: str, *parameters: Any) -> Any:
    return compile_entry(CudaCoreKernel(*parameters), arch, addresses=8, sizes=8)
