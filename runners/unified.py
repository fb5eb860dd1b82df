"""Every backend behind one flat list of ``(backend, sub_tactic)``, so tuning is never nested."""

import logging
import pkgutil
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache

import torch

from autotune_model.runners import first_use
from autotune_model.runners.base import DEFAULT_TACTIC, Launch, Runner, UnsupportedError
from autotune_model.runners.compile.kernel_cache import KernelCache, kernel_cache
from autotune_model.runners.compile.kernel_spec import KernelSpec
from autotune_model.runners.operands import why_not_w4a16
from autotune_model.tactics import settings
from autotune_model.tactics.candidate import Candidate, SubTactic, Tactic
from autotune_model.tactics.device import Device
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.grouped_form import GROUPED_GEMM
from autotune_model.tactics.problem import Problem, layer_of, sizes_of
from autotune_model.tactics.setup import Setup

logger = logging.getLogger(__name__)

# In order of preference for tactic -1. Each is imported when first needed.
_BUILT_IN = {
    "cutedsl": "autotune_model.runners.backends.cutedsl:CuteDslRunner",
    "cutlass": "autotune_model.runners.backends.cutlass:CutlassRunner",
    "cublaslt": "autotune_model.runners.backends.cublaslt:CublasLtRunner",
    "cuda_core": "autotune_model.runners.backends.cuda_core:CudaCoreRunner",
    "cudnn": "autotune_model.runners.backends.cudnn:CudnnRunner",
}
_runners: dict[str, Runner] = {}


def register_runner(runner: Runner) -> None:
    """Add a backend, or replace the one of that name. Do so before the first GEMM."""
    _runners[runner.backend] = runner


def backend_names() -> tuple[str, ...]:
    return tuple({**_BUILT_IN, **_runners})


def backend_runner(backend: str) -> Runner:
    if backend not in _runners:
        try:
            _runners[backend] = pkgutil.resolve_name(_BUILT_IN[backend])()
        except ImportError as error:
            raise UnsupportedError(f"it is not installed ({error})") from error
    return _runners[backend]


def parse_backends(allowed_backends: str | Iterable[str] | None) -> tuple[str, ...]:
    """Names, as a list or with commas, in our own fixed order. None allows every backend."""
    known = backend_names()
    if allowed_backends is None:
        return known
    names = allowed_backends.split(",") if isinstance(allowed_backends, str) else allowed_backends
    allowed = {name.strip() for name in names} - {""}
    if not allowed or not allowed.issubset(known):
        raise InputError(
            f"allowed_backends must name some of {', '.join(known)}, not {allowed_backends!r}"
        )
    return tuple(name for name in known if name in allowed)


class UnifiedRunner(Runner):
    """A runner whose tactics are ``(backend, sub_tactic)`` pairs."""

    backend = "unified"

    def __init__(
        self,
        output_dtype: torch.dtype = torch.bfloat16,
        allowed_backends: str | Iterable[str] | None = None,
    ) -> None:
        self.output_dtype = output_dtype
        self.allowed_backends = parse_backends(allowed_backends)

    def candidates(
        self, problem: Problem, device: Device, *, assume_compiler: bool = False
    ) -> list[Candidate]:
        """Of every allowed backend that can run the problem here. The default comes first."""
        found: list[Candidate] = []
        reasons = []
        for backend in self.allowed_backends:
            try:
                runner = backend_runner(backend)
                if not (found and runner.is_last_resort(problem)):
                    found += _available_candidates(runner, problem, device, assume_compiler)
            except UnsupportedError as error:
                logger.debug("Skipping %s for %s: %s", backend, problem, error)
                reasons.append(f"{backend}: {error}")
        if not found:
            raise UnsupportedError(
                f"No allowed backend can run {sizes_of(problem)} on {device.name}. "
                + "; ".join(reasons)
            )
        return found

    def bind(self, problem: Problem, device: Device, sub_tactic: SubTactic) -> Launch:
        """On an architecture that we have never run, this first checks the tactic's results."""
        runner, inner = self._split(sub_tactic)
        _require_dtype(runner, problem)
        launch = runner.bind(problem, device, inner)
        first_use.verify(problem, device, (runner.backend, inner), launch)
        return launch

    def kernels(
        self, problem: Problem, device: Device, sub_tactic: SubTactic
    ) -> Sequence[KernelSpec]:
        runner, inner = self._split(sub_tactic)
        return runner.kernels(problem, device, inner)

    def is_compiled(self, problem: Problem, device: Device, tactic: Tactic) -> bool:
        return all(map(kernel_cache().is_compiled, self.kernels(problem, device, tactic)))

    def compile_ahead(self, problem: Problem, device: Device, tactic: Tactic) -> None:
        with suppress(UnsupportedError):
            kernel_cache().compile_ahead(self.kernels(problem, device, tactic))

    def all_kernels(self, arch: str, layer: Problem) -> Iterable[tuple[Tactic, KernelSpec]]:
        for backend in self.allowed_backends:
            with suppress(UnsupportedError):
                _require_dtype(runner := backend_runner(backend), layer)
                for sub_tactic, spec in runner.all_kernels(arch, layer):
                    yield (backend, sub_tactic), spec

    def versions(self, device: Device) -> dict[str, str]:
        """Of each allowed backend that is installed."""
        versions = {}
        for backend in self.allowed_backends:
            with suppress(UnsupportedError):
                versions[backend] = backend_runner(backend).version(device)
        return versions

    def setup(self, device: Device) -> Setup:
        allowed = tuple(sorted(self.allowed_backends))
        return Setup(device, settings.timing_mode(), allowed, self.versions(device))

    def unique_id(self) -> Hashable:
        return (str(self.output_dtype), self.allowed_backends)

    def valid_tactics(self, problem: Problem, device: Device) -> list[SubTactic]:
        return [candidate.tactic for candidate in self.candidates(problem, device)]

    def resolve(self, problem: Problem, device: Device, tactic: SubTactic) -> SubTactic:
        if tactic == DEFAULT_TACTIC:
            return super().resolve(problem, device, tactic)
        runner, inner = self._split(tactic)
        if inner == DEFAULT_TACTIC:
            return _available_candidates(runner, problem, device)[0].tactic
        return tactic

    def _split(self, tactic: SubTactic) -> tuple[Runner, SubTactic]:
        match tactic:
            case (str(backend), sub_tactic) if backend in self.allowed_backends:
                return backend_runner(backend), sub_tactic
        raise UnsupportedError(
            f"{tactic!r} is not a (backend, sub_tactic) of {', '.join(self.allowed_backends)}"
        )


def _require_dtype(runner: Runner, problem: Problem) -> None:
    if problem.dtype not in runner.dtypes:
        raise UnsupportedError(f"it takes {' and '.join(runner.dtypes)}, not {problem.dtype}")
    if reason := why_not_w4a16(problem):
        raise UnsupportedError(reason)


def _available_candidates(
    runner: Runner, problem: Problem, device: Device, assume_compiler: bool = False
) -> Sequence[Candidate]:
    """Without a compiler, only tactics whose kernels were compiled ahead of time."""
    _require_dtype(runner, problem)
    candidates = runner.candidates(problem, device)
    cache = kernel_cache()
    if assume_compiler or cache.can_compile:
        return candidates
    known = _compiled_keys(cache, runner, layer_of(problem), device)
    for candidate in candidates:
        if candidate.compile_key not in known:
            kernels = runner.kernels(problem, device, candidate.sub_tactic)
            known[candidate.compile_key] = all(map(cache.is_compiled, kernels))
    compiled = [candidate for candidate in candidates if known[candidate.compile_key]]
    if not compiled:
        flags = f"--arch {device.arch} --output-dtype {problem.output_dtype}"
        if problem.op == GROUPED_GEMM:
            flags += f" --expert-form {','.join(problem.form) or 'plain'}"
        raise UnsupportedError(
            f"its kernels are not compiled, and {cache.why_no_compiler}; "
            f"`autotune-model compile {flags}` builds them on another machine"
        )
    return compiled


@lru_cache(maxsize=256)
def _compiled_keys(
    cache: KernelCache, runner: Runner, layer: Problem, device: Device
) -> dict[str | None, bool]:
    """What is known so far. Every M of a layer asks about the same files."""
    return {None: True}
