"""FlashInfer's autotuner, timing only what our search asks for.

When the host lists the first runner's tactics for a bucket, we run the whole search, over all
runners. Each runner then lists only what was timed, and the host's sweep is answered from that.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from autotune_model.hosts.answer import Answer, Entry
from autotune_model.hosts.patching import misfit_methods, shadowed
from autotune_model.hosts.ranks import all_gathered
from autotune_model.hosts.shortener import Shortener
from autotune_model.hosts.stepping_aside import may_compile

if TYPE_CHECKING:
    from autotune_model.hosts.sweep import Sweep

COMPILE_WORKERS = 4  # The default size of its CuTe DSL pools.

_METHODS = {
    "choose_one": ("custom_op", "runners", "tuning_config", "inputs"),
    "_prepare_input_tensors": ("profile", "inputs"),
    "_prepare_input_tensors_with_batches": ("inputs", "tuning_config"),
    "_profile_single_kernel": (
        *("runner", "inputs", "tactic", "tuning_config", "input_tensor_batches"),
    ),
}
# A nested op's runner may be of a class that an outer op has hooked.
_UNHOOKED = "_autotune_model_original"


def misfits(module: ModuleType) -> list[str]:
    found = misfit_methods(module.AutoTuner, _METHODS)
    if not hasattr(module, "get_autotune_process_group"):
        found.append("get_autotune_process_group is missing")
    return found


@contextmanager
def hooks(module: ModuleType, tuner: Any, shortener: Shortener) -> Iterator[None]:
    host = {name: getattr(tuner, name) for name in _METHODS}
    # Instance attributes, which ``misfits`` cannot see. Better to fail now than inside an op.
    if missing := {"_lock", "_blocklist", "warmup", "repeat"} - vars(tuner).keys():
        raise RuntimeError(f"this version of the host has no {', '.join(sorted(missing))}")

    def choose_one(
        custom_op: str, runners: Any, tuning_config: Any, inputs: Any, **kwargs: Any
    ) -> Any:
        with tuner._lock, shortener.choosing(custom_op), ExitStack() as stack:
            call = _Call(module, tuner, host, shortener, custom_op, runners, kwargs, stack)
            # Other hooks wait for a bucket that misses the cache, as most calls hit it.
            stack.enter_context(
                shadowed(
                    tuner,
                    _prepare_input_tensors=call.prepare_inputs,
                    _prepare_input_tensors_with_batches=call.prepare_batches,
                    _profile_single_kernel=call.report,
                )
            )
            return host["choose_one"](custom_op, runners, tuning_config, inputs, **kwargs)

    with shadowed(tuner, choose_one=choose_one):
        yield


class _Call:
    """One ``choose_one``, which sweeps one bucket after another."""

    def __init__(
        self,
        module: ModuleType,
        tuner: Any,
        host: dict[str, Callable[..., Any]],
        shortener: Shortener,
        op: str,
        runners: Any,
        kwargs: dict[str, Any],
        stack: ExitStack,
    ) -> None:
        self._module, self._tuner, self._host, self._shortener = module, tuner, host, shortener
        self._op, self._runners, self._kwargs, self._stack = op, runners, kwargs, stack
        self._originals: dict[tuple[type, str], Callable[..., Any]] = {}
        self._put_off: list[Callable[[], None]] = []
        self._is_busy = False
        self._start_bucket(None, None, None)

    def prepare_inputs(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_busy:
            self._start_bucket(None, None, None)  # The last bucket's tensors go first.
        return self._host["_prepare_input_tensors"](*args, **kwargs)

    def prepare_batches(self, inputs: Any, tuning_config: Any, *args: Any, **kwargs: Any) -> Any:
        """The host's last step before it lists tactics, with the settings that it will time by."""
        batches = self._host["_prepare_input_tensors_with_batches"](
            inputs, tuning_config, *args, **kwargs
        )
        if not self._is_busy:
            self._hook_runners()
            self._start_bucket(inputs, tuning_config, batches)
        return batches

    def report(self, runner: Any, inputs: Any, tactic: Any, *args: Any, **kwargs: Any) -> Any:
        """Each of our timings answers once: a host that asks again wants a new one."""
        if self._answer and (position := self._positions.pop(_key(runner, tactic), -1)) >= 0:
            return self._answer.report(position)
        return self._host["_profile_single_kernel"](runner, inputs, tactic, *args, **kwargs)

    def _start_bucket(self, tensors: Any, config: Any, batches: Any) -> None:
        self._tensors, self._config, self._batches = tensors, config, batches
        self._shortlist: Sequence[Entry] | None = None
        self._answer: Answer | None = None
        self._positions: dict[tuple[int, str], int] = {}
        self._prepared: set[int] = set()

    def _hook_runners(self) -> None:
        """On the class: an attribute of the instance would change its hash, a cache key."""
        replacements = {
            "get_valid_tactics": self._get_valid_tactics,
            "precompile_tactics": self._precompile_tactics,
            "schedule_precompile": self._schedule_precompile,
        }
        wanted = {
            (type(runner), name): getattr(type(runner), name)
            for runner in self._runners
            for name in replacements
            if (type(runner), name) not in self._originals and hasattr(runner, name)
        }
        for (kind, name), original in wanted.items():
            self._originals[kind, name] = original
            hook = _as_method(partial(replacements[name], original), original)
            self._stack.enter_context(shadowed(kind, **{name: hook}))

    def _get_valid_tactics(
        self, original: Any, runner: Any, inputs: Any, profile: Any, *args: Any, **kwargs: Any
    ) -> Any:
        is_ours = inputs is self._tensors and any(runner is each for each in self._runners)
        if is_ours and self._shortlist is None and not self._is_busy:
            self._tune(profile)
        if not is_ours or self._shortlist is None:
            return original(runner, inputs, profile, *args, **kwargs)
        return [tactic for owner, tactic in self._shortlist if owner is runner]

    def _precompile_tactics(self, original: Any, runner: Any, *args: Any, **kwargs: Any) -> Any:
        """A runner that we have prepared for this bucket need not be prepared again."""
        is_done = self._answer is not None and id(runner) in self._prepared
        return is_done or original(runner, *args, **kwargs)

    def _schedule_precompile(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """It would compile every tactic of every bucket, which only a full sweep needs."""
        self._put_off.append(partial(original, *args, **kwargs))

    def _tune(self, host_profile: Any) -> None:
        self._is_busy = True
        try:
            entries, group = self._entries(host_profile), self._module.get_autotune_process_group()
            sweep = self._agreed_sweep(entries, host_profile, group)
            answer = self._shortener.search(sweep, group) if sweep else None
        finally:
            self._is_busy = False
        if answer is None:
            self._start_bucket(None, None, None)  # The host sweeps this bucket itself.
            while self._put_off:
                with suppress(Exception):  # As the host does: it is only a hint.
                    self._put_off.pop(0)()
            return
        self._answer = answer
        self._shortlist = [entries[position] for position in sorted(answer.latencies_ms)]
        self._positions = {_key(*entries[each]): each for each in answer.latencies_ms}

    def _entries(self, host_profile: Any) -> list[Entry]:
        """Nothing if listing fails. The host then meets that fault itself."""
        with suppress(Exception):
            listed = [
                self._tuner._blocklist.filter(
                    self._op, runner, runner.get_valid_tactics(self._tensors, host_profile)
                )
                for runner in self._runners
            ]
            if getattr(self._tuner, "_in_v2_context", False) and -1 not in listed[0]:
                listed[0] = [-1, *listed[0]]  # The host races its default there.
            pairs = zip(self._runners, listed, strict=True)
            return [Entry(runner, tactic) for runner, tactics in pairs for tactic in tactics]
        return []

    def _agreed_sweep(
        self, entries: Sequence[Entry], host_profile: Any, group: Any
    ) -> "Sweep | None":
        """Only if rank 0 wants it, and every rank has the same tactics and can take its part."""
        sweep, is_wanted = None, False
        with self._shortener.session.guard(self._op):
            tactics, has_buckets = [each for _, each in entries], self._config.dynamic_tensor_specs
            is_wanted = self._shortener.takes_on(
                self._op, self._runners, tactics, self._delay_us(), bool(has_buckets)
            )
            if is_wanted or (group is not None and entries):
                self._shortener.start_loading(tactics)
                if group is None and not may_compile(tactics[0]):
                    self._prepare_early(host_profile, entries[0])
                self._shortener.get_ready(self._op)
                sweep = self._sweep(entries, host_profile)
        if group is None:
            return sweep
        listing = sweep and repr([(type(runner).__name__, tactic) for runner, tactic in entries])
        listings, wishes = zip(*all_gathered((listing, is_wanted), group), strict=True)
        return sweep if len(set(listings)) == 1 and wishes[0] else None

    def _delay_us(self) -> float:
        name = "_CUDA_GRAPH_DELAY_MICRO_SECS" if self._config.use_cuda_graph else None
        return float(getattr(self._tuner, name or "stream_delay_micro_secs", 0))

    def _sweep(self, entries: Sequence[Entry], host_profile: Any) -> "Sweep":
        from autotune_model.hosts.flashinfer import runners
        from autotune_model.hosts.own_runners import own_gemm
        from autotune_model.hosts.sweep import HostTimer, Sweep, axes_of

        tuner, config, tensors, batches = self._tuner, self._config, self._tensors, self._batches
        kwargs = self._kwargs
        version = str(getattr(sys.modules["flashinfer"], "__version__", ""))
        internals = sys.modules[type(tuner).__module__]
        policy = getattr(tuner, "_effective_measure_policy", None)
        timer = HostTimer(
            lambda entry: self._host["_profile_single_kernel"](
                entry.runner, tensors, entry.tactic, config, input_tensor_batches=batches, **kwargs
            ),
            is_graph=config.use_cuda_graph,
            is_cold=config.use_cold_l2_cache,
            warm_ups=tuner.warmup,
            repeats=getattr(config, "profiling_repeat", None) or tuner.repeat,
            delay_us=self._delay_us(),
            is_plain=getattr(policy, "timer", "events") in ("auto", "events")
            and not getattr(tuner, "_use_global_timer", False)
            and not getattr(config, "uses_cold_chain", False),
            scope=getattr(internals, "_profile_measurement_scope", ExitStack),
        )
        return Sweep(
            self._op,
            entries,
            tensors,
            *axes_of(config),
            lambda: [*(each.get_cache_key_extras(tensors) for each in self._runners), kwargs],
            version,
            timer,
            launch=lambda entry, copy: entry.runner(
                batches[copy % len(batches)], tactic=entry.tactic, **kwargs
            ),
            prepare=partial(self._prepare, host_profile),
            has_pool=self._has_pool,
            gemm=lambda: (
                own_gemm(entries, tensors, False) or runners.fp4_gemm(entries, tensors, version)
            ),
            parameters=partial(runners.factors, entries, tensors),
            compile_workers=COMPILE_WORKERS,
        )

    def _has_pool(self, runner: Any) -> bool:
        hook = self._originals.get((type(runner), "precompile_tactics"))
        return hook is not None and _unhooked(hook) is not vars(self._module.TunableRunner).get(
            "precompile_tactics"
        )

    def _prepare_early(self, host_profile: Any, entry: Entry) -> None:
        """While our search loads."""
        try:
            if not self._has_pool(entry.runner):
                self._prepare(host_profile, [entry], compiles=False)
        except Exception:  # The search meets it again, and leaves the op to the host.
            self._prepared.clear()

    def _prepare(self, host_profile: Any, entries: Sequence[Entry], compiles: bool) -> None:
        """As the host would. A runner may compile all that it lists, so it lists only these."""
        self._shortlist = entries
        try:
            for runner in {id(each.runner): each.runner for each in entries}.values():
                is_new = id(runner) not in self._prepared
                if not (is_new or compiles or self._has_pool(runner)):
                    continue
                self._prepared.add(id(runner))
                if _prepares(type(runner)):
                    tactics = [each.tactic for each in entries if each.runner is runner]
                    is_handled = hasattr(runner, "precompile_tactics") and (
                        runner.precompile_tactics(
                            self._tensors, tactics, host_profile, **self._kwargs
                        )
                    )
                    if not is_handled and (is_new or compiles):
                        runner(self._tensors, tactic=-1, do_preparation=True, **self._kwargs)
        finally:
            self._shortlist = None


def _prepares(runner_class: Any) -> bool:
    return "do_preparation" in inspect.signature(runner_class.forward).parameters


def _as_method(function: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    setattr(method, _UNHOOKED, _unhooked(original))
    return method


def _unhooked(function: Callable[..., Any]) -> Callable[..., Any]:
    return getattr(function, _UNHOOKED, function)


def _key(runner: object, tactic: object) -> tuple[int, str]:
    return id(runner), repr(tactic)
