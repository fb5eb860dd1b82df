"""Times a sweep's finalists side by side, and for as long as another rank's would be timed."""

import math

from autotune_model.hosts.bench import SweepRun
from autotune_model.hosts.stepping_aside import MAX_RACED

# For each finalist, in up to as many launches as the host would make.
HEAT_US, FINAL_US = 80.0, 600.0
MAX_FINALISTS = 3
CLOSE = 1.05


def final(run: SweepRun, finalists: list[int], least_us: float) -> int | None:
    """The winner's position, or None if all fail. None of them is faster than ``least_us``."""
    is_compared = run.sweep.is_compared
    if len(finalists) == 1 and finalists[0] in run.samples_us and not is_compared:
        return finalists[0]
    if not finalists:
        return None
    # Among many, or where nothing is known of their speed, a short heat comes first.
    known_us = min(map(run.latency_us, finalists))
    known_us = known_us if known_us < math.inf else least_us
    has_heat = len(finalists) > MAX_RACED or not known_us
    launches = _launches(run, HEAT_US if has_heat else FINAL_US, known_us)
    close = _closest(run, finalists, launches, known_us, starts_over=True)
    if close and run.has_short_timer:
        known_us = run.latency_us(close[0])
        wanted = _launches(run, FINAL_US, known_us)
        is_unsure = len(close) > 1 and launches == 1
        if is_unsure or (has_heat and wanted > launches and (is_compared or len(close) > 1)):
            close = _closest(run, close, wanted, known_us, starts_over=wanted > launches)
    return close[0] if close else None


def _launches(run: SweepRun, budget_us: float, latency_us: float) -> int:
    if latency_us >= FINAL_US:
        return 1
    return int(min(max(budget_us / (latency_us or math.inf), 2), run.sweep.timer.repeats))


def _closest(
    run: SweepRun, positions: list[int], launches: int, expected_us: float, starts_over: bool
) -> list[int]:
    """Times them, and gives those near the best, the best first."""
    for position in positions if starts_over else ():
        if run.latency_us(position) < math.inf:
            del run.samples_us[position]
    run.time_us(positions, [launches] * len(positions), [expected_us] * len(positions))
    ranked = sorted(positions, key=run.latency_us)
    limit_us = CLOSE * run.latency_us(ranked[0])
    return [each for each in ranked[:MAX_FINALISTS] if run.latency_us(each) < limit_us]
