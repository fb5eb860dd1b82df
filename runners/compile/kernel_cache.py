"""Compiled kernels: found on disk, or compiled in worker processes when first wanted."""

import atexit
import ctypes
import importlib.metadata
import logging
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import cache, cached_property
from pathlib import Path

from autotune_model.runners.compile.kernel_file import ENTRY_POINT, file_name, is_intact
from autotune_model.runners.compile.kernel_spec import KernelSpec
from autotune_model.runners.compile.pool import CompilePool
from autotune_model.tactics import settings
from autotune_model.tactics.device import Device
from autotune_model.tactics.errors import InputError, TacticFailedError

logger = logging.getLogger(__name__)

Kernel = Callable[..., None]

MIN_COMPILER_VERSION = (4, 9)
_FOLDER_MODE = 0o755  # Whatever the umask: a folder that a group can write to is not trusted.


class KernelCache:
    """Kernels are looked for in ``folder``, then in ``read_only``. New ones go to ``folder``."""

    def __init__(
        self, folder: Path, read_only: Iterable[Path] = (), max_workers: int | None = None
    ) -> None:
        self.folder = folder.absolute()
        self._folders = (self.folder, *(path.absolute() for path in read_only))
        self._pool = CompilePool(max_workers)
        self._paths: dict[KernelSpec, Path] = {}
        self._loaded: dict[KernelSpec, Kernel] = {}

    @cached_property
    def why_no_compiler(self) -> str | None:
        try:
            version = importlib.metadata.version("nvidia-cutlass-dsl")
        except importlib.metadata.PackageNotFoundError:
            return "the compiler is not installed (pip install 'autotune-model[kernels]')"
        if tuple(int(part) for part in version.split(".")[:2]) < MIN_COMPILER_VERSION:
            return f"nvidia-cutlass-dsl {version} is too old to compile our kernels"
        if shutil.which("cc") is None:
            return "there is no `cc` on PATH to link kernels with"
        return None

    @property
    def can_compile(self) -> bool:
        return self.why_no_compiler is None

    def is_compiled(self, spec: KernelSpec) -> bool:
        return self._find(spec) is not None

    def is_available(self, spec: KernelSpec) -> bool:
        """Whether ``load`` can have it, now or after compiling."""
        return self.can_compile or self.is_compiled(spec)

    def compile_ahead(self, specs: Iterable[KernelSpec]) -> None:
        """A hint: start on those that are missing, and return at once."""
        if self.can_compile:
            for spec in specs:
                self.compile(spec)

    def compile(self, spec: KernelSpec, *, urgent: bool = False) -> Future[Path]:
        """The kernel's file, or TacticFailedError, once a worker has dealt with it."""
        result: Future[Path] = Future()
        if path := self._find(spec):
            result.set_result(path)
        elif self.can_compile:
            self.folder.mkdir(mode=_FOLDER_MODE, parents=True, exist_ok=True)
            result = self._pool.submit(spec, self.folder / file_name(spec), urgent=urgent)
        else:
            result.set_exception(
                TacticFailedError(
                    f"{spec} is not compiled, and {self.why_no_compiler}. Or run `autotune-model "
                    f"compile --arch {spec.arch}` elsewhere and set AUTOTUNE_MODEL_KERNEL_DIR."
                )
            )
        return result

    def load(self, spec: KernelSpec) -> Kernel:
        """Waits for the compile, and starts it if need be. Raises TacticFailedError."""
        if spec not in self._loaded:
            self._loaded[spec] = _load_library(self.compile(spec, urgent=True).result())
        return self._loaded[spec]

    def _find(self, spec: KernelSpec) -> Path | None:
        if spec not in self._paths:
            for folder in self._folders:
                if is_intact(path := folder / file_name(spec)):
                    self._paths[spec] = path
                    break
        return self._paths.get(spec)


@cache
def kernel_cache() -> KernelCache:
    """The process's cache: the user's own folder, and AUTOTUNE_MODEL_KERNEL_DIR if it is set."""
    precompiled = settings.precompiled_kernel_dir()
    if precompiled is not None and not precompiled.is_dir():
        raise InputError(f"AUTOTUNE_MODEL_KERNEL_DIR names {precompiled}, which is not a folder")
    named = [] if precompiled is None else [precompiled]
    own = settings.kernels_dir()
    try:
        own.mkdir(mode=_FOLDER_MODE, parents=True, exist_ok=True)
    except OSError as error:
        return KernelCache(_temporary_folder(f"Cannot create {own} ({error.strerror})"), named)
    if not _is_trusted(own):
        return KernelCache(_temporary_folder(f"Other users could put code in {own}"), named)
    if not os.access(own, os.W_OK):
        return KernelCache(_temporary_folder(f"{own} is read-only"), [own, *named])
    return KernelCache(own, named)


# The pool's threads do not survive a fork.
os.register_at_fork(after_in_child=kernel_cache.cache_clear)


def has_optional_kernel(spec: KernelSpec, device: Device) -> bool:
    """For work that plain torch can also do. Our kernels overlap their launches, as SM90 allows."""
    return device.sm_version >= 90 and kernel_cache().is_available(spec)


def optional_kernel(spec: KernelSpec, device: Device) -> Kernel | None:
    return kernel_cache().load(spec) if has_optional_kernel(spec, device) else None


def _is_trusted(folder: Path) -> bool:
    status = folder.stat()
    writable_by_others = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid in (os.geteuid(), 0) and not writable_by_others


def _temporary_folder(reason: str) -> Path:
    logger.warning("%s, so kernels compiled by this process will not be kept.", reason)
    folder = Path(tempfile.mkdtemp(prefix="autotune-model-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _load_library(path: Path) -> Kernel:
    import tvm_ffi

    _share_cuda_runtime()
    try:
        kernel: Kernel = tvm_ffi.load_module(str(path))[ENTRY_POINT]
    except RuntimeError as error:
        raise TacticFailedError(f"{path} did not load: {error}") from error
    return kernel


@cache
def _share_cuda_runtime() -> None:
    """Kernels carry no CUDA runtime: make the symbols of torch's visible to them."""
    import torch

    if torch.version.cuda is None:
        return
    major = torch.version.cuda.partition(".")[0]
    runtime = ctypes.CDLL(f"libcudart.so.{major}", mode=ctypes.RTLD_GLOBAL)
    if not hasattr(runtime, "cudaLibraryLoadData"):
        raise TacticFailedError(
            f"Our kernels need a torch built for CUDA 12.8 or later, not {torch.version.cuda}"
        )
