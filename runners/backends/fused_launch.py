"""The host side of the fused kernel for dense problems (``kernels/fused_dense.py``)."""

from typing import NamedTuple

import torch
from torch import Tensor

from autotune_model.runners.backends.direct_launch import MAX_GRID_SIZE, is_ragged
from autotune_model.runners.base import MAX_SCRATCH_BYTES, Launch, UnsupportedError
from autotune_model.runners.compile.kernel_cache import kernel_cache
from autotune_model.runners.compile.kernel_spec import KernelSpec
from autotune_model.runners.kernels.fused_layout import CHUNK_K, FusedLayout
from autotune_model.runners.nvfp4 import scale_bytes
from autotune_model.runners.operands import OUTPUT_DTYPES
from autotune_model.runners.torch_private import empty_strided, raw_stream
from autotune_model.tactics.device import Device
from autotune_model.tactics.geometry import Geometry
from autotune_model.tactics.problem import Problem


def decoded_row_bytes(k: int) -> int:
    """Of the scratch copy that a predecoding layout makes of the column operand."""
    return 2 * (k + -k % CHUNK_K)


class FusedTactic(NamedTuple):
    layout: FusedLayout
    swap_ab: bool  # The weights are the row operand, and are decoded in registers.
    split_k: int

    def spec(self, arch: str, ragged: bool, output_dtype: str, column_major: bool) -> KernelSpec:
        parameters = (tuple(self.layout), ragged, output_dtype, self._rows_adjacent(column_major))
        return KernelSpec("autotune_model.runners.kernels.fused_dense", arch, parameters)

    def geometry(self) -> Geometry:
        layout, swap_ab, split_k = self
        tile_n, tile_m = (layout.tile_rows, layout.tile_columns)[:: 1 if swap_ab else -1]
        return Geometry(
            tile_m=tile_m,
            tile_n=tile_n,
            tile_k=layout.tile_k,
            cluster_m=1,
            cluster_n=1,
            cluster_k=split_k,
            split_k=split_k,
            stages=layout.stages,
            warps=layout.threads // 32,
            resident_ctas=layout.ctas_per_sm,
            swap_ab=swap_ab,
            persistent=split_k == 1,
            tensor_cores=True,
            predecode_act=layout.predecode and swap_ab,
            predecode_weight=layout.predecode and not swap_ab,
        )

    def tiles(self, problem: Problem) -> int:
        return self._tiles(problem.groups, *self._rows_and_columns(problem))

    def why_invalid(self, problem: Problem) -> str | None:
        if not self.swap_ab and "column_major" in problem.form:
            return "column-major output needs swapped operands"
        if self.split_k > -(-problem.k // self.layout.tile_k):
            return f"K = {problem.k} is too short to split {self.split_k} ways"
        if self.split_k > 1 and self.tiles(problem) > MAX_GRID_SIZE:
            return f"split-K takes at most {MAX_GRID_SIZE} tiles"
        if not self._slab_columns(problem):
            return f"its decoded operand would pass {MAX_SCRATCH_BYTES >> 20} MiB"
        return None

    def bind(self, problem: Problem, device: Device) -> Launch:
        if reason := self.why_invalid(problem):
            raise UnsupportedError(reason)
        column_major = "column_major" in problem.form
        spec = self.spec(device.arch, is_ragged(problem.k), problem.output_dtype, column_major)
        kernel, swap_ab = kernel_cache().load(spec), self.swap_ab
        slabs = self._slabs(problem, device)
        scratch_bytes = self.layout.predecode * (
            problem.groups * self._slab_columns(problem) * decoded_row_bytes(problem.k)
        )

        def launch(
            act_fp4: Tensor,
            weight: Tensor,
            act_sf: Tensor,
            weight_scale: Tensor,
            alpha: Tensor,
            bias: Tensor | None,
            out: Tensor,
        ) -> None:
            bias_at = 0 if bias is None else bias.data_ptr()
            if swap_ab:
                rows, row_scales, columns, column_scales = weight, weight_scale, act_fp4, act_sf
                row_bias, column_bias = bias_at, 0
            else:
                rows, row_scales, columns, column_scales = act_fp4, act_sf, weight, weight_scale
                row_bias, column_bias = 0, bias_at
            scratch = empty_strided((scratch_bytes,), (1,), torch.uint8) if scratch_bytes else out
            for values_offset, scales_offset, out_offset, sizes in slabs:
                kernel(
                    rows.data_ptr(),
                    row_scales.data_ptr(),
                    columns.data_ptr() + values_offset,
                    column_scales.data_ptr() + scales_offset,
                    alpha.data_ptr(),
                    row_bias,
                    column_bias,
                    out.data_ptr() + out_offset,
                    scratch.data_ptr(),
                    raw_stream(out.get_device()),
                    *sizes,
                )

        return launch

    def _rows_adjacent(self, column_major: bool) -> bool:
        return self.swap_ab and not column_major

    def _rows_and_columns(self, problem: Problem) -> tuple[int, int]:
        return (problem.n, problem.m) if self.swap_ab else (problem.m, problem.n)

    def _tiles(self, batch: int, rows: int, columns: int) -> int:
        return batch * -(-rows // self.layout.tile_rows) * -(-columns // self.layout.tile_columns)

    def _slab_columns(self, problem: Problem) -> int:
        """How many columns one launch takes within the scratch cap. Zero if none can."""
        columns = max(self._rows_and_columns(problem)[1], 1)
        fitting = MAX_SCRATCH_BYTES // (problem.groups * decoded_row_bytes(problem.k))
        if columns <= fitting or not self.layout.predecode:
            return columns
        # A slab must be a contiguous part of the output, and start where a band of scales does.
        contiguous = problem.groups == 1 and self._rows_adjacent("column_major" in problem.form)
        return fitting // 256 * 256 if contiguous else 0

    def _slabs(
        self, problem: Problem, device: Device
    ) -> list[tuple[int, int, int, tuple[int, ...]]]:
        """Of each launch: byte offsets into the columns, their scales and the output; sizes."""
        (rows, columns), k = self._rows_and_columns(problem), problem.k
        step = self._slab_columns(problem)
        line_bytes = rows * OUTPUT_DTYPES[problem.output_dtype].itemsize
        slabs = []
        for first in range(0, columns, step):
            count = min(step, columns - first)
            clusters = self._tiles(problem.groups, rows, count)
            if self.split_k == 1:
                clusters = min(clusters, device.sm_count * self.layout.ctas_per_sm)
            sizes: tuple[int, ...] = (problem.groups, rows, count, k, clusters, self.split_k)
            slabs.append((first * k // 2, scale_bytes(first, k), first * line_bytes, sizes))
        return slabs
