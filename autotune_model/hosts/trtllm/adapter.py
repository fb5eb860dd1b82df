"""TensorRT-LLM's autotuner, timing only what our search asks for.

The host still lists the tactics, deals them out to ranks, walks the list and writes its cache.
When it asks for the first timing, we run the whole search on this rank's share with the host's
own timer. Then we answer from those timings, and with inf for every tactic but the winner.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from types import ModuleType
from typing import Any

from autotune_model.hosts import profiles
from autotune_model.hosts.host_timer import HostTimer
from autotune_model.hosts.patching import misfit_methods, shadowed
from autotune_model.hosts.session import Session

_METHODS = {
    "choose_one": ("custom_op", "runners", "tuning_config", "inputs"),
    "_profile_runners": ("custom_op", "runners", "input_tensors", "profile", "tuning_config"),
    "_profile_single_kernel": ("runner", "inputs", "tactic", "tuning_config", "use_cuda_graph"),
    "_maybe_parallelize_tactics": (),
    "_maybe_sync_cache_data": ("strategy", "custom_op"),
}
_SUBPROCESS_METHOD = {
    "_profile_tactics_in_subprocesses": (
        *("custom_op", "runner", "runner_id", "input_tensors", "tactics", "tuning_config"),
    )
}


def misfits(module: ModuleType) -> list[str]:
    return misfit_methods(module.AutoTuner, _methods_of(module))


def generation(module: ModuleType) -> str:
    """Version numbers do not tell: the development line's features came one at a time."""
    is_later = "skip_dynamic_tuning_buckets" in inspect.signature(module.autotune).parameters
    return "2026 development line" if is_later else "1.2 line"


@contextmanager
def hooks(module: ModuleType, tuner: Any, session: Session) -> Iterator[None]:
    originals = {name: getattr(tuner, name) for name in _methods_of(module)}
    adapter = _Adapter(tuner, originals, session)
    with shadowed(tuner, **{name: getattr(adapter, name.lstrip("_")) for name in originals}):
        yield


def _methods_of(module: ModuleType) -> dict[str, Sequence[str]]:
    has_subprocesses = all(hasattr(module.AutoTuner, name) for name in _SUBPROCESS_METHOD)
    return {**_METHODS, **(_SUBPROCESS_METHOD if has_subprocesses else {})}


@dataclass
class _Sweep:
    """The host's pass over one runner's tactics for one profile."""

    tactics: Sequence[Any] = ()
    share: Sequence[Any] = ()  # This rank's.
    # By the id of a tactic, from the first timing on. The host times any other tactic itself.
    reports: dict[int, Callable[[], float]] = field(default_factory=dict)
    is_searched: bool = False


class _Adapter:
    """Each public method stands in for the tuner's method of the same name.

    Arguments that a later host adds are passed on, as refusing one would stop the server.
    """

    def __init__(self, tuner: Any, host: dict[str, Callable[..., Any]], session: Session) -> None:
        self._tuner = tuner
        self._host = host
        self._session = session
        self._sweep: _Sweep | None = None  # None during an op that we leave alone.
        self._synchronised_ops: set[str] = set()
        self._after_merge: list[Callable[[], None]] = []

    def choose_one(
        self, custom_op: str, runners: Any, tuning_config: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Ranks that miss their cache wait for the others, which never come if they hit theirs.

        So an op's first call always makes that one exchange. After it the caches are equal.
        """
        choice = self._host["choose_one"](custom_op, runners, tuning_config, *args, **kwargs)
        strategy = tuning_config.distributed_tuning_strategy
        if custom_op in self._synchronised_ops or strategy.name != "PARALLEL":
            return choice
        if all(map(profiles.is_nvfp4_runner, runners)):
            with self._session.guard():
                self.maybe_sync_cache_data(strategy, custom_op)
        return choice

    def maybe_sync_cache_data(
        self, strategy: Any, custom_op: str, *args: Any, **kwargs: Any
    ) -> Any:
        self._synchronised_ops.add(custom_op)
        result = self._host["_maybe_sync_cache_data"](strategy, custom_op, *args, **kwargs)
        while self._after_merge:
            with self._session.guard():
                self._after_merge.pop()()
        return result

    def profile_runners(
        self,
        custom_op: str,
        runners: Any,
        input_tensors: Any,
        profile: Any,
        tuning_config: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        # Under MERGE, ranks time in lockstep, and any difference between them hangs.
        is_ours = (
            tuning_config.distributed_tuning_strategy.name != "MERGE"
            and not self._session.has_failed
            and all(map(profiles.is_nvfp4_runner, runners))
        )
        if is_ours and self._tuner.mapping.tp_size > 1:
            arguments = (custom_op, runners, input_tensors, profile, tuning_config, kwargs)
            self._after_merge.append(partial(self._run_winner, *arguments))
        outer, self._sweep = self._sweep, _Sweep() if is_ours else None
        try:
            return self._host["_profile_runners"](
                custom_op, runners, input_tensors, profile, tuning_config, *args, **kwargs
            )
        finally:
            self._sweep = outer

    def maybe_parallelize_tactics(self, tactics: Any, *args: Any, **kwargs: Any) -> Any:
        """The split is left as it is, so that no rank depends on what another one predicts."""
        share = self._host["_maybe_parallelize_tactics"](tactics, *args, **kwargs)
        if self._sweep is not None:
            self._sweep = _Sweep(tactics, share)
        return share

    def profile_single_kernel(
        self,
        runner: Any,
        inputs: Any,
        tactic: Any,
        tuning_config: Any,
        use_cuda_graph: bool = False,
        **kwargs: Any,
    ) -> float:
        def time_ms(tactic: Any) -> float:
            latency_ms: float = self._host["_profile_single_kernel"](
                runner=runner,
                inputs=inputs,
                tactic=tactic,
                tuning_config=tuning_config,
                use_cuda_graph=use_cuda_graph,
                **kwargs,
            )
            return latency_ms

        sweep = self._sweep
        if sweep is None or not sweep.share:
            return time_ms(tactic)
        if not sweep.is_searched:
            sweep.is_searched = True
            with self._session.guard():
                has_bias = kwargs.get("bias") is not None
                self._search(sweep, runner, inputs, tuning_config, has_bias, time_ms)
        report = sweep.reports.get(id(tactic))
        return report() if report else time_ms(tactic)

    def profile_tactics_in_subprocesses(
        self,
        custom_op: str,
        runner: Any,
        runner_id: int,
        input_tensors: Any,
        tactics: Any,
        tuning_config: Any,
        **kwargs: Any,
    ) -> Any:
        """A few timings are over before a worker has started, and leave the winner compiled."""
        if self._sweep is None:
            return self._host["_profile_tactics_in_subprocesses"](
                custom_op, runner, runner_id, input_tensors, tactics, tuning_config, **kwargs
            )
        results: list[tuple[Any, float, str | None]] = []
        for tactic in tactics:
            arguments = (runner, input_tensors, tactic, tuning_config, tuning_config.use_cuda_graph)
            try:
                results.append((tactic, self.profile_single_kernel(*arguments, **kwargs), None))
            except Exception as error:
                results.append((tactic, math.inf, repr(error)))
        return results

    def _run_winner(
        self, op: str, runners: Any, inputs: Any, profile: Any, config: Any, kwargs: dict[str, Any]
    ) -> None:
        """Another rank may have found it, and then the first request would have to compile it."""
        is_hit, index, tactic, _ = self._tuner.profiling_cache.search_cache(
            op, runners, profile.get_opt_shapes(), config, apply_map_to_tuning_buckets=False
        )
        if is_hit and config.distributed_tuning_strategy.name == "PARALLEL":
            hooked = config.inputs_pre_hook(inputs) if config.inputs_pre_hook else inputs
            runners[index](hooked, tactic=tactic, **kwargs)

    def _search(
        self,
        sweep: _Sweep,
        runner: Any,
        inputs: Any,
        config: Any,
        has_bias: bool,
        time_ms: Callable[[Any], float],
    ) -> None:
        # Decoding needs the whole list: a CUTLASS index means nothing without the count.
        profile = profiles.trtllm_profile(runner, sweep.tactics, inputs, config, has_bias)
        if profile is None:
            return
        described = dict(zip(map(id, sweep.tactics), profile.candidates, strict=True))
        profile = replace(profile, candidates=[described[id(tactic)] for tactic in sweep.share])
        timer = HostTimer(lambda position: time_ms(sweep.share[position]))
        winner = self._session.tune(profile, timer.take)
        failed = [each for each in timer.samples_ms if timer.latency_ms(each) == math.inf]
        sweep.reports = dict.fromkeys(map(id, sweep.share), lambda: math.inf)
        for position in failed if winner is None else (*failed, winner):
            sweep.reports[id(sweep.share[position])] = partial(timer.report, position)
