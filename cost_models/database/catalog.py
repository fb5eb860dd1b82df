"""Finds the cards and tables under some paths, and reads each when it is first needed."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa

from autotune_model.cost_models.database.answers import CorruptTableError
from autotune_model.cost_models.database.once import Once
from autotune_model.cost_models.database.operators import OPERATORS, PROFILES, Rates
from autotune_model.cost_models.database.rows import (
    OUR_BACKEND,
    TableKey,
    card_name,
    read_any,
    read_published,
)
from autotune_model.cost_models.database.static_fp8 import (
    STATIC_FP8,
    scale_table_beside,
    static_fp8_rows,
)
from autotune_model.cost_models.table_schema import arrow_of
from autotune_model.cost_models.tables import SHIPPED_FOLDER, shipped_card
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.known_devices import known_device

INSTALL_HINT = "pip install 'autotune-model[tables]' adds NVIDIA's tables"


@dataclass(frozen=True)
class Card:
    name: str
    facts: Mapping[str, float]  # Named as in a system file: mem_bw, fp4_tc_flops and so on.
    tables: Mapping[TableKey, Sequence[Path | pa.Table]]

    def rates(self, dtype: str, backend: str) -> Rates | None:
        if dtype not in PROFILES:
            return None
        element_bytes, _, peak = PROFILES[dtype]
        if backend == OUR_BACKEND and peak not in self.facts:
            peak = PROFILES["bfloat16"].peak  # Our kernels decode what the tensor cores lack.
        if peak not in self.facts:
            return None
        device = known_device(self.name)
        sm_count = 1 if device is None else device.sm_count  # With 1, there are no waves.
        return Rates(self.facts[peak] / 1000, self.facts["mem_bw"] / 1000, element_bytes, sm_count)

    def table_key(self, backend: str, version: str | None, op: str) -> TableKey | None:
        """With no version, the newest; one with a GEMM table first, as the rest are partial."""
        keys = [
            key
            for key in self.tables
            if (key.backend, key.op) == (backend, op) and version in (None, key.version)
        ]
        return max(
            keys,
            key=lambda key: (key._replace(op="gemm") in self.tables, _version_order(key.version)),
            default=None,
        )


def default_paths() -> list[Path]:
    # Locating the package does not import it.
    spec = find_spec("aiconfigurator_core")
    published = [Path(spec.origin).parent / "systems"] if spec and spec.origin else []
    return [*published, *sorted(SHIPPED_FOLDER.glob("*.parquet"))]


class Catalog:
    """A path is one of aiconfigurator's systems folders, a parquet file, or a folder of them."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._system_files: dict[str, list[Path]] = {}
        self._loose_files: list[Path] = []
        self._once = Once()
        for path in paths:
            systems = [file for file in sorted(path.glob("*.yaml")) if _is_system_file(file)]
            for file in systems:
                self._system_files.setdefault(card_name(file.stem), []).append(file)
            if not systems:
                self._loose_files += _parquet_files(path)

    def card(self, system: str) -> Card:
        name = card_name(system)
        return self._once.get(("card", name), lambda: self._card(name))

    def cards(self) -> list[Card]:
        names = dict.fromkeys([*self._system_files, *(key.card for key, _ in self._loose())])
        return [self.card(name) for name in names]

    def rows(self, key: TableKey) -> pa.Table:
        def read() -> pa.Table:
            operator = OPERATORS[key.op]
            parts = [
                read_published(part, operator) if isinstance(part, Path) else part
                for part in self.card(key.card).tables[key]
            ]
            file = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
            rows = pa.concat_tables(parts, promote_options="default")
            return rows.append_column("file", arrow_of(file))

        return self._once.get(key, read)

    def static_fp8_rows(self, key: TableKey) -> pa.Table | None:
        """None unless they have to be derived, and can be."""
        files = [part for part in self.card(key.card).tables[key] if isinstance(part, Path)]
        scales = [path for path in map(scale_table_beside, files) if path.exists()]
        if key.op != "gemm" or not scales or STATIC_FP8 in self.labels(key, "dtype"):
            return None
        return self._once.get((key, STATIC_FP8), lambda: static_fp8_rows(self.rows(key), scales[0]))

    def labels(self, key: TableKey, column: str) -> list[str]:
        """In the order of their first rows."""
        return list(self._once.get((key, column), self.rows(key)[column].unique).to_pylist())

    def _loose(self, card: str | None = None) -> list[tuple[TableKey, pa.Table]]:
        """A shipped file is named after its card, so it need not be read for another."""
        return [
            part
            for file in self._loose_files
            if card is None
            or file.parent != SHIPPED_FOLDER
            or card_name(shipped_card(file)) == card
            for part in self._file_parts(file)
        ]

    def _file_parts(self, file: Path) -> list[tuple[TableKey, pa.Table]]:
        return self._once.get(file, lambda: list(read_any(file)))

    def _card(self, name: str) -> Card:
        facts: dict[str, float] = {}
        tables: dict[TableKey, list[Path | pa.Table]] = {}
        for file in self._system_files.get(name, ()):
            stated_facts, folder = _read_system_file(file)
            facts = facts or stated_facts
            for op in OPERATORS:
                for path in sorted(folder.glob(f"{op}/*/*/{op}_perf.parquet")):
                    key = TableKey(name, path.parent.parent.name, path.parent.name, op)
                    tables.setdefault(key, []).append(path)
        for key, rows in self._loose(name):
            if key.card == name:
                tables.setdefault(key, []).append(rows)
        facts = facts or _datasheet_facts(name)
        if not facts and not tables:
            systems = [files[0].stem for files in self._system_files.values()]
            systems += sorted({key.card for key, _ in self._loose()} - set(self._system_files))
            choices = f"the tables have {', '.join(systems)}" if systems else INSTALL_HINT
            raise InputError(f"unknown system {name!r}; {choices}")
        return Card(name, facts, tables)


def _is_system_file(file: Path) -> bool:
    return (file.parent / "data" / file.stem).is_dir() or b"mem_bw" in file.read_bytes()


def _parquet_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    wanted = [f"{op}_perf" for op in OPERATORS]
    files = sorted(path.rglob("*.parquet"))
    files = [file for file in files if file.stem in wanted or not file.stem.endswith("_perf")]
    if not files:
        raise InputError(f"{path}: no system files or perf tables here")
    return files


def _read_system_file(file: Path) -> tuple[dict[str, float], Path]:
    import yaml  # Not in the base install: only aiconfigurator's folders need it.

    try:
        system = yaml.safe_load(file.read_bytes())
        gpu = system["gpu"]
        names = ["mem_bw", *(name for name in gpu if name.endswith(("_flops", "sm_version")))]
        facts = {name: float(gpu[name]) for name in names}
        folder = file.parent / system.get("data_dir", f"data/{file.stem}")
    except (OSError, yaml.YAMLError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise CorruptTableError(f"{file}: not a readable system file: {error!r}") from None
    if not facts["mem_bw"] or not all(0 <= value < math.inf for value in facts.values()):
        raise CorruptTableError(f"{file}: rates must be positive numbers")
    return {name: value for name, value in facts.items() if value}, folder


def _datasheet_facts(name: str) -> dict[str, float]:
    device = known_device(name)
    if device is None:
        return {}
    return {
        "sm_version": device.sm_version,
        "mem_bw": device.memory_bytes_per_s,
        "bfloat16_tc_flops": device.fp16_flops,
        "fp8_tc_flops": 2 * device.fp16_flops,
        **({"fp4_tc_flops": device.fp4_flops} if device.fp4_flops else {}),
    }


def _version_order(version: str) -> tuple[list[int], bool, list[int]]:
    numbers = [int(digits) for digits in re.findall(r"\d+", version)]
    return numbers[:3], "rc" not in version, numbers[3:]
