"""SILICON: a site's own curve, or the utilisation of the nearest sites. NaN is a miss."""

import math
from statistics import median

import numpy as np

from autotune_model.cost_models.arrays import Bools, Floats, Ints
from autotune_model.cost_models.database.grid import (
    Grid,
    exact_log,
    squared_distances,
    take_nearest,
)
from autotune_model.cost_models.database.operators import MOE, Sizes

# aiconfigurator's rules.
NEIGHBOURS = 4
MAX_DISTANCE = 2.0  # In octaves.
END_SAMPLES = {"gemm": 3, "moe": 1}
_SOFTENING = 1e-12


class Silicon:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._curves_ms = grid.filled(grid.latency_ms)
        self._log_sites = exact_log(math.log2, grid.sites)
        self._site_list = list(grid.site_index)
        self._on_all_curves = (grid.first_tokens.max().item(), grid.last_tokens.min().item())
        with np.errstate(divide="ignore"):
            utils = (grid.speed_of_light_ms / grid.latency_ms)[grid.is_measured]
        curves = [c.tolist() for c in np.split(utils, grid.is_measured.sum(axis=1).cumsum()[:-1])]
        ends = END_SAMPLES[grid.operator.name]
        self._first_util = np.array([median(curve[:ends]) for curve in curves])
        self._last_util = np.array([median(curve[-ends:]) for curve in curves])
        if grid.operator is MOE:  # One row says nothing of the launch cost below it.
            self._first_util[grid.first_tokens == grid.last_tokens] = np.nan

    def many(self, sizes: Floats, site: Ints) -> Floats:
        latency_ms = self._on_curve(sizes[0], site)
        if (is_new := site < 0).any():
            latency_ms[is_new] = self._from_neighbours(sizes[:, is_new])
        return latency_ms

    def one(self, sizes: Sizes, site: int) -> float:
        """The common cases without arrays, whose overhead is several times the work."""
        grid, tokens = self._grid, sizes[0]
        below, above, share = grid.between_one(tokens)
        at = self._curves_ms.item
        if site >= 0:
            if grid.first_tokens.item(site) <= tokens <= grid.last_tokens.item(site):
                return at(site, below) + (at(site, above) - at(site, below)) * share
        elif neighbours := self._neighbours_of_one(sizes):
            light_ms, rates = grid.operator.speed_of_light_ms, grid.rates
            weighted_util = total_weight = 0.0
            for near, distance in neighbours:
                near_ms = at(near, below) + (at(near, above) - at(near, below)) * share
                weight = 1 / (distance * distance + _SOFTENING)
                weighted_util += (
                    weight * light_ms((tokens, *self._site_list[near]), rates) / near_ms
                )
                total_weight += weight
            return float(light_ms(sizes, rates) * total_weight / weighted_util)
        return float(self.many(np.array(sizes, dtype=float)[:, None], np.array([site]))[0])

    def _neighbours_of_one(self, sizes: Sizes) -> list[tuple[int, float]]:
        grid, (tokens, n, k) = self._grid, sizes
        along_n, along_k = self._log_sites[0] - math.log2(n), self._log_sites[1] - math.log2(k)
        distances = np.sqrt(along_n * along_n + along_k * along_k)
        if not self._on_all_curves[0] <= tokens <= self._on_all_curves[1]:
            distances[(tokens < grid.first_tokens) | (tokens > grid.last_tokens)] = np.inf
        neighbours = []
        for _ in range(NEIGHBOURS):
            near = int(distances.argmin())
            if (distance := distances.item(near)) <= MAX_DISTANCE:
                neighbours.append((near, distance))
            distances[near] = np.inf
        return neighbours

    def _on_curve(self, tokens: Floats, site: Ints) -> Floats:
        grid = self._grid
        below, above, share = grid.between(tokens)
        low_ms, high_ms = self._curves_ms[site, below], self._curves_ms[site, above]
        latency_ms = low_ms + (high_ms - low_ms) * share
        is_before, is_after = tokens < grid.first_tokens[site], tokens > grid.last_tokens[site]
        if (is_off := is_before | is_after).any():
            util = np.where(is_before, self._first_util[site], self._last_util[site])
            latency_ms = np.where(is_off, self._light_ms(tokens, site) / util, latency_ms)
        return latency_ms

    def _light_ms(self, tokens: Floats, site: Ints) -> Floats:
        grid = self._grid
        return np.asarray(
            grid.operator.speed_of_light_ms((tokens, *grid.sites[:, site]), grid.rates)
        )

    def _from_neighbours(self, sizes: Floats) -> Floats:
        grid, tokens = self._grid, sizes[0]
        near, distance = self._neighbours(sizes)
        util = self._light_ms(tokens, near) / self._on_curve(tokens, near)
        weight = 1 / (distance * distance + _SOFTENING)
        light_ms = grid.operator.speed_of_light_ms(list(sizes), grid.rates)
        with np.errstate(invalid="ignore"):  # With no neighbour, 0 / 0 is the miss.
            return np.asarray(light_ms * weight.sum(axis=0) / (weight * util).sum(axis=0))

    def _neighbours(self, sizes: Floats) -> tuple[Ints, Floats]:
        """[neighbour, query]. The distance is infinite where there are too few."""
        grid, logs = self._grid, exact_log(math.log2, sizes[1:])
        near = np.empty((NEIGHBOURS, sizes.shape[1]), np.int64)
        distance = np.empty(near.shape)
        is_off_some = (sizes[0] < self._on_all_curves[0]) | (sizes[0] > self._on_all_curves[1])
        for chunk in grid.chunks(sizes.shape[1]):
            distances = np.sqrt(squared_distances(logs[:, chunk], self._log_sites))
            if (off := np.flatnonzero(is_off_some[chunk])).size:
                distances[off] += np.where(self._candidates(sizes[0, chunk][off]), 0, np.inf)
            near[:, chunk], distance[:, chunk] = take_nearest(distances, NEIGHBOURS)
        distance[distance > MAX_DISTANCE] = np.inf
        far = np.flatnonzero(np.isinf(distance[0]))
        for chunk in grid.chunks(len(far)):
            distances = self._past_one_edge(sizes[0, far[chunk]], logs[:, far[chunk]])
            near[:, far[chunk]], distance[:, far[chunk]] = take_nearest(distances, NEIGHBOURS)
        return near, distance

    def _candidates(self, tokens: Floats) -> Bools:
        """The sites whose curve covers these tokens, or all of them if none does."""
        grid = self._grid
        covers = (grid.first_tokens <= tokens[:, None]) & (tokens[:, None] <= grid.last_tokens)
        return np.asarray(covers | ~covers.any(axis=1, keepdims=True))

    def _past_one_edge(self, tokens: Floats, logs: Floats) -> Floats:
        """A query too large along just one size may use the sites that are near along the other."""
        is_candidate = self._candidates(tokens)
        offsets = logs[:, :, None] - self._log_sites[:, None]  # [size, query, site]
        is_above = ((offsets > 0) | ~is_candidate).all(axis=2, keepdims=True)
        is_below = ((offsets < 0) | ~is_candidate).all(axis=2, keepdims=True)
        is_near = (is_above | (np.abs(offsets) <= MAX_DISTANCE)).all(axis=0)
        is_usable = is_candidate & is_near & (is_above.sum(axis=0) == 1) & ~is_below.any(axis=0)
        return np.where(is_usable, np.sqrt(np.square(offsets).sum(axis=0)), np.inf)
