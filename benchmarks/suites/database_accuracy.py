"""The perf database's error on held-out rows, beside aiconfigurator's, and of each transfer."""

import argparse
import zlib
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from autotune_model.cost_models.arrays import Ints
from autotune_model.cost_models.database import PerfDatabase
from benchmarks.harness.published_tables import (
    BLACKWELL,
    Aiconfigurator,
    copy_system,
    error_percent,
    measured,
    systems_folder,
    table_path,
)

FOLDS = 5
Result = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> tuple[list[Result], Result]:
    rows = [held_out("b200_sxm", "trtllm", split) for split in ("site", "n", "k", "m", "pow2")]
    rows += [held_out("b200_sxm", backend, "site") for backend in ("sglang", "vllm")]
    rows += [held_out(system, "trtllm", "site") for system in BLACKWELL[1:]]
    rows += [*_without_each_card(), *_without_nvfp4(), *_moe_without_rows()]
    return rows, {row["case"]: {k: v for k, v in row.items() if k != "case"} for row in rows}


def folds(sizes: Ints, split: str) -> Ints:
    """Each row's fold, or -1 if it is never held out."""
    if split == "site":
        names = (",".join(map(str, site)) for site in sizes[:, 1:].tolist())
        return np.array([zlib.crc32(name.encode()) % FOLDS for name in names])
    if split == "pow2":
        return np.where(sizes[:, 0] & (sizes[:, 0] - 1), 0, -1)
    values, position = np.unique(sizes[:, "mnk".index(split)], return_inverse=True)
    return np.where((position == 0) | (position == len(values) - 1), -1, position % FOLDS)


def held_out(system: str, backend: str, split: str) -> Result:
    """Each side is given a table file from which the test rows are gone."""
    table = _published(system, backend)
    table = table.filter(pc.equal(table["gemm_dtype"], "nvfp4"))
    sizes, actual_ms = measured(system, backend)
    fold = folds(sizes, split)
    ours_ms, theirs_ms = np.zeros((2, len(fold)))
    for is_test in (fold == number for number in np.unique(fold[fold >= 0])):
        with TemporaryDirectory() as folder:
            pq.write_table(table.filter(~is_test), copy_system(Path(folder), system, backend))
            ours = PerfDatabase([folder]).estimator(system, backend=backend)
            ours_ms[is_test] = ours.many(sizes[is_test]).latency_ms
            theirs = Aiconfigurator(Path(folder), system, "SILICON", backend)
            theirs_ms[is_test] = [theirs.one(*query) for query in sizes[is_test].tolist()]
    return {
        "case": f"{system} {backend}, by {split}",
        "learned": error_percent(ours_ms[fold >= 0], actual_ms[fold >= 0]),
        "aiconfigurator": error_percent(theirs_ms[fold >= 0], actual_ms[fold >= 0]),
    }


def _without_each_card() -> Iterator[Result]:
    for system in BLACKWELL:
        with TemporaryDirectory() as folder:
            for card in BLACKWELL:
                path = copy_system(Path(folder), card)
                if card != system:
                    path.symlink_to(table_path(systems_folder(), card))
            yield _transfer(f"xgpu to {system}", PerfDatabase([folder]), system, ("LEARNED", "SOL"))


def _without_nvfp4() -> Iterator[Result]:
    table = _published("b200_sxm")
    with TemporaryDirectory() as folder:
        others = table.filter(pc.not_equal(table["gemm_dtype"], "nvfp4"))
        pq.write_table(others, copy_system(Path(folder), "b200_sxm"))
        yield _transfer("xprofile", PerfDatabase([folder]), "b200_sxm", ("LEARNED", "EMPIRICAL"))


def _transfer(case: str, database: PerfDatabase, system: str, modes: tuple[str, ...]) -> Result:
    sizes, actual_ms = measured(system)
    answers = {mode.lower(): database.estimator(system, mode=mode).many(sizes) for mode in modes}
    errors = {mode: error_percent(a.latency_ms, actual_ms) for mode, a in answers.items()}
    return {"case": case, "donor": answers["learned"][0].table, **errors}


def _moe_without_rows() -> Iterator[Result]:
    """xshape holds out whole expert shapes, with all their TP and EP sizes; xop the whole table."""
    sizes = measured("b200_sxm", op="moe", distribution="balanced")[0]
    # A query with two kernels counts once, and is judged by the kernel that serves it.
    once = np.unique(sizes, axis=0, return_index=True)[1]
    served = PerfDatabase([systems_folder()]).estimator("b200_sxm", op="moe", mode="SILICON")
    actual_ms = served.many(sizes).latency_ms
    table = _published("b200_sxm", op="moe")
    table = table.filter(
        (pc.field("moe_dtype") == "nvfp4") & (pc.field("distribution") == "balanced")
    )
    for rung, fold in (("xshape", folds(sizes[:, :5], "site")), ("xop", np.zeros(len(sizes)))):
        estimated_ms = {mode: np.zeros(len(fold)) for mode in ("learned", "empirical")}
        for is_test in (fold == number for number in np.unique(fold)):
            with TemporaryDirectory() as folder:
                copy_system(Path(folder), "b200_sxm").symlink_to(
                    table_path(systems_folder(), "b200_sxm")
                )
                path = table_path(Path(folder), "b200_sxm", op="moe")
                path.parent.mkdir(parents=True)
                pq.write_table(table.filter(~is_test), path)
                for mode, latency_ms in estimated_ms.items():
                    estimator = PerfDatabase([folder]).estimator("b200_sxm", op="moe", mode=mode)
                    latency_ms[is_test] = estimator.many(sizes[is_test]).latency_ms
        errors = {
            mode: error_percent(ms[once], actual_ms[once]) for mode, ms in estimated_ms.items()
        }
        yield {"case": f"moe by {rung}", **errors}


def _published(system: str, backend: str = "trtllm", op: str = "gemm") -> pa.Table:
    return pq.ParquetFile(table_path(systems_folder(), system, backend, op)).read()
