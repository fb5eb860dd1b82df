"""EMPIRICAL for GEMMs: the speed of light over the utilisation of the two nearest rows."""

import math

import numpy as np

from autotune_model.cost_models.arrays import Floats, Ints
from autotune_model.cost_models.database.grid import (
    Grid,
    exact_log,
    squared_distances,
    take_nearest,
)
from autotune_model.cost_models.database.operators import Rates, Sizes

NEIGHBOURS = 2
# The two nearest rows are at the two best sites. More let exact distances settle a tie.
_SHORTLISTED_SITES = 4


class Empirical:
    """Distances are in logarithms of the sizes, each scaled to 0..1 over the table."""

    def __init__(self, grid: Grid, rates: Rates, row_rates: Rates, level_ratio: float) -> None:
        self._grid, self._rates = grid, rates
        # Ties go to the row that sorts first by its sizes.
        order = np.lexsort(grid.sites[::-1])
        logs = [exact_log(math.log, axis) for axis in (grid.tokens, *grid.sites[:, order])]
        self._lowest = np.array([[axis.min()] for axis in logs])
        self._span = np.array([[np.ptp(axis) or 1] for axis in logs])
        self._tokens = (logs[0] - self._lowest[0]) / self._span[0]
        self._sites = (np.array(logs[1:]) - self._lowest[1:]) / self._span[1:]

        self._utils = utilisations(grid, row_rates, level_ratio)[order].T  # [token count, site]
        is_usable = self._utils > 0
        self._row_tokens = np.where(is_usable, self._tokens[:, None], np.inf)
        self._tokens_from = np.minimum.accumulate(self._row_tokens[::-1])[::-1]
        self._tokens_up_to = np.maximum.accumulate(np.where(is_usable, self._row_tokens, -np.inf))

    def many(self, sizes: Floats, site: Ints) -> Floats:
        grid = self._grid
        points = np.clip((exact_log(math.log, sizes) - self._lowest) / self._span, 0, 1)
        below, above, _ = grid.between(sizes[0])
        util = np.empty(len(site))
        for chunk in grid.chunks(len(site)):
            sites = self._shortlist(points[:, chunk], below[chunk], above[chunk])
            util[chunk] = self._util(points[:, chunk], sites)
        return np.asarray(grid.operator.speed_of_light_ms(list(sizes), self._rates) / util)

    def one(self, sizes: Sizes, site: int) -> float:
        return float(self.many(np.array(sizes, dtype=float)[:, None], np.array([site]))[0])

    def _shortlist(self, points: Floats, below: Ints, above: Ints) -> Ints:
        """[query, rank]: the sites that have the nearest rows."""
        distances = squared_distances(points[1:], self._sites)
        tokens = points[0, :, None]
        gaps = np.minimum(tokens - self._tokens_up_to[below], self._tokens_from[above] - tokens)
        count = min(_SHORTLISTED_SITES, self._sites.shape[1])
        return np.sort(take_nearest(distances + gaps * gaps, count)[0].T)

    def _util(self, points: Floats, sites: Ints) -> Floats:
        distances = np.square(self._row_tokens[:, sites] - points[0, :, None])
        for axis, point in zip(self._sites, points[1:], strict=True):
            distances += np.square(axis[sites] - point[:, None])
        by_query = np.sqrt(distances).transpose(1, 0, 2).reshape(len(sites), -1)
        nearest, distance = take_nearest(by_query, NEIGHBOURS)
        column, rank = np.divmod(nearest, sites.shape[1])
        return blend(self._utils[column, sites[np.arange(len(sites)), rank]], distance)


def utilisations(grid: Grid, row_rates: Rates, level_ratio: float) -> Floats:
    """[site, token count], NaN where no time was measured."""
    light_ms = grid.operator.speed_of_light_ms(grid.sizes, row_rates)
    usable_ms = np.where(grid.latency_ms > 0, grid.latency_ms, np.nan)
    return np.asarray(level_ratio * light_ms / usable_ms)


def blend(utils: Floats, distance: Floats) -> Floats:
    """Both are [neighbour, query], the nearest first."""
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = np.nansum(utils / distance, axis=0) / (1 / distance).sum(axis=0)
    return np.asarray(np.where(distance[0] == 0, utils[0], mean))
