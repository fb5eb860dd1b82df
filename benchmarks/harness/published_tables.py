"""aiconfigurator's installed tables, cut-down copies of them, and its own estimator."""

import logging
import shutil
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from autotune_model.cost_models.arrays import Floats, Ints
from autotune_model.cost_models.database.operators import GATED, OPERATORS
from autotune_model.cost_models.database.rows import read_published, rows_where

VERSIONS = {"trtllm": "1.3.0rc20", "sglang": "0.5.14", "vllm": "0.24.0"}
BLACKWELL = ("b200_sxm", "gb200", "b300_sxm", "gb300", "rtx_pro_6000_server")


def systems_folder() -> Path:
    return Path(str(files("aiconfigurator_core") / "systems"))


def table_path(root: Path, system: str, backend: str = "trtllm", op: str = "gemm") -> Path:
    return root / "data" / system / op / backend / VERSIONS[backend] / f"{op}_perf.parquet"


def copy_system(root: Path, system: str, backend: str = "trtllm") -> Path:
    """Describe the card under ``root``, and return where its GEMM table would go."""
    path = table_path(root, system, backend)
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(systems_folder() / f"{system}.yaml", root)
    return path


def measured(
    system: str, backend: str = "trtllm", op: str = "gemm", **labels: str
) -> tuple[Ints, Floats]:
    """[row, size] and each row's latency in milliseconds."""
    operator = OPERATORS[op]
    rows: pa.Table = read_published(table_path(systems_folder(), system, backend, op), operator)
    rows = rows_where(rows, {"dtype": "nvfp4", **labels})
    sizes = np.column_stack([rows[name].to_numpy() for name in operator.columns])
    return sizes, rows["latency"].to_numpy()


def error_percent(estimated: Floats, actual: Floats) -> dict[str, float]:
    """A miss counts as 100% wrong."""
    errors = 100 * np.nan_to_num(np.abs(estimated / actual - 1), nan=1)
    levels = {"median": 50, "p90": 90, "worst": 100}
    return {name: round(float(np.percentile(errors, level)), 2) for name, level in levels.items()}


class Aiconfigurator:
    """The real package, with its shared layer off so that it sees the same rows as we do."""

    def __init__(
        self,
        root: Path,
        system: str,
        mode: str,
        backend: str = "trtllm",
        dtype: str = "nvfp4",
        version: str | None = None,
    ) -> None:
        from aiconfigurator_core.sdk import common, engine, perf_database
        from aiconfigurator_core.sdk.operations import GEMM, MoE

        logging.getLogger("aiconfigurator_core").setLevel("ERROR")  # Copies lack its sidecar files.
        self._engine, self._common, self._gemm, self._moe = engine, common, GEMM, MoE
        self._dtype = dtype
        self._database = perf_database.get_database_view(
            system,
            backend,
            version or VERSIONS[backend],
            str(root),
            database_mode=mode,
            shared_layer=False,
        )

    def operator(self, *site: int, distribution: str = "balanced") -> Any:
        """``site`` is a GEMM's or a MoE's sizes, in our order and without the tokens."""
        if len(site) == 2:
            return self._gemm("gemm", 1.0, *site, self._common.GEMMQuantMode[self._dtype])
        *shape, matrices = site
        dtype = self._common.MoEQuantMode[self._dtype]
        return self._moe("moe", 1.0, *shape, dtype, distribution, 1, is_gated=matrices == GATED)

    def ask(self, operator: Any, m: int) -> float:
        return float(operator._engine_query(self._database, x=m))

    def one(self, tokens: int, *site: int, distribution: str = "balanced") -> float:
        """NaN for a miss."""
        from aiconfigurator_core.sdk import errors

        try:
            return self.ask(self.operator(*site, distribution=distribution), tokens)
        except (errors.PerfDataNotAvailableError, errors.EmpiricalNotImplementedError):
            return np.nan

    def as_json(self, operators: Sequence[Any]) -> str:
        return str(self._engine.build_ops_json(operators))

    def ask_rust(self, calls: Sequence[tuple[str, int]]) -> list[Any]:
        """Its lowest entry point: a list of operators, as JSON, at one token count."""
        evaluate = self._engine._probe_handle_for(self._database, None).evaluate_ops_json
        return [evaluate(text, is_context=True, batch_size=1, s=1, x=m) for text, m in calls]
