"""The host side of the fused kernel for dense problems (``kernels/fused_dense.py``)."""

from dataclasses import replace
from typing import Any, NamedTuple

from autotune_model.runners.backends.direct_launch import (
    MAX_GRID_SIZE,
    Build,
    alpha_stride,
    build_of,
)
from autotune_model.runners.backends.kernel_launch import bind_kernel
from autotune_model.runners.base import MAX_SCRATCH_BYTES, Launch, UnsupportedError
from autotune_model.runners.compile.kernel_spec import KernelSpec
from autotune_model.runners.kernels.fused_layout import CHUNK_K, FusedLayout
from autotune_model.runners.nvfp4 import scale_bytes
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

    def spec(self, arch: str, build: Build) -> KernelSpec:
        options = (build.output_dtype, self._rows_adjacent(build.column_major), build.is_act_packed)
        parameters = (tuple(self.layout), build.ragged, *options)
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
        (rows, columns), layout = self._rows_and_columns(problem), self.layout
        return problem.groups * -(-rows // layout.tile_rows) * -(-columns // layout.tile_columns)

    def k_tiles(self, problem: Problem) -> int:
        return -(-problem.k // self.layout.tile_k)

    def why_invalid(self, problem: Problem) -> str | None:
        if not self.swap_ab and "column_major" in problem.form:
            return "column-major output needs swapped operands"
        if self.split_k > self.k_tiles(problem):
            return f"K = {problem.k} is too short to split {self.split_k} ways"
        if self.split_k > 1 and self.tiles(problem) > MAX_GRID_SIZE:
            return f"split-K takes at most {MAX_GRID_SIZE} tiles"
        if not self._slab_columns(problem):
            return f"its decoded operand would pass {MAX_SCRATCH_BYTES >> 20} MiB"
        return None

    def bind(self, problem: Problem, device: Device) -> Launch:
        if reason := self.why_invalid(problem):
            raise UnsupportedError(reason)
        step = self._slab_columns(problem)
        if step >= self._rows_and_columns(problem)[1]:
            return self._bind_whole(problem, device)
        slabs = {
            first: self._bind_whole(replace(problem, m=min(step, problem.m - first)), device)
            for first in range(0, problem.m, step)
        }

        def launch(*tensors: Any) -> None:
            act, weight, act_sf, weight_scale, alpha, bias, out = tensors
            for first, launch_slab in slabs.items():
                rows, results = (each.view(problem.m, -1)[first:] for each in (act, out))
                scales = (
                    None if act_sf is None else act_sf.view(-1)[scale_bytes(first, problem.k) :]
                )
                launch_slab(rows, weight, scales, weight_scale, alpha, bias, results)

        return launch

    def _bind_whole(self, problem: Problem, device: Device) -> Launch:
        clusters = self.tiles(problem)
        if self.split_k == 1:
            clusters = min(clusters, device.sm_count * self.layout.ctas_per_sm)
        sizes = (problem.groups, problem.m, problem.n, problem.k, alpha_stride(problem))
        decoded_rows = self.layout.predecode * problem.groups * self._rows_and_columns(problem)[1]
        return bind_kernel(
            self.spec(device.arch, build_of(problem)),
            (*sizes, int(self.swap_ab), clusters, self.split_k),
            decoded_rows * decoded_row_bytes(problem.k),
        )

    def _rows_adjacent(self, column_major: bool) -> bool:
        return self.swap_ab and not column_major

    def _rows_and_columns(self, problem: Problem) -> tuple[int, int]:
        return (problem.n, problem.m) if self.swap_ab else (problem.m, problem.n)

    def _slab_columns(self, problem: Problem) -> int:
        """How many columns one launch takes within the scratch cap. Zero if none can."""
        columns = max(self._rows_and_columns(problem)[1], 1)
        fitting = MAX_SCRATCH_BYTES // (problem.groups * decoded_row_bytes(problem.k))
        if columns <= fitting or not self.layout.predecode:
            return columns
        # A slab must be a contiguous part of the output, and start where a band of scales does.
        contiguous = problem.groups == 1 and self._rows_adjacent("column_major" in problem.form)
        return fitting // 256 * 256 if contiguous else 0
