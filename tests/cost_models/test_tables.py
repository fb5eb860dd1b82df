import math
import tracemalloc
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from autotune_model.cost_models import tables
from autotune_model.cost_models.table_schema import FORMAT_KEY
from autotune_model.cost_models.tables import read_table, table_from_rows, table_of, write_table
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.kernel_launch import KernelLaunch
from autotune_model.tactics.measurement import Measurement
from autotune_model.tactics.problem import Problem
from tests.recorded import BF16, sweep, tiled

LEAST = {
    "device": ["GPU", "GPU"],
    "dtype": ["nvfp4", "nvfp4"],
    "m": [1, 1],
    "n": [64, 64],
    "k": [64, 64],
    "backend": ["cutlass", "cublaslt"],
    "sub_tactic": ["(1, True)", "3"],
    "latency_us": [5.0, 6.0],
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.parquet"


def read_with(path, **columns):
    kept = {name: values for name, values in (LEAST | columns).items() if values is not None}
    pq.write_table(pa.table(kept), path)
    return read_table(path)


def test_every_field_survives_the_file(path):
    grouped = Problem(7, 64, 96, "nvfp4", "float32", "grouped_gemm", 8, ("bias", "column_major"))
    rows = [
        Measurement("GPU", grouped, tiled(8, 64, swap_ab=False), 1.5, (1.4, 1.5), "eager", 0.5),
        Measurement("Other \N{SNOWMAN}", Problem(1, 2, 3), Candidate("mine", "1"), 2.0),
    ]
    write_table(path, rows)
    assert list(read_table(path)) == rows
    assert [each.name for each in path.parent.iterdir()] == [path.name]


def test_an_empty_table_is_sound(path):
    write_table(path, [])
    assert len(read_table(path)) == 0


def test_eight_columns_are_enough(path):
    compiled, library = read_with(path, notes=["ignored", ""])
    assert compiled.candidate.tactic == ("cutlass", (1, True))
    assert compiled.candidate.compile_key is not None
    assert (library.candidate.compile_key, library.candidate.geometry.list_position) == (None, 3)


def test_columns_as_pandas_saves_them_mean_the_same(path):
    table = read_with(
        path,
        m=[1.0, 1.0],
        tile_n=[128.0, None],
        split_k=[2.0, None],
        swap_ab=[True, None],
        family=[None, None],
        device=pa.array(["GPU", "GPU"], pa.large_string()),
        backend=pa.array(["cutlass", "cublaslt"]).dictionary_encode(),
        sub_tactic=[1, 3],
        latency_us=pa.array([5, 6], pa.float32()),
    )
    known, unknown = (each.geometry for each in table.candidates)
    assert (known.tile_n, known.split_k, known.swap_ab) == (128, 2, True)
    assert (unknown.tile_n, unknown.split_k, unknown.swap_ab) == (None, None, None)
    assert [each.candidate.sub_tactic for each in table] == [1, 3]


@pytest.mark.parametrize("text", ["gemm<128, 64>", "[1, 2]", "__import__('os')", "(" * 5000, "\0"])
def test_text_that_is_no_literal_is_a_name_and_never_run(path, text):
    assert read_with(path, sub_tactic=[text, "0"]).candidates[0].sub_tactic == text


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"latency_us": None, "k": None}, "missing column k, latency_us"),
        ({"latency_us": [1.0, math.nan]}, "row 2: latency_us must be above 0.* not nan"),
        ({"latency_us": [-1.0, 1.0]}, "row 1: latency_us must be above 0.* not -1.0"),
        ({"latency_us": [1.0, math.inf]}, "row 2: latency_us .* not inf"),
        ({"latency_us": ["fast", "slow"]}, "column latency_us must be double"),
        ({"backend": ["a", None]}, "row 2: backend must be given"),
        ({"m": [1.5, 1]}, "column m must be int64"),
        ({"n": [1, 2**40]}, "row 2: n must be .* up to 2,147,483,647"),
        ({"tile_m": [None, -8]}, "row 2: tile_m must be"),
        ({"timing_mode": ["eager", "hot"]}, "row 2: timing_mode must be .* not 'hot'"),
    ],
)
def test_a_bad_value_is_named(path, columns, cause):
    with pytest.raises(InputError, match=f"table.parquet: {cause}"):
        read_with(path, **columns)


@pytest.mark.parametrize("kept", [slice(0), slice(-20), slice(40, None)])
def test_a_cut_off_file_is_an_error(path, kept):
    read_with(path)
    path.write_bytes(path.read_bytes()[kept])
    with pytest.raises(InputError, match="not a readable parquet file"):
        read_table(path)


def test_a_newer_format_is_refused(path):
    pq.write_table(pa.table(LEAST, metadata={FORMAT_KEY: "2"}), path)
    with pytest.raises(InputError, match="newer table format"):
        read_table(path)


@pytest.mark.parametrize("limit", ["MAX_ROWS", "MAX_FILE_BYTES"])
def test_a_file_past_a_limit_is_refused(path, monkeypatch, limit):
    monkeypatch.setattr(tables, limit, 1)
    with pytest.raises(InputError, match="than the limit"):
        read_with(path)


def test_a_bad_measurement_leaves_the_old_file(path):
    good = Measurement("GPU", Problem(1, 2, 3), tiled(8, 8), 1.0)
    write_table(path, [good])
    with pytest.raises(InputError, match="latency_us"):
        write_table(path, [replace(good, latency_us=math.nan)])
    assert list(read_table(path)) == [good]


def test_a_million_rows_take_memory_in_proportion(path):
    def peak_bytes_a_row(copies):
        pq.write_table(pa.concat_tables([sweep(BF16).rows] * copies), path)
        tracemalloc.start()
        rows = len(read_table(path))
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak / rows

    assert peak_bytes_a_row(35) <= peak_bytes_a_row(3) < 200


def test_any_op_keeps_its_sizes_parameters_and_kernels(tmp_path):
    kernel = KernelLaunch("_Z4gemmILi64EE", (128, 1, 1), (2, 1, 1), 4096, 168)
    parameters = (("BLOCK", 64), ("order", (1, 0)), ("mode", "tma"), ("even", True))
    candidate = Candidate("mine", 3, parameters=parameters, kernels=(kernel, kernel))
    problem = Problem(16, op="attention", sizes=(("heads", 8), ("depth", 128)))
    written = Measurement("a card", problem, candidate, 5.0, (5.0,))
    write_table(tmp_path / "table.parquet", [written])
    assert list(read_table(tmp_path / "table.parquet")) == [written]


@pytest.mark.parametrize(
    ("column", "text"),
    [
        *(("sizes", text) for text in ("{", "[1]", '{"heads": 1.5}')),
        ("parameters", '{"a": {}}'),
        *(("kernels", text) for text in ("[{}]", '[{"name": 1}]', '[{"name": "k", "block": 3}]')),
    ],
)
def test_a_bad_description_is_refused_by_column(column, text):
    rows = table_of([Measurement("a card", Problem(1, 1, 1), Candidate("mine", 0), 5.0)]).rows
    rows = rows.drop_columns(column).append_column(column, pa.array([text]))
    with pytest.raises(InputError, match=f"row 1: {column} must be a JSON"):
        table_from_rows(rows, "table")
