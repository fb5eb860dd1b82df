"""The small-M kernel for the tensor cores: both operands go through registers to ``mma``.

With no barriers, clusters or second kernel, it starts and ends sooner than the fused kernel.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32

from autotune_model.runners.kernels import floats, nvfp4_bits
from autotune_model.runners.kernels.direct import DirectKernel, Pair
from autotune_model.runners.kernels.entry import compile_entry
from autotune_model.runners.kernels.ptx import Value

_MMA = (
    "mma.sync.aligned.m16n8k16.row.col.f32.TYPE.TYPE.f32 { {$w0}, {$w1}, {$w2}, {$w3} }, "
    "{ {$r0}, {$r1}, {$r2}, {$r3} }, { {$r4}, {$r5} }, { {$r6}, {$r7}, {$r8}, {$r9} };"
)


class WarpMmaKernel(DirectKernel):
    """Sum ``4 * tile + i`` is of the tile's token ``2 * quad lane + i % 2`` and row ``i // 2``."""

    pairs_per_warp = 4

    @property
    def sum_factor(self) -> float:
        return nvfp4_bits.DECODED_SHORTFALL ** (2 if self.is_act_packed else 1)

    def _tiles(self) -> list[tuple[int, int]]:
        """Of each MMA: which of the thread's tokens it takes, and the first of its two rows."""
        rows = range(0, self.rows_per_thread, 2)
        return [(token, row) for token in range(self.tokens_per_thread) for row in rows]

    def accumulate(self, tokens: list[Pair], rows: list[Pair], sums: Value) -> None:
        dtype = "float16" if self.is_act_packed else self.output_dtype
        code = _MMA.replace("TYPE", floats.PTX_NAME[dtype])
        # Both operands walk K in the same order, so it does not matter which order that is.
        for word in range(4):
            acts = [_decode(token, word, dtype) for token in tokens]
            weights = [_decode(row, word, dtype) for row in rows]
            for step in (0, 2):
                for tile, (token, row) in enumerate(self._tiles()):
                    places = range(4 * tile, 4 * tile + 4)
                    operands = [weights[row + at % 2][step + at // 2] for at in range(4)]
                    operands += acts[token][step : step + 2] + [sums[at] for at in places]
                    totals = cute.arch.inline_ptx(
                        code, write_only_types=[Float32] * 4, read_only_args=operands
                    )
                    for place, total in zip(places, totals, strict=True):
                        sums[place] = total

    def warp_sums(self, sums: list[Value], lane: Value) -> list[tuple[Value, Value]]:
        first = 2 * (lane & 3) * self.rows + (lane >> 2) * self.rows_per_thread
        return [
            (first + (8 * token + at % 2) * self.rows + row + at // 2, sums[4 * tile + at])
            for tile, (token, row) in enumerate(self._tiles())
            for at in range(4)
        ]


def _decode(pair: Pair, word: int, dtype: str) -> list[Value]:
    if pair.two_scales is None:
        return floats.pair_up(pair.words[4 * word : 4 * word + 4])
    multiplier = nvfp4_bits.scales_to_multipliers(pair.two_scales, dtype)[word // 2]
    return nvfp4_bits.decode_word(pair.words[word], multiplier, dtype)


def build(arch: str, *parameters: Any) -> Any:
    return compile_entry(WarpMmaKernel(*parameters), arch, addresses=8, sizes=8)
