from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from random import Random

import pyarrow.parquet as pq
import pytest

from autotune_model.cost_models.table_schema import FORMAT_KEY, rows_of
from autotune_model.cost_models.timing_store import MAX_FILES, TimingStore
from autotune_model.tactics.measurement import Measurement
from autotune_model.tactics.problem import Problem
from tests.recorded import TOYS


def timing(m):
    return Measurement("GPU", Problem(m, 64, 64), TOYS[0], 1.0)


def stored_m(store):
    return [each.problem.m for table in store.tables() for each in table]


def test_it_keeps_only_the_newest_rows_in_few_files(tmp_path):
    store = TimingStore(tmp_path, "GPU", max_rows=10)
    for m in range(1, 61):
        store.append([timing(m)])
    assert stored_m(store) == list(range(51, 61))
    assert len(list(store.folder.glob("*.parquet"))) <= MAX_FILES


def test_many_writers_lose_nothing(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda m: TimingStore(tmp_path, "GPU").append([timing(m)]), range(1, 81)))
    assert sorted(stored_m(TimingStore(tmp_path, "GPU"))) == list(range(1, 81))


def test_a_corrupt_file_costs_only_its_own_rows(tmp_path, caplog):
    store = TimingStore(tmp_path, "GPU")
    store.append([timing(1)])
    (store.folder / "0.parquet").write_text("cut off")
    assert stored_m(store) == [1]
    assert "0.parquet" in caplog.text


def test_a_folder_that_cannot_be_written_costs_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    store = TimingStore(tmp_path / "file", "GPU")
    store.append([timing(1)])
    assert store.tables() == []
    assert "not stored" in caplog.text


def test_each_gpu_has_its_own_folder_inside_the_store(tmp_path):
    folders = {TimingStore(tmp_path, name).folder for name in ("a b", "a/b", "..", "A_B")}
    assert len(folders) == 4
    assert {folder.resolve().parent for folder in folders} == {tmp_path.resolve()}


def test_a_flipped_bit_is_noticed_or_changes_nothing(tmp_path):
    store = TimingStore(tmp_path, "GPU")
    store.append(stored := [replace(timing(m), latency_us=1.5 * m) for m in range(1, 9)])
    (path,) = store.folder.glob("*.parquet")
    whole, draw = path.read_bytes(), Random(0).randrange
    for _ in range(200):
        damaged = bytearray(whole)
        damaged[draw(len(whole))] ^= 1 << draw(8)
        path.write_bytes(damaged)
        assert [row for table in store.tables() for row in table] in ([], stored)


def test_a_corrupt_file_warns_only_once(tmp_path, caplog):
    store = TimingStore(tmp_path, "GPU")
    store.append([timing(1)])
    (store.folder / "0.parquet").write_text("cut off")
    assert stored_m(store) == stored_m(store) == [1]
    assert len(caplog.records) == 1


@pytest.mark.parametrize("name", ["0.parquet", "9.parquet"])
def test_merging_leaves_a_file_of_a_newer_format(tmp_path, name):
    store = TimingStore(tmp_path, "GPU")
    store.folder.mkdir()
    newer = rows_of([timing(99)]).replace_schema_metadata({FORMAT_KEY: b"2"})
    pq.write_table(newer, store.folder / name)
    before = (store.folder / name).read_bytes()
    for m in range(1, 20):
        store.append([timing(m)])
    assert stored_m(store) == list(range(1, 20))
    assert (store.folder / name).read_bytes() == before


def test_a_long_name_is_held_once_however_many_rows_have_it(tmp_path):
    store = TimingStore(tmp_path, "GPU")
    store.append([replace(timing(1), candidate=replace(TOYS[0], family="x" * 10_000))] * 1000)
    assert store.tables()[0].rows.nbytes < 1_000_000


def test_each_row_keeps_its_own_names_through_a_merge(tmp_path):
    store = TimingStore(tmp_path, "GPU")
    rows = [replace(timing(1), candidate=each) for each in TOYS]
    for row in rows:
        store.append([row, rows[0]])
    assert list(store.tables()[0])[::2] == rows
