"""Whose rows an estimate may use when it has none of its own, in order of trust."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from autotune_model.cost_models.database.answers import RUNGS
from autotune_model.cost_models.database.catalog import Card, Catalog
from autotune_model.cost_models.database.operators import GEMM, PROFILES, Operator
from autotune_model.cost_models.database.rows import TableKey
from autotune_model.cost_models.database.static_fp8 import STATIC_FP8
from autotune_model.tactics.errors import InputError

PRESETS = {
    "off": (),
    "conservative": ("xshape",),
    "balanced": ("xshape", "xquant"),
    "aggressive": RUNGS,
}


class Request(NamedTuple):
    """All that an answer depends on but the sizes, so also the key that it is cached under."""

    card: str
    backend: str
    version: str | None
    operator: Operator
    dtype: str
    labels: tuple[tuple[str, str], ...]  # Further (column, value) pairs that rows must have.
    mode: str
    policy: frozenset[str]


class Donor(NamedTuple):
    key: TableKey
    labels: tuple[tuple[str, str], ...]
    dtypes: tuple[str, ...]  # Of one profile.
    rungs: frozenset[str]  # Empty for the query's own rows.


def parse_policy(policy: str | Iterable[str] | None) -> frozenset[str]:
    """Presets and rungs, in a list or between commas. None means all, and an empty list none."""
    if policy is None:
        return frozenset(RUNGS)
    rungs: set[str] = set()
    for word in policy.split(",") if isinstance(policy, str) else policy:
        name = word.strip().lower()
        if name not in PRESETS and name not in RUNGS:
            choices = ", ".join([*PRESETS, *RUNGS])
            raise InputError(f"unknown transfer policy {word!r}; choose from {choices}")
        rungs.update(PRESETS.get(name, (name,)))
    return frozenset(rungs)


def donors(catalog: Catalog, request: Request) -> Iterator[Donor]:
    """The query's own rows, then each permitted donor. A table is read only when it is reached."""
    same_operator = [(), ("xquant",), ("xgpu",), ("xgpu", "xquant")]
    same_operator += [("xprofile",), ("xgpu", "xprofile")]
    # No dense row is of an expert kernel, so a query that names its kernel stops short of them.
    may_be_dense = request.operator is not GEMM and "kernel_source" not in dict(request.labels)
    dense = [(*rungs, "xop") for rungs in same_operator] if may_be_dense else []
    for rungs in map(frozenset, same_operator + dense):
        if not rungs <= request.policy:
            continue
        op, labels = ("gemm", ()) if "xop" in rungs else (request.operator.name, request.labels)
        own_card = catalog.card(request.card)
        for card in _other_cards(catalog, own_card) if "xgpu" in rungs else [own_card]:
            if key := card.table_key(request.backend, request.version, op):
                present = catalog.labels(key, "dtype")
                if request.dtype == STATIC_FP8 and catalog.static_fp8_rows(key):
                    present.append(STATIC_FP8)
                usable = [dtype for dtype in present if card.rates(dtype, key.backend)]
                dtypes = _donor_dtypes(request.dtype, usable, rungs, op)
                if dtypes and op == "moe" and "xquant" in rungs:
                    # The nearest expert shape is sought in all of them at once.
                    yield Donor(key, labels, tuple(dtypes), rungs)
                else:
                    yield from (Donor(key, labels, (dtype,), rungs) for dtype in dtypes)


def _donor_dtypes(dtype: str, present: list[str], rungs: frozenset[str], op: str) -> list[str]:
    def difference(other: str) -> tuple[float, ...]:
        ours, theirs = PROFILES[dtype], PROFILES[other]
        apart = abs(ours.speedup - theirs.speedup), abs(ours.element_bytes - theirs.element_bytes)
        return apart if op == "gemm" else (sum(apart),)

    if "xprofile" in rungs:
        return sorted((other for other in present if any(difference(other))), key=difference)
    if "xquant" in rungs:
        return [other for other in present if other != dtype and not any(difference(other))]
    return [dtype] if dtype in present else []


def _other_cards(catalog: Catalog, own: Card) -> list[Card]:
    """The nearest architecture first, as it runs the same kernels; then the nearest rates."""

    def difference(card: Card) -> tuple[float, float]:
        versions_apart = abs(card.facts.get("sm_version", 0) - own.facts.get("sm_version", 0))
        shared = [name for name in own.facts if name in card.facts]
        return versions_apart, sum(abs(math.log(card.facts[f] / own.facts[f])) for f in shared)

    return sorted((card for card in catalog.cards() if card.name != own.name), key=difference)
