import pytest

from autotune_model.cost_models.tables import SHIPPED_FOLDER, read_table
from autotune_model.runners.unified import UnifiedRunner
from autotune_model.tactics.known_devices import known_device


@pytest.mark.parametrize("path", sorted(SHIPPED_FOLDER.glob("*.parquet")), ids=lambda p: p.stem)
def test_shipped_tables_are_of_the_kernels_that_ship(path):
    """Rows of another version are only a weak prior, so a changed kernel needs a new table."""
    table = read_table(path)
    row = next(iter(table))
    timed = {(each.family, each.version) for each in table.candidates}
    runner = UnifiedRunner(allowed_backends="cutedsl,cuda_core,cutlass")
    listed = runner.candidates(row.problem, known_device(row.device_name))
    assert {(each.family, each.version) for each in listed} <= timed
    # And the predictor must read the rows with the geometry that it is asked about.
    assert set(listed) <= set(table.candidates)
