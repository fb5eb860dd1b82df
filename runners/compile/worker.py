"""The process that compiles kernels. It reads one request a line, and answers each with a line."""

import ast
import importlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import traceback
from functools import cache
from pathlib import Path
from queue import SimpleQueue

from filelock import FileLock

from autotune_model.files.atomic import write_file
from autotune_model.runners.compile.kernel_file import ENTRY_POINT, is_intact, with_checksum
from autotune_model.runners.compile.kernel_spec import KernelSpec


def compile_to(spec: KernelSpec, path: Path) -> None:
    """Ranks that share a folder want the same kernels at once: one compiles, the rest wait."""
    with FileLock(path.parent / ".locks" / path.name):
        if is_intact(path):
            return
        compiled = importlib.import_module(spec.module).build(spec.arch, *spec.parameters)
        # A fixed name, so that the next try clears what a killed compile left.
        (scratch := path.with_name(f".building-{path.stem}")).mkdir(exist_ok=True)
        try:
            object_file, library = Path(scratch, "kernel.o"), Path(scratch, "kernel.so")
            compiled.export_to_c(str(object_file), function_name=ENTRY_POINT)
            _link(object_file, library)
            path.unlink(missing_ok=True)  # A damaged one may be another user's.
            write_file(path, with_checksum(library.read_bytes()))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _link(object_file: Path, library: Path) -> None:
    """The CUDA runtime is left out, which saves 700 KB a kernel: the loader supplies torch's."""
    flags = ["-shared", "-s", "-Wl,--gc-sections,-Bsymbolic,--exclude-libs,ALL,-z,lazy"]
    linked = subprocess.run(
        ["cc", *flags, "-o", library, object_file, _dialect_runtime()],
        capture_output=True,
        text=True,
    )
    if linked.returncode:
        raise RuntimeError(f"cc could not link the kernel: {linked.stderr}")


@cache
def _dialect_runtime() -> Path:
    from cutlass.cute.export.aot_config import get_libdir

    return Path(get_libdir(), "libcuda_dialect_runtime_static.a")


def _import_ffi_without_torch() -> None:
    """tvm-ffi imports torch if it can, which costs each worker a second and 200 MB."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    importlib.import_module("tvm_ffi")
    del sys.modules["torch"]


def _read_requests(requests: SimpleQueue[str]) -> None:
    for line in sys.stdin:
        requests.put(line)
    # The parent has gone, however it went. Unwind now, so that no half-built file stays.
    os.kill(os.getpid(), signal.SIGINT)


def serve() -> None:
    # The compiler prints, from C++ too, so answers take a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w", buffering=1, encoding="ascii")
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs start with it off.
    requests: SimpleQueue[str] = SimpleQueue()
    threading.Thread(target=_read_requests, args=(requests,), daemon=True).start()
    _import_ffi_without_torch()
    while True:
        module, arch, parameters, path = ast.literal_eval(requests.get())
        failure = None
        try:
            compile_to(KernelSpec(module, arch, parameters), Path(path))
        except Exception:
            failure = traceback.format_exc()
        answers.write(f"{failure!a}\n")


if __name__ == "__main__":
    serve()
