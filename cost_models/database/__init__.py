"""Latencies of whole operators, from aiconfigurator's published tables and from our own."""

from autotune_model.cost_models.database.answers import (
    CorruptTableError,
    EmpiricalNotImplementedError,
    Estimate,
    MissError,
    MissingSystemFlopsError,
    PerfDataNotAvailableError,
)
from autotune_model.cost_models.database.estimator import Estimates, Estimator, PerfDatabase

__all__ = [
    "CorruptTableError",
    "EmpiricalNotImplementedError",
    "Estimate",
    "Estimates",
    "Estimator",
    "MissError",
    "MissingSystemFlopsError",
    "PerfDataNotAvailableError",
    "PerfDatabase",
]
