"""The state that the ops share in one process: its dispatchers, and whether it is tuning."""

import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from autotune_model.measure.live import LiveGpu
from autotune_model.ops import plans
from autotune_model.ops.dispatcher import Dispatcher
from autotune_model.runners.base import AnyLaunch
from autotune_model.runners.quantize import ready_quantizer
from autotune_model.runners.unified import parse_backends
from autotune_model.search import EFFORTS, Effort
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.problem import Problem, layer_of
from autotune_model.tuning.tuner import Options, Tuned, Tuner

_lock = threading.RLock()
_dispatchers: dict[tuple[torch.device, tuple[str, ...]], Dispatcher] = {}
_sessions: list["Session"] = []  # The open ones. The last is in force.
_launches: dict[tuple[Dispatcher, Problem], AnyLaunch] = {}


@dataclass(eq=False)
class Session:
    """What one ``autotune()`` block has tuned."""

    options: Options
    max_tokens: int
    tuners: dict[Dispatcher, Tuner] = field(default_factory=dict)

    @property
    def results(self) -> list[Tuned]:
        return [tuned for tuner in self.tuners.values() for tuned in tuner.results.values()]

    def tune(self, dispatcher: Dispatcher, problem: Problem) -> None:
        if dispatcher not in self.tuners:
            gpu = LiveGpu(dispatcher.gpu, dispatcher.store.setup)
            self.tuners[dispatcher] = Tuner(gpu, dispatcher.store, self.options)
        tuner = self.tuners[dispatcher]
        torch.cuda.synchronize()  # A fault in the caller's own kernels is not a tactic's.
        try:
            list(tuner.tune_layer(layer_of(problem), max(problem.m, self.max_tokens)))
            tuner.tune(problem)
            tuner.store_timings()
        finally:
            tuner.gpu.close()  # The model needs the memory for its next layer.


@contextmanager
def autotune(
    effort: Effort = "default",
    *,
    max_tokens: int = 1,
    budget_s: float | None = None,
    retune: bool = False,
) -> Iterator[Session]:
    """Within the block, an op tunes its layer first, and saves the winners.

    It tunes the call's own M, and the token buckets up to that or ``max_tokens``. Once
    ``budget_s`` has passed, the rest are predicted. ``retune`` ignores saved winners. The block
    applies to every thread, but not to calls made during a CUDA graph capture.
    """
    if effort not in EFFORTS:
        raise InputError(f"effort must be one of {', '.join(EFFORTS)}, not {effort!r}")
    if not isinstance(max_tokens, int) or max_tokens < 1:
        raise InputError(f"max_tokens must be a whole number of 1 or more, not {max_tokens!r}")
    if budget_s is not None and not budget_s >= 0:
        raise InputError(f"budget_s must be zero or more, not {budget_s!r}")
    session = Session(Options(effort, budget_s, retune), max_tokens)
    with _lock:
        _sessions.append(session)
        _forget_choices()
    try:
        yield session
    finally:
        with _lock:
            _sessions.remove(session)
            _forget_choices()


def tuning_max_tokens() -> int | None:
    """The ``max_tokens`` of the ``autotune()`` block in force, if there is one."""
    latest = _sessions[-1:]  # Another thread may be leaving it.
    return latest[0].max_tokens if latest else None


def load_winners(allowed_backends: str | None = None) -> int:
    """Read the saved winners for the current GPU afresh, ready their kernels, and count them.

    Without this, they are read at the first GEMM, and readied at each layer's first.
    """
    if not torch.cuda.is_available():
        return 0
    gpu = torch.device("cuda", torch.cuda.current_device())
    with _lock:
        _dispatchers.pop((gpu, parse_backends(allowed_backends)), None)
        _forget_choices()
        dispatcher = dispatcher_for(gpu, allowed_backends)
        winners = dispatcher.store.winners()
        dispatcher.ready(winners)
        quantized = [each.problem for each in winners if each.problem.dtype == "nvfp4"]
        for dtype_name in {problem.output_dtype for problem in quantized}:
            ready_quantizer(gpu.index, dtype_name)
    return len(winners)


def misses() -> list[Problem]:
    """The problems that were served by a prediction, because no warm-up had covered them."""
    with _lock:
        return sorted({problem for each in _dispatchers.values() for problem in each.misses})


def dispatcher_for(gpu: torch.device, allowed_backends: str | None) -> Dispatcher:
    key = (gpu, parse_backends(allowed_backends))
    with _lock:
        if key not in _dispatchers:
            _dispatchers[key] = Dispatcher(gpu, allowed_backends)
        return _dispatchers[key]


def new_plan(
    key: Hashable,
    tensors: Sequence[Tensor],
    problem: Problem,
    out_like: Tensor,
    allowed_backends: str | None,
) -> plans.Plan:
    """An op's slow path, for validated tensors: tune if asked to, choose, bind and remember."""
    if not out_like.numel():
        return plans.make_plan(tensors, out_like, lambda *arguments: None)
    gpu = tensors[0].device
    with _lock:
        with torch.cuda.device(gpu.index):
            dispatcher = dispatcher_for(gpu, allowed_backends)
            is_capturing = torch.cuda.is_current_stream_capturing()
            launch = _launches.get((dispatcher, problem))
            if launch is None:
                if _sessions and not is_capturing:
                    _sessions[-1].tune(dispatcher, problem)
                _, launch = dispatcher.choose(problem)
        plan = plans.make_plan(tensors, out_like, launch)
        if not (_sessions and is_capturing):  # Or the next eager call would not be tuned.
            if len(_launches) >= plans.MAX_KEYS:
                _launches.clear()
            _launches[dispatcher, problem] = launch
            plans.remember(key, plan)
    return plan


def _forget_choices() -> None:
    plans.PLANS.clear()
    _launches.clear()
