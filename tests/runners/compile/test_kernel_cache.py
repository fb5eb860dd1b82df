"""Real workers and the real compiler, on a "kernel" that runs on the host."""

import ctypes
import os
import shutil
import subprocess
import sys
import threading

import pytest
from filelock import FileLock

from autotune_model.runners.compile import kernel_file
from autotune_model.runners.compile import pool as compile_pool
from autotune_model.runners.compile.kernel_cache import KernelCache, kernel_cache
from autotune_model.runners.compile.kernel_spec import KernelSpec
from autotune_model.tactics.errors import InputError, TacticFailedError

HOST_KERNEL = """
import os, pathlib, sys, time
import cutlass
import cutlass.cute as cute

def build(arch, value):
    print("noise on standard output")
    with pathlib.Path(__file__).with_name("builds.log").open("a") as log:
        log.write(f"{value}\\n")
    if value == "raise":
        raise ValueError("no such tile \\u00e9")
    if value == "crash":
        os._exit(9)
    if value == "hang":
        time.sleep(60)
    assert "torch" not in sys.modules

    @cute.jit
    def write(address: cutlass.Int64):
        cute.make_tensor(cute.make_ptr(cutlass.Int32, address), cute.make_layout(1))[0] = value

    return cute.compile(write, cutlass.Int64(0), options=f"--enable-tvm-ffi --gpu-arch {arch}")
"""


def spec(value):
    return KernelSpec("host_kernel", "sm_90a", (value,))


def result_of(kernel):
    cell = ctypes.c_int32()
    kernel(ctypes.addressof(cell))
    return cell.value


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    (folder / "host_kernel.py").write_text(HOST_KERNEL)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield folder


@pytest.fixture(scope="module")
def cache(sources, tmp_path_factory):
    return KernelCache(tmp_path_factory.mktemp("kernels, with spaces é"), max_workers=1)


def builds(sources):
    return (sources / "builds.log").read_text().split()


def without_compiler(*folders):
    cache = KernelCache(folders[0], folders[1:])
    cache.why_no_compiler = "the compiler is not installed"
    return cache


def test_a_kernel_is_compiled_when_wanted_and_only_once(cache, sources):
    assert not cache.is_compiled(spec(1))
    assert result_of(cache.load(spec(1))) == 1
    assert result_of(KernelCache(cache.folder).load(spec(1))) == 1
    assert builds(sources).count("1") == 1


def test_a_kernel_that_is_waited_for_goes_before_the_hints(cache, sources):
    hints = [spec(value) for value in range(10, 16)]
    cache.compile_ahead(hints)
    cache.load(hints[-1])
    assert [result_of(cache.load(hint)) for hint in hints] == list(range(10, 16))
    assert builds(sources).index("15") < builds(sources).index("13")


def test_a_copied_folder_runs_where_there_is_no_compiler(cache, tmp_path):
    cache.load(spec(2))
    offline = without_compiler(tmp_path / "own", shutil.copytree(cache.folder, tmp_path / "copy"))
    assert result_of(offline.load(spec(2))) == 2
    offline.compile_ahead([spec(3)])
    assert not offline.is_available(spec(3))
    with pytest.raises(TacticFailedError, match=r"not installed.*compile --arch sm_90a"):
        offline.load(spec(3))


def test_processes_that_share_a_folder_compile_once_and_repair_a_cut_off_file(
    cache, sources, tmp_path
):
    whole = cache.compile(spec(4)).result()
    (tmp_path / whole.name).write_bytes(whole.read_bytes()[:5000])
    assert not without_compiler(tmp_path).is_compiled(spec(4))
    results = [KernelCache(tmp_path).compile(spec(4)) for _ in range(2)]
    assert {result.result() for result in results} == {tmp_path / whole.name}
    assert result_of(without_compiler(tmp_path).load(spec(4))) == 4
    assert builds(sources).count("4") == 2


def test_a_failure_costs_only_that_kernel_and_is_remembered(cache, sources):
    for value, reason in [("raise", "no such tile é"), ("crash", "status 9")] * 2:
        with pytest.raises(TacticFailedError, match=reason):
            cache.load(spec(value))
        assert builds(sources).count(value) == 1
    assert result_of(cache.load(spec(5))) == 5


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_compiler_that_hangs_is_stopped(sources, tmp_path, monkeypatch):
    monkeypatch.setattr(compile_pool, "COMPILE_TIMEOUT_S", 0.2)
    monkeypatch.setattr(compile_pool, "IDLE_EXIT_S", 0.5)
    others = set(threading.enumerate())
    with pytest.raises(TacticFailedError, match="ended with status -9"):
        KernelCache(tmp_path).load(spec("hang"))
    for thread in set(threading.enumerate()) - others:
        thread.join(timeout=10)
        assert not thread.is_alive()


def test_a_script_with_no_main_guard_runs_once_and_leaves_no_worker(sources, tmp_path):
    script = sources / "script.py"
    script.write_text(
        "import pathlib, time\n"
        "from autotune_model.runners.compile.kernel_cache import KernelCache, KernelSpec\n"
        "print('started')\n"
        f"cache = KernelCache(pathlib.Path({str(tmp_path)!r}), max_workers=1)\n"
        f"cache.compile({spec(6)!r}).result()\n"
        f"cache.compile_ahead([{spec('hang')!r}])\n"
        "time.sleep(0.2)\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=50)
    assert (done.returncode, done.stdout, done.stderr) == (0, "started\n", "")
    lock = FileLock(tmp_path / ".locks" / kernel_file.file_name(spec("hang")))
    with lock.acquire(timeout=5):  # A worker that lived on would hold it.
        assert not list(tmp_path.glob(".building-*"))


@pytest.fixture
def environment(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_MODEL_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("AUTOTUNE_MODEL_KERNEL_DIR", raising=False)
    return monkeypatch


def test_code_loads_only_from_a_folder_that_is_ours_or_named(cache, environment, tmp_path, caplog):
    fresh_cache = kernel_cache.__wrapped__
    shutil.copy(cache.compile(spec(7)).result(), fresh_cache().folder)
    assert fresh_cache().is_compiled(spec(7))
    (tmp_path / "kernels").chmod(0o777)
    assert not fresh_cache().is_compiled(spec(7))
    assert "Other users could put code in" in caplog.text
    environment.setenv("AUTOTUNE_MODEL_KERNEL_DIR", str(tmp_path / "kernels"))
    assert fresh_cache().is_compiled(spec(7))


def test_kernels_compiled_ahead_under_a_group_umask_are_trusted(sources, environment, tmp_path):
    umask = os.umask(0o002)  # Ubuntu's default.
    try:
        KernelCache(tmp_path / "kernels", max_workers=1).compile(spec(41)).result()
    finally:
        os.umask(umask)
    assert kernel_cache.__wrapped__().is_compiled(spec(41))


def test_a_cache_that_cannot_be_created_falls_back_to_a_temporary_one(environment, tmp_path):
    (tmp_path / "kernels").write_text("in the way")
    assert os.access(kernel_cache.__wrapped__().folder, os.W_OK)


def test_a_misspelt_kernel_folder_is_an_error(environment, tmp_path):
    environment.setenv("AUTOTUNE_MODEL_KERNEL_DIR", str(tmp_path / "typo"))
    with pytest.raises(InputError, match=r"AUTOTUNE_MODEL_KERNEL_DIR.*typo"):
        kernel_cache.__wrapped__()
