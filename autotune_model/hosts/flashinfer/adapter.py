"""FlashInfer's autotuner, timing only what our search asks for.

When the host lists the first runner's tactics for a profile, we run the whole search, over all
runners, with the host's own timer. Each runner then lists only what was timed, so nothing else is
compiled, and the host's sweep is answered from those timings.

In a tuning group every timing is a collective. There, rank 0 searches and the others follow it.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import ModuleType
from typing import Any

import torch.distributed as dist

from autotune_model.hosts import profiles
from autotune_model.hosts.host_timer import HostTimer
from autotune_model.hosts.patching import misfit_methods, shadowed
from autotune_model.hosts.session import Session

TUNED_OP = "fp4_gemm"

_METHODS = {
    "choose_one": ("custom_op", "runners", "tuning_config", "inputs"),
    "_prepare_input_tensors_with_batches": ("inputs", "tuning_config"),
    "_profile_single_kernel": (
        *("runner", "inputs", "tactic", "tuning_config", "input_tensor_batches"),
    ),
}

Entry = tuple[Any, Any]  # A runner, and one of its tactics.


def misfits(module: ModuleType) -> list[str]:
    found = misfit_methods(module.AutoTuner, _METHODS)
    if not hasattr(module, "get_autotune_process_group"):
        found.append("get_autotune_process_group is missing")
    return found


@contextmanager
def hooks(module: ModuleType, tuner: Any, session: Session) -> Iterator[None]:
    host_choose_one = tuner.choose_one
    # Instance attributes, which ``misfits`` cannot see. Better to fail now than inside a GEMM.
    if missing := {"_lock", "_blocklist"} - vars(tuner).keys():
        raise RuntimeError(f"this version of the host has no {', '.join(sorted(missing))}")

    def choose_one(
        custom_op: str, runners: Any, tuning_config: Any, inputs: Any, **kwargs: Any
    ) -> Any:
        with ExitStack() as stack:
            if custom_op == TUNED_OP:
                stack.enter_context(tuner._lock)
                group = module.get_autotune_process_group()
                stack.enter_context(_Call(tuner, session, group, runners, kwargs).hooks())
            return host_choose_one(custom_op, runners, tuning_config, inputs, **kwargs)

    with shadowed(tuner, choose_one=choose_one):
        yield


class _Call:
    """One ``choose_one``, which sweeps one profile after another."""

    def __init__(
        self, tuner: Any, session: Session, group: Any, runners: Any, kwargs: dict[str, Any]
    ) -> None:
        self._session, self._group = session, group
        self._runners, self._kwargs = runners, kwargs
        self._blocklist = tuner._blocklist
        self._host_batches = tuner._prepare_input_tensors_with_batches
        self._host_time_ms = tuner._profile_single_kernel
        self._host_tactics = {type(each): type(each).get_valid_tactics for each in runners}
        self._tuner = tuner
        self._start_profile(None, None, None)

    @contextmanager
    def hooks(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(
                shadowed(
                    self._tuner,
                    _prepare_input_tensors_with_batches=self._prepare_batches,
                    _profile_single_kernel=self._report,
                )
            )
            # On the class: an attribute of the instance would change its hash, a cache key.
            for runner_class, original in self._host_tactics.items():
                listing = self._listing(original)
                stack.enter_context(shadowed(runner_class, get_valid_tactics=listing))
            yield

    def _start_profile(self, tensors: Any, config: Any, batches: Any) -> None:
        self._tensors, self._config, self._batches = tensors, config, batches
        self._shortlist: list[Entry] | None = None
        self._reports: dict[tuple[int, int], Callable[[], float]] = {}
        self._prepared: set[int] = set()

    def _prepare_batches(self, inputs: Any, tuning_config: Any, *args: Any, **kwargs: Any) -> Any:
        """The host's last step before it lists tactics, with the settings that it will time by."""
        batches = self._host_batches(inputs, tuning_config, *args, **kwargs)
        self._start_profile(inputs, tuning_config, batches)
        return batches

    def _listing(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def get_valid_tactics(runner: Any, inputs: Any, profile: Any, **kwargs: Any) -> Any:
            if inputs is self._tensors and self._shortlist is None:
                self._tune(profile)
            if inputs is not self._tensors or self._shortlist is None:
                return original(runner, inputs, profile, **kwargs)
            return [tactic for owner, tactic in self._shortlist if owner is runner]

        return get_valid_tactics

    def _report(self, runner: Any, inputs: Any, tactic: Any, *args: Any, **kwargs: Any) -> Any:
        """Each of our timings answers once: a host that asks again wants a new one."""
        report = self._reports.pop((id(runner), id(tactic)), None)
        return report() if report else self._host_time_ms(runner, inputs, tactic, *args, **kwargs)

    def _tune(self, host_profile: Any) -> None:
        # Preparing the CuTe DSL runner compiles all that it lists, so it lists nothing yet.
        self._shortlist = []
        entries = self._agreed_entries(host_profile)
        timer = HostTimer(lambda position: self._time_ms(*entries[position]))
        winner = self._search(entries, timer) if entries else None
        if winner is None:
            self._start_profile(None, None, None)  # The host sweeps this profile itself.
            return
        for position in _positions_to_report(entries, timer, winner):
            runner, tactic = entries[position]
            self._shortlist.append((runner, tactic))
            self._reports[id(runner), id(tactic)] = partial(timer.report, position)

    def _agreed_entries(self, host_profile: Any) -> list[Entry]:
        """Nothing, if listing fails or ranks differ. The host then meets that fault itself."""
        entries: list[Entry] = []
        with suppress(Exception):
            entries = [
                (runner, tactic)
                for runner in self._runners
                for tactic in self._blocklist.filter(
                    TUNED_OP,
                    runner,
                    self._host_tactics[type(runner)](runner, self._tensors, host_profile),
                )
            ]
        if self._group is None:
            return entries
        listings: list[str | None] = [None] * dist.get_world_size(self._group)
        listing = repr([(type(runner).__name__, tactic) for runner, tactic in entries])
        dist.all_gather_object(listings, listing, group=self._group)
        return entries if len(set(listings)) == 1 else []

    def _search(self, entries: Sequence[Entry], timer: HostTimer) -> int | None:
        """Ranks differ in tables, stored timings and compiled kernels, so only one may decide."""
        if self._group is not None and dist.get_rank(self._group) > 0:
            while (order := self._announce(None))[0] == "time":
                timer.take(order[1])
            followed: int | None = order[1]
            return followed
        winner = None
        if not self._session.has_failed:
            with self._session.guard():
                profile = profiles.flashinfer_profile(entries, self._tensors, self._config)
                winner = self._session.tune(
                    profile, lambda position: timer.take(self._announce(("time", position))[1])
                )
        self._announce(("done", winner))
        return winner

    def _announce(self, order: Any) -> Any:
        """Rank 0's order, on every rank."""
        orders = [order]
        if self._group is not None:
            source = dist.get_global_rank(self._group, 0)
            dist.broadcast_object_list(orders, src=source, group=self._group)
        return orders[0]

    def _time_ms(self, runner: Any, tactic: Any) -> float:
        if id(runner) not in self._prepared:
            self._prepared.add(id(runner))
            # This rank must reach the timing's collective. The host prepares again, and reports.
            with suppress(Exception):
                if "do_preparation" in inspect.signature(runner.forward).parameters:
                    runner(self._tensors, tactic=-1, do_preparation=True, **self._kwargs)
        latency_ms: float = self._host_time_ms(
            runner,
            self._tensors,
            tactic,
            self._config,
            input_tensor_batches=self._batches,
            **self._kwargs,
        )
        return latency_ms


def _positions_to_report(entries: Sequence[Entry], timer: HostTimer, winner: int) -> list[int]:
    """The winner, and whatever the host will also see as slower or failed. Equal on all ranks."""
    winner_ms = timer.latency_ms(winner)
    reported = {each for each in timer.samples_ms if timer.latency_ms(each) > winner_ms} | {winner}
    for runner in {id(runner): runner for runner, _ in entries}.values():
        own = [position for position, (owner, _) in enumerate(entries) if owner is runner]
        # The host caches nothing while a runner shows it only failures, or asks to be retried.
        if reported.intersection(own) or getattr(runner, "_retry_empty_tactics", False):
            for position in sorted(own, key=timer.latency_ms):
                if position not in timer.samples_ms:
                    timer.take(position)
                reported.add(position)
                if timer.latency_ms(position) < math.inf:
                    break
    return sorted(reported)
