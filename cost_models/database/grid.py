"""The rows of one dtype as a matrix: a curve of latency against tokens for each site."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa

from autotune_model.cost_models.arrays import Floats, Ints
from autotune_model.cost_models.database.answers import EXTRAPOLATED, INTERPOLATED, MEASURED
from autotune_model.cost_models.database.operators import GEMM, Operator, Rates, Sizes
from autotune_model.cost_models.table_schema import numpy_of
from autotune_model.tactics.errors import InputError

MAX_SITES = 4000
MAX_CELLS = 10_000_000
_CELLS_IN_CACHE = 50_000


class Grid:
    """Arrays are [site, token count]. The first row of a key wins."""

    def __init__(self, label: str, operator: Operator, rows: pa.Table, rates: Rates) -> None:
        self.label, self.operator, self.rates, self.table = label, operator, rates, rows
        sizes = sizes_of(rows, operator)
        order = _walk_order(sizes)
        sizes = sizes[:, order]
        first_of_site, site_of_row = np.unique(first_rows(sizes[1:]), return_inverse=True)
        tokens, column_of_row = np.unique(sizes[0], return_inverse=True)
        shape = (len(first_of_site), len(tokens))
        # An expert shape counts once, though it may be listed both as gated and as not.
        shapes = shape[0] if operator is GEMM else len(set(first_rows(sizes[1:-1, first_of_site])))
        if shapes > MAX_SITES or shapes * shape[1] > MAX_CELLS:
            limits = f"{MAX_SITES:,} shapes, or {MAX_CELLS:,} shapes times token counts"
            raise InputError(f"{label} is past the limit of {limits}")
        self.sites: Floats = sizes[1:, first_of_site].astype(float)  # [size, site]
        self.tokens: Floats = tokens.astype(float)
        self.token_list: list[float] = self.tokens.tolist()
        self.site_index = {site: i for i, site in enumerate(zip(*self.sites.tolist(), strict=True))}

        cells, kept = np.unique(site_of_row * shape[1] + column_of_row, return_index=True)
        self.row = np.full(shape, -1)
        self.row.flat[cells] = order[kept]
        self.is_measured = self.row >= 0
        self.sizes = (self.tokens, *self.sites[:, :, None])
        self.speed_of_light_ms: Floats = operator.speed_of_light_ms(self.sizes, rates)
        stored_ms = np.where(self.is_measured, numpy_of(rows["latency"])[self.row], np.nan)
        floor_ms = self.speed_of_light_ms if operator is GEMM else 0
        self.latency_ms: Floats = np.maximum(stored_ms, floor_ms)
        self.first_tokens: Floats = np.where(self.is_measured, self.tokens, np.inf).min(axis=1)
        self.last_tokens: Floats = np.where(self.is_measured, self.tokens, 0).max(axis=1)
        lowest, highest = sizes.min(axis=1).tolist(), sizes.max(axis=1).tolist()
        self._ranges = list(zip(lowest, highest, strict=True))

    @cached_property
    def kernel_sources(self) -> list[str]:
        encoded = self.table["kernel_source"].combine_chunks().dictionary_encode()
        names = encoded.dictionary.to_pylist()
        return [names[index] for index in numpy_of(encoded.indices).tolist()]

    def filled(self, values: Floats) -> Floats:
        """Each curve with its gaps filled by straight lines, and its ends held."""
        values = values.copy()
        for site in np.flatnonzero(np.isnan(values).any(axis=1)):
            known = ~np.isnan(values[site])
            if known.any():
                values[site] = np.interp(self.tokens, self.tokens[known], values[site, known])
        return values

    def between(self, tokens: Floats) -> tuple[Ints, Ints, Floats]:
        """The columns on either side, and the share of the way from one to the other."""
        tokens = np.clip(tokens, self.tokens[0], self.tokens[-1])
        below = np.searchsorted(self.tokens, tokens, side="right") - 1
        above = np.minimum(below + 1, len(self.tokens) - 1)
        gap = np.maximum(self.tokens[above] - self.tokens[below], 1)
        return below, above, (tokens - self.tokens[below]) / gap

    def between_one(self, tokens: int) -> tuple[int, int, float]:
        known = self.token_list
        above = min(bisect_left(known, tokens), len(known) - 1)
        if above == 0 or tokens >= known[above]:
            return above, above, 0.0
        return above - 1, above, (tokens - known[above - 1]) / (known[above] - known[above - 1])

    def locate(self, sizes: Floats) -> tuple[Ints, Ints, Ints]:
        """Each query's site and row, -1 where it has none, and its coverage."""
        find = self.site_index.get
        site = np.array([find(key, -1) for key in zip(*sizes[1:].tolist(), strict=True)], np.int64)
        column = self.between(sizes[0])[0]
        row = np.where((site >= 0) & (self.tokens[column] == sizes[0]), self.row[site, column], -1)
        on_curve = (self.first_tokens[site] <= sizes[0]) & (sizes[0] <= self.last_tokens[site])
        lowest, highest = np.array(self._ranges).T[:, :, None]
        is_inside = np.where(site >= 0, on_curve, ((lowest <= sizes) & (sizes <= highest)).all(0))
        coverage = np.where(row >= 0, MEASURED, np.where(is_inside, INTERPOLATED, EXTRAPOLATED))
        return site, row, coverage

    def locate_one(self, sizes: Sizes) -> tuple[int, int, int]:
        site, tokens = self.site_index.get(tuple(sizes[1:]), -1), sizes[0]
        if site < 0:
            for size, (lowest, highest) in zip(sizes, self._ranges, strict=True):
                if not lowest <= size <= highest:
                    return site, -1, EXTRAPOLATED
            return site, -1, INTERPOLATED
        if not self.first_tokens.item(site) <= tokens <= self.last_tokens.item(site):
            return site, -1, EXTRAPOLATED
        column = bisect_left(self.token_list, tokens)
        row = self.row.item(site, column) if self.token_list[column] == tokens else -1
        return site, row, MEASURED if row >= 0 else INTERPOLATED

    def chunks(self, count: int) -> Iterator[slice]:
        """Slices of a batch whose [query, site] matrices stay in the processor's cache."""
        step = max(_CELLS_IN_CACHE // len(self.site_index), 1)
        return (slice(start, start + step) for start in range(0, count, step))


def exact_log(log: Callable[[float], float], values: Floats) -> Floats:
    """numpy's logarithm varies in the last bit with the processor, which would decide ties."""
    distinct, index = np.unique(np.maximum(values, 1e-12), return_inverse=True)
    return np.array([log(value) for value in distinct.tolist()])[index].reshape(values.shape)


def squared_distances(queries: Floats, points: Floats) -> Floats:
    """[query, point] from [axis, query] and [axis, point]."""
    total: Floats = np.square(queries[0, :, None] - points[0])
    for query_axis, point_axis in zip(queries[1:], points[1:], strict=True):
        total += np.square(query_axis[:, None] - point_axis)
    return total


def take_nearest(distances: Floats, count: int) -> tuple[Ints, Floats]:
    """[count, query]: the nearest columns, the earlier on a tie. Overwrites ``distances``."""
    queries = np.arange(len(distances))
    nearest = np.empty((count, len(queries)), np.int64)
    taken = np.empty(nearest.shape)
    for rank in range(count):
        nearest[rank] = distances.argmin(axis=1)
        taken[rank] = distances[queries, nearest[rank]]
        distances[queries, nearest[rank]] = np.inf
    return nearest, taken


def sizes_of(rows: pa.Table, operator: Operator) -> Ints:
    """[size, row]"""
    return np.array([numpy_of(rows[name]) for name in operator.columns], np.int64)


def first_rows(sizes: Ints) -> Ints:
    """For each row, the first row that has the same sizes."""
    first = np.zeros(sizes.shape[1], np.int64)
    for size in sizes:
        _, start, group = np.unique(first << 32 | size, return_index=True, return_inverse=True)
        first = start[group]
    return first


def _walk_order(sizes: Ints) -> Ints:
    """File order as aiconfigurator walks it: grouped by tokens, then by the next size."""
    return np.lexsort((first_rows(sizes[:2]), first_rows(sizes[:1])))
