"""Which of a table's rows answer a query, where several have its sizes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autotune_model.cost_models.arrays import Bools, Ints
from autotune_model.cost_models.database.grid import first_rows, sizes_of
from autotune_model.cost_models.database.operators import GATED, MOE, NONGATED, Operator, Sizes
from autotune_model.cost_models.database.rows import has_labels, rows_where
from autotune_model.cost_models.table_schema import arrow_of, numpy_of

# aiconfigurator's rules: TensorRT-LLM has a second kernel for small batches of gated NVFP4 experts.
LOW_LATENCY_KERNEL = "moe_torch_flow_min_latency"
LOW_LATENCY_DTYPE = "nvfp4"
LOW_LATENCY_MAX_TOKENS = 128
FALLBACK_DISTRIBUTION = "uniform"


def suits_low_latency(sizes: Sizes) -> Any:
    return (sizes[0] <= LOW_LATENCY_MAX_TOKENS) & (sizes[-1] == GATED)


def rows_of(
    rows: pa.Table, dtype: str, labels: Mapping[str, str], is_low_latency: bool
) -> pa.Table:
    """The low-latency kernel's rows, or all the others, unless the labels name a kernel."""
    others = {name: value for name, value in labels.items() if name != "distribution"}
    rows = rows_where(rows, {"dtype": dtype, **others})
    if "distribution" not in labels:
        return rows
    if "kernel_source" not in labels:
        mask = has_labels(rows, {"kernel_source": LOW_LATENCY_KERNEL})
        rows = rows.filter(mask if is_low_latency else pc.invert(mask))
    named = rows_where(rows, {"distribution": labels["distribution"]})
    return named if len(named) else rows_where(rows, {"distribution": FALLBACK_DISTRIBUTION})


def fastest_kernels(rows: pa.Table, operator: Operator) -> pa.Table:
    """Of the kernels that the earliest file has for some sizes, the one that a tuner would pick.

    A kernel that was timed twice counts with its first timing.
    """
    kernels = rows["kernel_source"].combine_chunks().dictionary_encode()
    if len(kernels.dictionary) < 2:
        return rows
    key = first_rows(sizes_of(rows, operator))
    firsts = np.unique(first_rows(np.array([key, numpy_of(kernels.indices)])))
    order = firsts[np.lexsort([numpy_of(rows[name])[firsts] for name in ("latency", "file")])]
    return _take(rows, order[np.unique(key[order], return_index=True)[1]])


def with_either_gating(rows: pa.Table) -> pa.Table:
    """aiconfigurator looks experts up without asking whether they are gated."""
    matrices = numpy_of(rows["matrices"])
    swapped = np.select([matrices == GATED, matrices == NONGATED], [NONGATED, GATED], matrices)
    column = rows.column_names.index("matrices")
    return pooled([rows, rows.set_column(column, "matrices", arrow_of(swapped))])


def pooled(tables: Sequence[pa.Table]) -> pa.Table:
    """Each expert shape's whole curve, from the first table that has that shape."""
    if len(tables) == 1:
        return tables[0]
    rows = pa.concat_tables(tables)
    table_of_row = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
    is_kept: Bools = table_of_row == table_of_row[first_rows(sizes_of(rows, MOE)[1:])]
    return _take(rows, np.flatnonzero(is_kept))


def _take(rows: pa.Table, indices: Ints) -> pa.Table:
    return rows.take(arrow_of(indices))
