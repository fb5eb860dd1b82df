import importlib
import sys
from dataclasses import replace

import pytest

from autotune_model.runners.compile import kernel_file
from autotune_model.runners.compile.kernel_spec import KernelSpec

SPEC = KernelSpec("some_kernels.gemm", "sm_90a", (128, "bfloat16"))
SOURCES = {
    "__init__": "",
    "gemm": (
        "from some_kernels import (\n    bits,\n)\n"
        "def build(arch, rows=None):\n"
        "    return f'mov.b{bits.WIDTH:>{rows}} {{$r0}} {arch!r};' + u''\n"
    ),
    "bits": "from .ptx import WORD\nimport some_kernels.gemm\nWIDTH = 8 * WORD\n",
    "ptx": "WORD = 4\n",
    "unrelated": "X = 1\n",
}


@pytest.fixture
def name_with(tmp_path, monkeypatch):
    """The kernel's file name, with some of its package's sources changed."""
    (tmp_path / "some_kernels").mkdir()
    monkeypatch.syspath_prepend(tmp_path)

    def name_with(spec=SPEC, **changed):
        for module, source in {**SOURCES, **changed}.items():
            (tmp_path / "some_kernels" / f"{module}.py").write_text(source)
        importlib.invalidate_caches()
        for cached in kernel_file.file_name, kernel_file.source_hash:
            cached.cache_clear()
        return kernel_file.file_name(spec)

    yield name_with
    sys.modules.pop("some_kernels", None)


def test_whatever_could_change_the_code_changes_the_name(name_with):
    names = [
        name_with(),
        name_with(replace(SPEC, arch="sm_100a")),
        name_with(replace(SPEC, parameters=(128, "float16"))),
        name_with(gemm=SOURCES["gemm"].replace("mov", "add")),
        name_with(ptx="WORD = 2\n"),  # Imported by a module that the kernel imports.
        name_with(ptx="WORD = 4.0\n"),
    ]
    assert len(set(names)) == len(names)


def test_other_modules_and_line_endings_do_not(name_with):
    assert name_with() == name_with(ptx="WORD = 4\r\n", unrelated="X = 2\n")
