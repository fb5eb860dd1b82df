"""What the grouped kernel does with its sums, whose columns are tokens and rows features."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from autotune_model.runners.kernels import floats, glu, nvfp4_bits, ptx
from autotune_model.runners.kernels.fused_pipeline import Tile
from autotune_model.runners.kernels.grouped_layout import FEATURES_PER_WARP, GLU_RUN, STAGED_VALUES
from autotune_model.runners.kernels.ptx import Value

_FIRST_PAIR_BARRIER = 2


class Outputs(NamedTuple):
    prob: Value
    extra: Value  # An input: the output's global scale, or the backward form's preactivation.
    out: Value
    second: Value  # The output's scales, the preactivation to keep, or partial sums of dprob.
    m: Value
    n: Value
    glu: glu.Glu


class Scaling(NamedTuple):
    """Of each of the thread's two rows."""

    alphas: list[Value]
    biases: list[Value] | None


class Context(NamedTuple):
    scaling: Scaling
    global_scale: Value
    staging: Value
    row: Value  # The thread's first.
    token_end: Value


def _gate_of(feature: Value) -> Value:
    return feature + (feature & -GLU_RUN)


class Epilogue:
    """The plain form: ``prob * (alpha * sums + bias)``."""

    is_quantized = False
    features_per_thread = 2

    def __init__(self, dtype: str, has_prob: bool, ragged: bool, sum_shortfall: float) -> None:
        self.dtype = dtype
        self.has_prob = has_prob
        self.ragged = ragged
        self.sum_shortfall = sum_shortfall

    def rows_of(self, quad: Value) -> list[Value]:
        return [2 * quad, 2 * quad + 1]

    def features(self, outputs: Outputs) -> Value:
        """Of the output."""
        return outputs.n

    def first_feature(self, context: Context) -> Value:
        return context.row

    def begin(self, outputs: Outputs, token_end: Value) -> None:
        """Called once by every thread of the grid, with the end of the last group."""
        if self.is_quantized:
            _clear_unused_scales(outputs.second, token_end, outputs.m, self.features(outputs))

    def begin_tile(
        self, outputs: Outputs, scaling: Scaling, tile: Tile, row: Value, staging: Value
    ) -> Context:
        if self.has_prob:
            token = tile.first_column + 8 * cute.arch.lane_idx()
            address = outputs.prob + 4 * Int64(token)
            ptx.execute("prefetch.global.L1 [{$r0}];", address, when=token < tile.column_end)
        global_scale = Float32(1.0)
        if self.is_quantized:
            global_scale = ptx.load("global", outputs.extra, 4, dtype=Float32)[0]
        return Context(scaling, global_scale, staging, tile.first_row + row, tile.column_end)

    def store_octets(
        self, outputs: Outputs, context: Context, token: Value, octets: list[Value]
    ) -> None:
        if self.is_quantized:
            batch = STAGED_VALUES // (8 * 16 * self.features_per_thread)
            for first in range(0, len(octets), batch):
                self._quantize(outputs, context, token + 8 * first, octets[first : first + batch])
            return
        for index, octet in enumerate(octets):
            for step, sums in enumerate(octet):
                self.store(outputs, context, token + 8 * index + step, sums)

    def store(self, outputs: Outputs, context: Context, token: Value, sums: list[Value]) -> None:
        values = self.results(outputs, context, token, sums)
        first, pitch = self.first_feature(context), self.features(outputs)
        self.store_run(outputs.out, token, first, pitch, values, token < context.token_end)

    def results(
        self, outputs: Outputs, context: Context, token: Value, sums: list[Value]
    ) -> list[Value]:
        """The thread's adjacent features of one token."""
        return self.times_prob(outputs, context, token, self.scaled(context, sums))

    def scaled(self, context: Context, sums: list[Value]) -> list[Value]:
        alphas, biases = context.scaling
        factors = [alpha * self.sum_shortfall for alpha in alphas]
        if biases is None:
            return [total * factor for total, factor in zip(sums, factors, strict=True)]
        return [ptx.fma(*terms) for terms in zip(sums, factors, biases, strict=True)]

    def times_prob(
        self, outputs: Outputs, context: Context, token: Value, values: list[Value]
    ) -> list[Value]:
        if not self.has_prob:
            return values
        address, inside = outputs.prob + 4 * Int64(token), token < context.token_end
        # Read-only loads may be moved ahead of the stores, which hides their latency.
        prob = ptx.load("global.nc", address, 4, inside, Float32)[0]
        return [value * prob for value in values]

    def store_run(
        self, base: Value, token: Value, first: Value, pitch: Value, run: list[Value], when: Value
    ) -> None:
        index = Int64(token) * pitch + first
        if len(run) > 1 and not self.ragged:
            floats.store_run(base, index, run, self.dtype, when & (first < pitch))
            return
        for step, value in enumerate(run):
            inside = when & (first + step < pitch)
            floats.store_element(base, index + step, value, self.dtype, inside)

    def _quantize(
        self, outputs: Outputs, context: Context, token: Value, octets: list[Value]
    ) -> None:
        """A pair of warps regroups its results, so that each thread has half a block to encode."""
        thread = cute.arch.thread_idx()[0]
        pair, member = thread >> 6, thread & 63
        staging = context.staging + 4 * STAGED_VALUES * pair
        pair_features = 16 * self.features_per_thread
        own_token, own_feature = 2 * (member & 3), (member >> 2) * self.features_per_thread
        results = {
            8 * index + step: self.results(outputs, context, token + 8 * index + step, sums)
            for index, octet in enumerate(octets)
            for step, sums in enumerate(octet)
        }
        cute.arch.barrier(barrier_id=_FIRST_PAIR_BARRIER + pair, number_of_threads=64)
        for later, values in results.items():
            place = (own_token + later) * pair_features + own_feature
            ptx.store("shared", staging + 4 * place, values)
        cute.arch.barrier(barrier_id=_FIRST_PAIR_BARRIER + pair, number_of_threads=64)

        halves = [staging + 32 * member + half for half in (0, 16)]
        values = [value for at in halves for value in ptx.load("shared", at, 16, dtype=Float32)]
        staged_token, staged_feature = 8 * member // pair_features, 8 * member % pair_features
        token = token - own_token + staged_token
        feature = self.first_feature(context) - own_feature + staged_feature
        features = self.features(outputs)
        inside = (staged_token < 8 * len(octets)) & (token < context.token_end)
        place = (token, feature, features)
        _store_half_block(
            outputs, context.global_scale, place, values, inside & (feature < features)
        )


class GluEpilogue(Epilogue):
    """Each thread computes a gate feature, and the up feature that goes with it."""

    features_per_thread = 1
    keeps_preactivation = False

    def rows_of(self, quad: Value) -> list[Value]:
        return [_gate_of(quad), _gate_of(quad) + GLU_RUN]

    def features(self, outputs: Outputs) -> Value:
        return outputs.n >> 1

    def first_feature(self, context: Context) -> Value:
        return ((context.row >> 1) & -GLU_RUN) + (context.row & (GLU_RUN - 1))

    def results(
        self, outputs: Outputs, context: Context, token: Value, sums: list[Value]
    ) -> list[Value]:
        gate, up = self.scaled(context, sums)
        if self.keeps_preactivation:
            inside = token < context.token_end
            for row, value in (context.row, gate), (context.row + GLU_RUN, up):
                self.store_run(outputs.second, token, row, outputs.n, [value], inside)
        return self.times_prob(outputs, context, token, [glu.forward(outputs.glu, gate, up)])


class TrainingGluEpilogue(GluEpilogue):
    keeps_preactivation = True


class QuantizedEpilogue(Epilogue):
    is_quantized = True


class QuantizedGluEpilogue(GluEpilogue):
    is_quantized = True


class GluGradientEpilogue(Epilogue):
    """The sums are the gradient of a GLU's output, and the result that of its preactivation."""

    def store(self, outputs: Outputs, context: Context, token: Value, sums: list[Value]) -> None:
        gate, pitch = _gate_of(context.row), 2 * outputs.n
        inside = (token < context.token_end) & (context.row < outputs.n)
        origin = Int64(token) * pitch + gate
        runs = [self._load_two(outputs.extra, origin + half, inside) for half in (0, GLU_RUN)]
        pairs = list(zip(*runs, strict=True))
        alpha = context.scaling.alphas[0]
        gradients = [total * (alpha * alpha * self.sum_shortfall) for total in sums]
        weighted = self.times_prob(outputs, context, token, gradients)
        slopes = [glu.derivatives(outputs.glu, *pair) for pair in pairs]
        for half in range(2):
            run = [value * slope[half] for value, slope in zip(weighted, slopes, strict=True)]
            self.store_run(outputs.out, token, gate + GLU_RUN * half, pitch, run, inside)
        if not self.has_prob:
            return
        total = Float32(0.0)
        for gradient, pair in zip(gradients, pairs, strict=True):
            total = ptx.fma(gradient, glu.forward(outputs.glu, *pair), total)
        for distance in (4, 8, 16):
            total += cute.arch.shuffle_sync_bfly(total, distance)
        # The host adds up the warps' sums. Atomics would make the result vary from run to run.
        index = Int64(context.row // FEATURES_PER_WARP) * outputs.m + token
        is_first_quad = cute.arch.lane_idx() < 4
        ptx.store("global", outputs.second + 4 * index, [total], inside & is_first_quad)

    def _load_two(self, base: Value, index: Value, when: Value) -> list[Value]:
        size_bytes = floats.ELEMENT_BYTES[self.dtype]
        words = ptx.load("global.nc", base + index * size_bytes, 2 * size_bytes, when)
        return [value for word in words for value in floats.unpack(word, self.dtype)]


def _store_half_block(
    outputs: Outputs, global_scale: Value, place: Value, values: list[Value], inside: Value
) -> None:
    """The neighbouring lane holds the other half."""
    token, feature, features = place
    largest = nvfp4_bits.largest_magnitude(values)
    largest = nvfp4_bits.largest_magnitude([largest, cute.arch.shuffle_sync_bfly(largest, 1)])
    scale = nvfp4_bits.encode_scale(largest, global_scale)
    word = nvfp4_bits.encode_elements(values, global_scale, scale)
    address = outputs.out + Int64(token) * (features >> 1) + (feature >> 1)
    ptx.store("global", address, [word], inside)
    address = nvfp4_bits.scale_address(outputs.second, token, feature >> 4, features)
    ptx.store("global", address, [scale], inside & (feature & 8 == 0), word_bytes=1)


@cute.jit
def _clear_unused_scales(scales: Value, first_token: Value, m: Value, features: Value) -> None:
    """Those of tokens in no group, and of the padding to 128 tokens."""
    warp, warps = cute.arch.make_warp_uniform(cute.arch.warp_idx()), cute.arch.block_dim()[0] >> 5
    (ranks, clusters, _), (rank, cluster, _) = cute.arch.grid_dim(), cute.arch.block_idx()
    first = first_token + (cluster * ranks + rank) * warps + warp
    for token in cutlass.range(first, (m + 127) & -128, ranks * clusters * warps, unroll=1):
        for first_block in cutlass.range(0, features >> 4, 128, unroll=1):
            block = first_block + 4 * cute.arch.lane_idx()
            address = nvfp4_bits.scale_address(scales, token, block, features)
            ptx.store("global", address, [Int32(0)], block < features >> 4)


EPILOGUES = {
    "plain": Epilogue,
    "quantized": QuantizedEpilogue,
    "glu": GluEpilogue,
    "glu_training": TrainingGluEpilogue,
    "glu_quantized": QuantizedGluEpilogue,
    "dglu": GluGradientEpilogue,
}
