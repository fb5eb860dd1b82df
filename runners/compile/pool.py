"""A queue of kernels to compile, and the worker processes that serve it."""

import ast
import os
import subprocess
import sys
import tempfile
import threading
from collections import OrderedDict
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from autotune_model.runners.compile.kernel_spec import KernelSpec
from autotune_model.tactics.errors import TacticFailedError

# A worker holds about 400 MB, and takes seconds to start.
MAX_DEFAULT_WORKERS = 8
IDLE_EXIT_S = 20.0
COMPILE_TIMEOUT_S = 600.0


class CompilePool:
    """Workers start when there is work for them and leave when idle. None delays our exit.

    ``multiprocessing`` would import the user's ``__main__`` again in each worker, and cannot be
    used at all from the daemon processes in which inference servers run their models.
    """

    def __init__(self, max_workers: int | None = None) -> None:
        self._max_workers = max_workers or min(len(os.sched_getaffinity(0)), MAX_DEFAULT_WORKERS)
        self._changed = threading.Condition()
        self._waiting: OrderedDict[KernelSpec, Path] = OrderedDict()
        self._results: dict[KernelSpec, Future[Path]] = {}
        self._workers = 0
        self._busy_workers = 0

    def submit(self, spec: KernelSpec, path: Path, *, urgent: bool = False) -> Future[Path]:
        """Each kernel is compiled once. An urgent one goes before all that are waiting."""
        with self._changed:
            if spec not in self._results:
                self._results[spec] = Future()
                self._waiting[spec] = path
                self._changed.notify()
                if self._workers < min(self._max_workers, self._busy_workers + len(self._waiting)):
                    self._workers += 1
                    threading.Thread(target=self._serve, name="compile", daemon=True).start()
            if urgent and spec in self._waiting:
                self._waiting.move_to_end(spec, last=False)
            return self._results[spec]

    def _serve(self) -> None:
        worker = None
        while job := self._take_job():
            spec, path = job
            try:
                if worker is None or not worker.is_alive():
                    worker = _Worker(path.parent)
                failure = worker.compile(spec, path)
            except OSError as error:
                failure = f"the compiler process could not be run: {error}"
            with self._changed:
                self._busy_workers -= 1
            if failure is None:
                self._results[spec].set_result(path)
            else:
                error_text = f"{spec} did not compile: {failure}"
                self._results[spec].set_exception(TacticFailedError(error_text))
        if worker is not None:
            worker.close()

    def _take_job(self) -> tuple[KernelSpec, Path] | None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._waiting, IDLE_EXIT_S):
                self._workers -= 1
                return None
            self._busy_workers += 1
            return self._waiting.popitem(last=False)


class _Worker:
    def __init__(self, folder: Path) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  Closed with the process.
        search_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        self._process = subprocess.Popen(
            [sys.executable, "-m", "autotune_model.runners.compile.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            cwd=folder,  # "-m" puts the working folder first on the import path.
            env={**os.environ, "PYTHONPATH": search_path, "CUDA_VISIBLE_DEVICES": ""},
            encoding="ascii",
            start_new_session=True,  # A Ctrl-C that the user survives must not fail a kernel.
        )

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def compile(self, spec: KernelSpec, path: Path) -> str | None:
        """Why the kernel did not compile, or None if it did."""
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        with suppress(BrokenPipeError):
            self._process.stdin.write(f"{(spec.module, spec.arch, spec.parameters, str(path))!a}\n")
            self._process.stdin.flush()
        watchdog = threading.Timer(COMPILE_TIMEOUT_S, self._process.kill)
        watchdog.daemon = True
        watchdog.start()
        answer = self._process.stdout.readline()
        watchdog.cancel()
        if answer:
            failure: str | None = ast.literal_eval(answer)
            return failure
        self._process.wait()
        self._log.seek(0)
        last_output = self._log.read()[-2000:].decode(errors="replace")
        self.close()
        return f"the compiler process ended with status {self._process.returncode}\n{last_output}"

    def close(self) -> None:
        self._process.kill()
        self._log.close()
        with suppress(BrokenPipeError), self._process:  # Closes the pipes, and waits.
            pass
