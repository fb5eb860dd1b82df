"""fp8_static has no rows. As in aiconfigurator, it is fp8 less the time to find a scale."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from autotune_model.cost_models.database.grid import first_rows
from autotune_model.cost_models.database.rows import read_columns, rows_where, text_scalar
from autotune_model.cost_models.table_schema import arrow_of, numpy_of

STATIC_FP8 = "fp8_static"


def scale_table_beside(gemm_table: Path) -> Path:
    version = gemm_table.parent
    system, backend = version.parents[2], version.parent.name
    return system / "quantize" / backend / version.name / "computescale_perf.parquet"


def static_fp8_rows(gemm_rows: pa.Table, scale_table: Path) -> pa.Table:
    """The fp8 rows whose M and K the table of scales also has."""
    scales = rows_where(
        read_columns(scale_table, ("m", "k"), ("quant_dtype",)), {"quant_dtype": "fp8"}
    )
    rows = rows_where(gemm_rows, {"dtype": "fp8"})
    sizes = [np.concatenate([numpy_of(scales[name]), numpy_of(rows[name])]) for name in ("m", "k")]
    scale_row = first_rows(np.array(sizes, np.int64))[len(scales) :]
    kept = np.flatnonzero(scale_row < len(scales))
    latency_ms = numpy_of(rows["latency"])[kept] - numpy_of(scales["latency"])[scale_row[kept]]
    column = pa.Array.from_buffers(pa.float64(), len(kept), [None, pa.py_buffer(latency_ms)])
    rows = rows.take(arrow_of(kept)).drop_columns(["latency", "dtype"])
    dtypes = pa.repeat(text_scalar(STATIC_FP8), len(kept))
    return rows.append_column("latency", column).append_column("dtype", dtypes)
