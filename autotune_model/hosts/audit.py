"""Follows our search with the host's full sweep, to measure what the search saved and lost."""

import math
import time

from autotune_model.hosts.audit_row import audit_row
from autotune_model.hosts.bench import SweepRun
from autotune_model.hosts.describe import Field
from autotune_model.hosts.session import Session
from autotune_model.tactics.measurement import Measurement


def audit(
    session: Session, run: SweepRun, field: Field, device_name: str, winner: int
) -> dict[int, float]:
    """The host's own timing of each tactic, from which it then takes the best."""
    sweep, problem = run.sweep, field.problem
    candidates = field.finalists | field.others | field.with_roofline
    ours_us = {position: run.latency_us(position) for position in run.samples_us}
    began_s, positions = time.perf_counter(), range(len(sweep.entries))
    run.prepare(positions, compiles=any(each.compile_key for each in candidates.values()))
    swept_us = {position: run.host_time_us(position) for position in positions}
    sweep_s = time.perf_counter() - began_s
    best = min(swept_us, key=swept_us.__getitem__)
    sound = [i for i in candidates if swept_us[i] < math.inf]
    if winner not in sound:
        return swept_us
    noise = abs(run.host_time_us(best) / swept_us[best] - 1)
    session.swept += [
        Measurement(device_name, problem, candidates[i], swept_us[i], (), sweep.timer.mode)
        for i in sound
    ]
    timed = [i for i in sound if ours_us.get(i, math.inf) < math.inf]
    row = audit_row(problem, candidates, timed, winner, swept_us, noise, sweep_s)
    session.ops[sweep.op].audits.append(row)
    return swept_us
