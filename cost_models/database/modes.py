"""Each mode as a list of steps."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from autotune_model.cost_models.database import selection
from autotune_model.cost_models.database.answers import PROVENANCES
from autotune_model.cost_models.database.catalog import Catalog
from autotune_model.cost_models.database.empirical import Empirical
from autotune_model.cost_models.database.empirical_experts import EmpiricalExperts
from autotune_model.cost_models.database.grid import Grid
from autotune_model.cost_models.database.ladder import Donor, Request, donors
from autotune_model.cost_models.database.learned import Learned, LearnedFit
from autotune_model.cost_models.database.once import Once
from autotune_model.cost_models.database.operators import MOE, OPERATORS, PROFILES, Rates
from autotune_model.cost_models.database.silicon import Silicon
from autotune_model.cost_models.database.static_fp8 import STATIC_FP8
from autotune_model.cost_models.database.steps import (
    DenseStep,
    Model,
    SpeedOfLightStep,
    Step,
    TableStep,
)

MODES = ("LEARNED", "SILICON", "HYBRID", "EMPIRICAL", "SOL")
_BACKENDS_THAT_OMIT_GATING = ("sglang", "vllm")


class StepBuilder:
    """Grids and fits depend on their rows alone, so requests share them."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._once = Once()

    def steps(self, request: Request, rates: Rates) -> Iterator[Step]:
        if request.mode == "SOL":
            yield SpeedOfLightStep(request.operator, rates)
        if request.mode in ("SILICON", "HYBRID"):
            for own in donors(self._catalog, request._replace(policy=frozenset())):
                yield from self._silicon_steps(request, own)
        if request.mode in ("HYBRID", "EMPIRICAL"):
            request = request._replace(policy=request.policy - {"xgpu"})
        if request.mode in ("HYBRID", "EMPIRICAL", "LEARNED"):
            for donor in donors(self._catalog, request):
                for step in self._estimating_steps(request, rates, donor):
                    yield DenseStep(step, rates) if "xop" in donor.rungs else step

    def _silicon_steps(self, request: Request, own: Donor) -> Iterator[TableStep]:
        for grid, is_low_latency in self._grids(request, own, is_learned=False):
            yield self._silicon_step(grid, is_low_latency)

    def _silicon_step(self, grid: Grid, is_low_latency: bool) -> TableStep:
        silicon = self._once.get((Silicon, grid), partial(Silicon, grid))
        needs_site = grid.operator is MOE
        return TableStep(grid, silicon, "silicon", "silicon", needs_site, False, is_low_latency)

    def _estimating_steps(
        self, request: Request, rates: Rates, donor: Donor
    ) -> Iterator[TableStep]:
        is_learned = request.mode == "LEARNED"
        source = "learned" if is_learned else "empirical"
        provenance = max({source, *donor.rungs}, key=PROVENANCES.index)
        on_known_sites = []
        for grid, is_low_latency in self._grids(request, donor, is_learned):
            if is_learned and not donor.rungs:
                yield replace(self._silicon_step(grid, is_low_latency), needs_row=True)
            build = partial(self._model, request, rates, donor, grid)
            model = self._once.get((source, grid, request.dtype, rates), build)
            needs_site = grid.operator is MOE
            step = TableStep(grid, model, source, provenance, needs_site, False, is_low_latency)
            on_known_sites.append(step)
            yield step
        if donor.key.op != MOE.name:
            return
        if is_learned and not donor.rungs and donor.key.backend in _BACKENDS_THAT_OMIT_GATING:
            yield from self._silicon_steps(request, donor)
        if "xshape" in request.policy:
            provenance = max(provenance, "xshape", key=PROVENANCES.index)
            for step in on_known_sites:
                # aiconfigurator borrows only from the ordinary kernel, however much slower.
                if is_learned or not step.is_low_latency:
                    yield replace(step, needs_site=False, provenance=provenance)

    def _model(self, request: Request, rates: Rates, donor: Donor, grid: Grid) -> Model:
        if request.mode == "LEARNED":
            return Learned(self._once.get((LearnedFit, grid), partial(LearnedFit, grid)), rates)
        empirical = EmpiricalExperts if grid.operator is MOE else Empirical
        if "xprofile" not in donor.rungs:
            return empirical(grid, rates, rates, 1.0)
        dtypes = (request.dtype, donor.dtypes[0])
        ours, theirs = (grid.operator.levels[PROFILES[dtype][:2]] for dtype in dtypes)
        return empirical(grid, rates, grid.rates, ours / theirs)

    def _grids(
        self, request: Request, donor: Donor, is_learned: bool
    ) -> Iterator[tuple[Grid, bool]]:
        """The low-latency kernel's first, where there is one that could serve the request."""
        may_be_low_latency = (
            donor.key.op == MOE.name
            and donor.dtypes == (request.dtype,) == (selection.LOW_LATENCY_DTYPE,)
            and "kernel_source" not in dict(donor.labels)
        )
        for is_low_latency in (True, False) if may_be_low_latency else (False,):
            rows_key = (donor._replace(rungs=frozenset()), is_learned, is_low_latency)
            if grid := self._once.get(rows_key, partial(self._grid, *rows_key)):
                yield grid, is_low_latency

    def _grid(self, donor: Donor, is_learned: bool, is_low_latency: bool) -> Grid | None:
        key, labels, dtypes, _ = donor
        operator, table = OPERATORS[key.op], self._catalog.rows(key)
        if dtypes == (STATIC_FP8,):
            table = self._catalog.static_fp8_rows(key) or table
        rows = selection.pooled(
            [selection.rows_of(table, dtype, dict(labels), is_low_latency) for dtype in dtypes]
        )
        if not len(rows):
            return None
        if is_learned:
            rows = selection.fastest_kernels(rows, operator)
        elif operator is MOE:
            rows = selection.with_either_gating(rows)
        rates = self._catalog.card(key.card).rates(dtypes[0], key.backend)
        assert rates is not None, "the ladder offers only dtypes that have rates"
        named = [rows["distribution"][0].as_py() if n == "distribution" else v for n, v in labels]
        kernel = [selection.LOW_LATENCY_KERNEL] if is_low_latency else []
        return Grid(" / ".join([*key, ", ".join(dtypes), *named, *kernel]), operator, rows, rates)
