"""nvMatmulHeuristics as a ranker of CUTLASS's Hopper bf16 tactics."""

import ctypes
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, replace

import nvMatmulHeuristics as nv

from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.geometry import Geometry
from autotune_model.tactics.problem import Problem

LAYOUT = nv.NvMatmulHeuristicsMatmulLayout.TN_ROW_MAJOR
PRECISION = "TST"  # bf16 operands and output, fp32 sums.
TARGET = nv.NvMatmulHeuristicsTarget.CUTLASS3


class _Library(nv.NvMatmulHeuristicsInterface):  # type: ignore[misc]
    def __del__(self) -> None:
        """The package's own destructor crashes the process, so the handle is left to the exit."""


class NvHeuristics:
    """It estimates each of our tactics, since its own proposals are mostly not among them."""

    def __init__(self) -> None:
        self._library = _Library(TARGET, PRECISION)
        self._gpu = self._library.createHardwareDescriptor()
        self._library.setHardwarePredefinedGpu(self._gpu, nv.NvMatmulHeuristicsNvidiaGpu.H100_SXM)
        self._library.loadInternalDiscoverySet(LAYOUT, self._gpu)

    def __call__(self, problem: Problem, candidates: Sequence[Candidate]) -> list[Candidate]:
        """One tactic of each tile and cluster comes before any repeat, which serves it best."""
        seen: Counter[tuple[int | None, ...]] = Counter()
        repeats = {}
        # Of the ways tried to treat swizzle, raster order and stages, this did best:
        # estimate without the swizzle, and break the ties for none and for raster along M.
        plain_first = sorted(
            candidates, key=lambda c: (c.geometry.swizzle, not c.geometry.raster_m)
        )
        ordered = sorted(plain_first, key=lambda each: self._seconds(problem, each.geometry))
        for candidate in ordered:
            tile_and_cluster = astuple(candidate.geometry)[:5]
            repeats[candidate] = seen[tile_and_cluster]
            seen[tile_and_cluster] += 1
        return sorted(ordered, key=repeats.__getitem__)

    def _seconds(self, problem: Problem, g: Geometry) -> float:
        assert g.tile_n is not None
        library = self._library
        kernel = library.nvmmhKernelConfiguration(
            cta=(g.tile_m, g.tile_n, g.tile_k),
            warp=(64, g.tile_n // 4, 64),
            instr=(64, 8, 16),
            splitK=g.split_k,
            loadStages=g.stages,
            gridSwizzle=1,
            ctaOrder=0 if g.raster_m else 1,
            cluster=(g.cluster_m, g.cluster_n),
        )
        sizes = library.makeNvMatmulHeuristicsProblem(problem.m, problem.n, problem.k, LAYOUT)
        # The package's own estimateRuntime calls a method that it lacks.
        seconds: float = library.nvMatmulHeuristicsEstimateRuntime(
            library.handle,
            PRECISION.encode(),
            ctypes.c_int(TARGET),
            ctypes.byref(sizes),
            ctypes.byref(kernel),
            self._gpu,
        )
        if math.isnan(seconds) and (g.cluster_m, g.cluster_n) != (1, 1):
            # It gives no estimate for some clusters that overhang the problem.
            return self._seconds(problem, replace(g, cluster_m=1, cluster_n=1))
        return seconds
