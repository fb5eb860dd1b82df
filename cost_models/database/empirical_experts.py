"""EMPIRICAL for experts: the utilisation along the curve of the nearest shape of the same split."""

import math

import numpy as np

from autotune_model.cost_models.arrays import Floats, Ints
from autotune_model.cost_models.database.empirical import NEIGHBOURS, blend, utilisations
from autotune_model.cost_models.database.grid import (
    Grid,
    exact_log,
    squared_distances,
    take_nearest,
)
from autotune_model.cost_models.database.operators import MOE, Rates, Sizes

# Rows of a query's sizes. The order of the first settles ties, as in aiconfigurator.
_SHAPE = [MOE.columns.index(name) for name in ("topk", "num_experts", "hidden_size", "inter_size")]
_SPLIT = [MOE.columns.index(name) for name in ("moe_tp_size", "moe_ep_size", "matrices")]


class EmpiricalExperts:
    def __init__(self, grid: Grid, rates: Rates, row_rates: Rates, level_ratio: float) -> None:
        self._grid, self._rates = grid, rates
        self._utils = utilisations(grid, row_rates, level_ratio)
        is_usable, log_tokens = self._utils > 0, exact_log(math.log, grid.tokens)
        self._log_tokens = np.where(is_usable, log_tokens, np.inf)  # [site, token count]
        self._lowest = self._log_tokens.min(axis=1)
        highest = np.where(is_usable, log_tokens, -np.inf).max(axis=1)
        self._span = np.where(highest > self._lowest, highest - self._lowest, 1)
        sizes = np.vstack([grid.first_tokens, grid.sites])
        self._log_shapes = exact_log(math.log, sizes[_SHAPE])
        self._sites_of_split: dict[tuple[float, ...], list[int]] = {}
        for site in np.lexsort(sizes[_SHAPE[::-1]]).tolist():
            if is_usable[site].any():
                self._sites_of_split.setdefault(tuple(sizes[_SPLIT, site]), []).append(site)

    def one(self, sizes: Sizes, site: int) -> float:
        return float(self.many(np.array(sizes, dtype=float)[:, None], np.array([site]))[0])

    def many(self, sizes: Floats, site: Ints) -> Floats:
        util = np.full(len(site), np.nan)
        for chunk in self._grid.chunks(len(site)):
            near = self._nearest_sites(sizes[:, chunk])
            found = np.flatnonzero(near >= 0)
            util[chunk][found] = self._util(sizes[0, chunk][found], near[found])
        return np.asarray(MOE.speed_of_light_ms(list(sizes), self._rates) / util)

    def _nearest_sites(self, sizes: Floats) -> Ints:
        """In logarithms, scaled to 0..1 over the split's shapes. -1 if the split has none."""
        near = np.full(sizes.shape[1], -1)
        logs = exact_log(math.log, sizes[_SHAPE])
        for split in set(zip(*sizes[_SPLIT].tolist(), strict=True)):
            if sites := self._sites_of_split.get(split):
                is_asked = np.equal(sizes[_SPLIT].T, split).all(axis=1)
                shapes = self._log_shapes[:, sites]
                lowest, span = shapes.min(axis=1, keepdims=True), np.ptp(shapes, 1, keepdims=True)
                span[span == 0] = 1
                queries = (logs[:, is_asked] - lowest) / span
                distances = squared_distances(queries, (shapes - lowest) / span)
                near[is_asked] = np.array(sites)[distances.argmin(axis=1)]
        return near

    def _util(self, tokens: Floats, site: Ints) -> Floats:
        lowest, span = self._lowest[site, None], self._span[site, None]
        point = np.clip((exact_log(math.log, tokens)[:, None] - lowest) / span, 0, 1)
        distances = np.abs((self._log_tokens[site] - lowest) / span - point)
        column, distance = take_nearest(distances, NEIGHBOURS)
        return blend(self._utils[site, column], distance)
