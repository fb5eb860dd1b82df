"""The one search: time the tactics most worth timing, until no other is likely to win."""

from autotune_model.search.loop import EFFORTS, Bench, Effort, Failure, Outcome, Search

__all__ = ["EFFORTS", "Bench", "Effort", "Failure", "Outcome", "Search"]
