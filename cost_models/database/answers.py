"""What a query gives: an estimate that says where it came from, or a typed miss."""

from typing import NamedTuple

from autotune_model.tactics.errors import InputError

# From most to least trusted. The x names are the rungs of the transfer ladder.
RUNGS = ("xshape", "xquant", "xgpu", "xprofile", "xop")
PROVENANCES = ("silicon", "learned", "empirical", *RUNGS, "sol")

MEASURED, INTERPOLATED, EXTRAPOLATED = range(3)
COVERAGES = ("measured", "interpolated", "extrapolated")

# Newer collectors tune first, and write the backend that won as the row's kernel_source.
_WINNERS = {f"nvfp4_{name}": name for name in ("cutlass", "cublaslt", "cutedsl", "cuda_core")}


class Estimate(NamedTuple):  # Several times quicker to make than a frozen dataclass.
    latency_ms: float
    provenance: str  # The least trusted source that was used.
    coverage: str
    source: str  # The method: "silicon", "learned", "empirical" or "sol".
    table: str | None  # The rows that were read.
    kernel_source: str | None = None  # Of the row, when the answer is a measured one.

    @property
    def winning_backend(self) -> str | None:
        return _WINNERS.get(self.kernel_source or "")


class MissError(LookupError):
    """The tables hold no answer. The subclasses carry aiconfigurator's names."""


class PerfDataNotAvailableError(MissError):
    """SILICON lacks the table, the dtype, or a site near enough."""


class EmpiricalNotImplementedError(MissError):
    """There are no rows to estimate from, and the policy permits no donor that has any."""


class MissingSystemFlopsError(MissError):
    """The card has no peak rate for this dtype."""


class CorruptTableError(InputError):
    """A file cannot be trusted. This is never a miss, so no mode falls back from it."""
