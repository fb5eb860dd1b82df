"""TensorRT-LLM's autotuner, timing only what our search asks for.

The host still lists the tactics, deals them out to ranks, walks the list and writes its cache.
When it asks for a runner's first timing, we search this rank's share of that runner. Then we
answer from our timings, and with inf for every tactic that was not timed.
"""

import inspect
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any

from autotune_model.hosts.answer import Answer, Entry
from autotune_model.hosts.patching import misfit_methods, shadowed
from autotune_model.hosts.shortener import Shortener
from autotune_model.hosts.stepping_aside import may_compile

if TYPE_CHECKING:
    from autotune_model.hosts.sweep import Sweep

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
_CALLED_METHOD = {"_prepare_input_tensors": ("profile", "inputs")}


def misfits(module: ModuleType) -> list[str]:
    return misfit_methods(module.AutoTuner, {**_methods_of(module), **_CALLED_METHOD})


def generation(module: ModuleType) -> str:
    """Version numbers do not tell: the development line's features came one at a time."""
    is_later = "skip_dynamic_tuning_buckets" in inspect.signature(module.autotune).parameters
    return "2026 development line" if is_later else "1.2 line"


@contextmanager
def hooks(module: ModuleType, tuner: Any, shortener: Shortener) -> Iterator[None]:
    originals = {name: getattr(tuner, name) for name in _methods_of(module)}
    adapter = _Adapter(tuner, originals, shortener)
    with shadowed(tuner, **{name: getattr(adapter, name.lstrip("_")) for name in originals}):
        yield


def _methods_of(module: ModuleType) -> dict[str, Sequence[str]]:
    has_subprocesses = all(hasattr(module.AutoTuner, name) for name in _SUBPROCESS_METHOD)
    return {**_METHODS, **(_SUBPROCESS_METHOD if has_subprocesses else {})}


@dataclass
class _Pass:
    """The host's pass over one runner's tactics for one bucket."""

    op: str
    runners: Sequence[Any]
    config: Any
    profile: Any
    share: Sequence[Any] = ()  # This rank's.
    is_wanted: bool = False
    answer: Answer | None = None
    positions: dict[str, int] = field(default_factory=dict)  # In the share, by a tactic's repr.


class _Adapter:
    """Each public method stands in for the tuner's method of the same name.

    Arguments that a later host adds are passed on, as refusing one would stop the server.
    """

    def __init__(
        self, tuner: Any, host: dict[str, Callable[..., Any]], shortener: Shortener
    ) -> None:
        self._tuner = tuner
        self._host = host
        self._shortener = shortener
        self._pass: _Pass | None = None
        self._synchronised_ops: set[str] = set()
        # By op, the buckets whose winners another rank may have compiled.
        self._shared_buckets: dict[str, dict[int, Any]] = {}

    def choose_one(
        self,
        custom_op: str,
        runners: Any,
        tuning_config: Any,
        inputs: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Ranks that miss their cache wait for the others, which never come if they hit theirs.

        So an op's first call always makes that one exchange. After it the caches are equal.
        """
        with self._shortener.choosing(custom_op):
            choice = self._host["choose_one"](
                custom_op, runners, tuning_config, inputs, *args, **kwargs
            )
            strategy = tuning_config.distributed_tuning_strategy
            if strategy.name == "PARALLEL":
                with self._shortener.session.guard(custom_op):
                    if custom_op not in self._synchronised_ops:
                        self.maybe_sync_cache_data(strategy, custom_op)
                    for profile in self._shared_buckets.pop(custom_op, {}).values():
                        self._run_winner(custom_op, runners, inputs, profile, tuning_config, kwargs)
        return choice

    def maybe_sync_cache_data(
        self, strategy: Any, custom_op: str, *args: Any, **kwargs: Any
    ) -> Any:
        self._synchronised_ops.add(custom_op)
        return self._host["_maybe_sync_cache_data"](strategy, custom_op, *args, **kwargs)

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
        self._shortener.session.rank = getattr(self._tuner.mapping, "rank", None)
        outer, self._pass = self._pass, _Pass(custom_op, runners, tuning_config, profile)
        if tuning_config.distributed_tuning_strategy.name == "MERGE":
            # Its ranks time in lockstep, and any difference between them hangs.
            self._shortener.leave_alone(custom_op, "it is a collective")
            self._pass = None
        try:
            return self._host["_profile_runners"](
                custom_op, runners, input_tensors, profile, tuning_config, *args, **kwargs
            )
        finally:
            self._pass = outer

    def maybe_parallelize_tactics(self, tactics: Any, *args: Any, **kwargs: Any) -> Any:
        """The split is left as it is, so that no rank depends on what another one predicts."""
        share = self._host["_maybe_parallelize_tactics"](tactics, *args, **kwargs)
        if (last := self._pass) is None:
            return share
        op, config = last.op, last.config
        self._pass = _Pass(op, last.runners, config, last.profile, share)
        with self._shortener.session.guard(op):
            has_buckets = bool(config.dynamic_tensor_specs)
            self._pass.is_wanted = self._shortener.takes_on(
                op, last.runners, tactics, self._delay_us(config), has_buckets
            )
            if self._is_shared(config) and any(may_compile(each) for each in tactics):
                self._shared_buckets.setdefault(op, {})[id(last.profile)] = last.profile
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

        if (current := self._pass) is None:
            return time_ms(tactic)
        if current.is_wanted and current.share:
            current.is_wanted = False
            with self._shortener.session.guard(current.op):
                self._shortener.start_loading(current.share)
                sweep = self._sweep(current, runner, inputs, use_cuda_graph, kwargs, time_ms)
                current.positions = {repr(each): i for i, each in enumerate(current.share)}
                current.answer = self._shortener.search(sweep)
        if current.answer and (position := current.positions.get(repr(tactic))) is not None:
            return current.answer.report(position)
        return time_ms(tactic)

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
        if self._pass is None or not (self._pass.is_wanted or self._pass.answer):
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

    def _is_shared(self, config: Any) -> bool:
        mapping = self._tuner.mapping
        ranks = mapping.tp_size * getattr(mapping, "cp_size", 1)
        return bool(ranks > 1 and config.distributed_tuning_strategy.name == "PARALLEL")

    def _delay_us(self, config: Any) -> float:
        name = "_CUDA_GRAPH_DELAY_MICRO_SECS" if config.use_cuda_graph else None
        return float(getattr(self._tuner, name or "stream_delay_micro_secs", 0))

    def _run_winner(
        self, op: str, runners: Any, inputs: Any, profile: Any, config: Any, kwargs: dict[str, Any]
    ) -> None:
        """Another rank may have found it, and then the first request would have to compile it."""
        is_hit, index, tactic, _ = self._tuner.profiling_cache.search_cache(
            op, runners, profile.get_opt_shapes(), config, apply_map_to_tuning_buckets=False
        )
        if is_hit and may_compile(tactic):
            tensors = self._tuner._prepare_input_tensors(profile, inputs)
            tensors = config.inputs_pre_hook(tensors) if config.inputs_pre_hook else tensors
            if "do_preparation" in inspect.signature(runners[index].forward).parameters:
                runners[index](tensors, tactic=-1, do_preparation=True, **kwargs)
            runners[index](tensors, tactic=tactic, **kwargs)

    def _sweep(
        self,
        current: _Pass,
        runner: Any,
        inputs: Any,
        use_cuda_graph: bool,
        kwargs: dict[str, Any],
        time_ms: Callable[[Any], float],
    ) -> "Sweep":
        from autotune_model.hosts.own_runners import own_gemm
        from autotune_model.hosts.sweep import HostTimer, Sweep, axes_of
        from autotune_model.hosts.trtllm.runners import nvfp4_gemm

        tuner, config, has_bias = self._tuner, current.config, kwargs.get("bias") is not None
        entries = [Entry(runner, tactic) for tactic in current.share]
        version = str(getattr(sys.modules["tensorrt_llm"], "__version__", ""))
        timer = HostTimer(
            lambda entry: time_ms(entry.tactic),
            is_graph=use_cuda_graph,
            is_cold=config.use_cold_l2_cache,
            warm_ups=tuner.warmup,
            repeats=tuner.repeat,
            delay_us=self._delay_us(config),
            is_plain=not getattr(tuner, "_use_global_timer", False),
        )
        return Sweep(
            current.op,
            entries,
            inputs,
            *axes_of(config),
            lambda: [type(runner).__name__, runner.unique_id(), kwargs],
            version,
            timer,
            launch=lambda entry, copy: runner(inputs, tactic=entry.tactic, **kwargs),
            prepare=lambda entries, compiles: None,  # The host has prepared the runner.
            gemm=lambda: (
                own_gemm(entries, inputs, has_bias)
                or nvfp4_gemm(runner, current.share, inputs, has_bias, version)
            ),
            is_compared=self._is_shared(config) or len(current.runners) > 1,
        )
