"""Searches one op's sweeps, bucket after bucket, in place of the host."""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from autotune_model.hosts import describe, devices
from autotune_model.hosts.answer import Answer
from autotune_model.hosts.audit import audit
from autotune_model.hosts.bench import Compiles, HostBench, ShortBench, StepAsideError, SweepRun
from autotune_model.hosts.cycles import Cycles
from autotune_model.hosts.final import final
from autotune_model.hosts.launcher import Launcher
from autotune_model.hosts.ranks import Ranks
from autotune_model.hosts.session import Learnt, Session, effort_named
from autotune_model.hosts.short_timer import ShortTimer
from autotune_model.hosts.sweep import Sweep
from autotune_model.tactics import settings
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.device import Device
from autotune_model.tactics.errors import TacticFailedError
from autotune_model.tactics.problem import Problem, layer_of

HOST_CAPTURE_S = 0.002  # Of one tactic's graph, on an H100's host.


class SweepSearch:
    def __init__(self, session: Session, op: str, is_nested: Callable[[], bool]) -> None:
        self._session, self._op, self._is_nested = session, op, is_nested
        self._layers: defaultdict[Problem, describe.LayerTactics] = defaultdict(
            describe.LayerTactics
        )
        self._compiles = Compiles()
        self._cycles = Cycles()
        self._uncompiled: set[str | None] = set()  # Keys whose compiles were counted as saved.
        self._short_timer: ShortTimer | None = None
        self._needs_host_timer = False

    def run(self, sweep: Sweep, group: Any) -> tuple[Answer | None, str | None]:
        """The answer, or else why the host must sweep this op from now on, if it must."""
        launcher = Launcher(sweep, lambda: self._timer_for(sweep), self._cycles)
        ranks = Ranks(launcher, group)
        latencies_us: Mapping[int, float] | None = None
        reason = None
        if not ranks.is_leader:
            latencies_us, reason = ranks.follow()
            self._session.ops[self._op].is_follower = True
        else:
            try:
                with self._session.guard(self._op):
                    try:
                        if not self._session.has_failed(self._op):
                            latencies_us = self._search(sweep, ranks)
                    except StepAsideError as error:
                        reason = str(error)
            finally:
                ranks.conclude((latencies_us, reason))
        if latencies_us is None:
            return None, reason
        errors = {
            i: error for i, error in launcher.errors.items() if latencies_us.get(i) == math.inf
        }
        return Answer({i: us / 1e3 for i, us in latencies_us.items()}, errors), None

    def release_memory(self) -> None:
        timer, self._short_timer = self._short_timer, None
        self._cycles.start_layer()
        if timer is not None:
            timer.close()

    def _timer_for(self, sweep: Sweep) -> ShortTimer:
        self._short_timer = self._short_timer or ShortTimer(sweep.timer)
        return self._short_timer

    def _search(self, sweep: Sweep, ranks: Ranks) -> Mapping[int, float] | None:
        began_s, summary = time.perf_counter(), self._session.ops[self._op]
        compiles_before, device = self._compiles.count, devices.named_device(sweep.inputs)
        is_short = sweep.timer.is_plain and device.sm_count > 0 and not self._needs_host_timer
        run = SweepRun(sweep, ranks, self._compiles, is_short, self._is_nested)
        problem, gemm = describe.problem_of(sweep), sweep.gemm()
        layer = self._layers[layer_of(problem)]
        field = describe.field_of(run, problem, gemm, layer)
        finalists, regrets = list(field.finalists), [0.0]
        latencies_us = dict.fromkeys(range(len(sweep.entries)), 0.0)
        groups = [(problem, field.others)]
        if gemm and field.with_roofline:
            groups.append((gemm.problem, field.with_roofline))
            self._note_prebuilt(gemm.is_prebuilt, field.with_roofline)
        for each, candidates in groups:
            if candidates and (found := self._search_group(run, device, each, candidates)):
                winner, regret, expected_us = found
                finalists.insert(0, winner)
                regrets.append(regret)
                latencies_us |= expected_us
        winner_or_none = final(run, finalists, layer.least_us(problem.m))
        self._needs_host_timer |= is_short and not run.has_short_timer
        if winner_or_none is None:
            return None
        winner, winner_us = winner_or_none, run.latency_us(winner_or_none)
        layer.winners_us[problem.m] = winner_us
        summary.problems += 1
        summary.tactics += len(sweep.entries)
        summary.tried += len(run.samples_us)
        summary.timings += run.timings
        summary.compiles += self._compiles.count - compiles_before
        summary.expected_regrets.append(max(regrets))
        summary.search_s += time.perf_counter() - began_s
        summary.estimated_sweep_s += self._sweep_s(sweep, field, latencies_us, winner_us)
        if self._session.is_auditing:
            return audit(self._session, run, field, device.name, winner)
        reported = {i: us for i in run.samples_us if (us := run.latency_us(i)) > winner_us}
        return _with_a_sound_tactic_of_each_runner(run, reported | {winner: winner_us}, winner_us)

    def _note_prebuilt(
        self, is_prebuilt: Callable[[int], bool] | None, candidates: Mapping[int, Candidate]
    ) -> None:
        if is_prebuilt is not None:
            ready = self._compiles.ready
            positions = {each.compile_key: position for position, each in candidates.items()}
            ready |= {key for key in positions.keys() - ready if is_prebuilt(positions[key])}

    def _search_group(
        self, run: SweepRun, device: Device, problem: Problem, candidates: Mapping[int, Candidate]
    ) -> tuple[int, float, dict[int, float]] | None:
        """The winner's position, its expected regret, and every tactic's expected latency."""
        positions, listed = list(candidates), list(candidates.values())
        effort = effort_named(settings.host_switch())
        if problem.is_gemm:
            device = devices.described_device(run.sweep.inputs)
        elif effort == "predict":
            effort = "default"  # With no roofline there is nothing to predict from.
        reads_tables = (
            "pyarrow" in sys.modules or problem.is_gemm or any(c.compile_key for c in listed)
        )
        search = self._session.search(device, run.sweep.timer.mode, effort, reads_tables)
        bench = HostBench(run, candidates)
        if run.has_short_timer:
            try:
                bench = ShortBench(run, candidates, self._timer_for(run.sweep).cost_us)
            except Exception:  # An older torch, or no memory to evict L2 with.
                run.has_short_timer = False
        try:
            trial, winner = search.run_trial(problem, listed, bench)
        except TacticFailedError:
            return None
        trial.latency_us[~trial.is_working] = math.inf
        learnt = Learnt(
            device.name, run.sweep.timer.mode, problem, listed, trial.latency_us.tolist()
        )
        self._session.learnt.append(learnt)
        gains = trial.belief.expected_gains(winner)[trial.is_working]
        expected_us = map(math.exp, trial.belief.mean.tolist())
        return positions[winner], float(gains.max()), dict(zip(positions, expected_us, strict=True))

    def _sweep_s(
        self,
        sweep: Sweep,
        field: describe.Field,
        latencies_us: Mapping[int, float],
        least_us: float,
    ) -> float:
        timer, compiles = sweep.timer, self._compiles
        kernels_us = sum(max(us, least_us) for us in latencies_us.values())
        seconds = (timer.warm_ups + timer.repeats) * kernels_us / 1e6
        seconds += len(latencies_us) * (timer.delay_us / 1e6 + HOST_CAPTURE_S * timer.is_graph)
        keys = {each.compile_key for group in field[1:] for each in group.values()} - {None}
        if compiles.count:
            round_s = compiles.seconds / compiles.rounds
            seconds += len(keys - self._uncompiled) * round_s / sweep.compile_workers
            self._uncompiled |= keys
        return seconds


def _with_a_sound_tactic_of_each_runner(
    run: SweepRun, reported: dict[int, float], winner_us: float
) -> dict[int, float]:
    """FlashInfer caches nothing while a runner shows it only failures, or nothing at all."""
    by_runner = defaultdict(list)
    for position, entry in enumerate(run.sweep.entries):
        by_runner[id(entry.runner)].append(position)
    for positions in by_runner.values() if len(by_runner) > 1 else ():
        runner = run.sweep.entries[positions[0]].runner
        shown = [reported[each] for each in positions if each in reported]
        if shown or getattr(runner, "_retry_empty_tactics", False):
            for position in sorted(positions, key=run.latency_us):
                if min(shown, default=math.inf) < math.inf:
                    break
                if position not in run.samples_us:
                    run.host_time_us(position)
                shown.append(max(run.latency_us(position), math.nextafter(winner_us, math.inf)))
                reported[position] = shown[-1]
    return reported
