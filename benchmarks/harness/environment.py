"""The hardware and versions that a figure was measured with."""

import os
import platform
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import autotune_model

# Our dependencies and our rivals.
PACKAGES = re.compile(
    r"torch|triton|numpy|pyarrow|cublas|cutlass|nvmath|tvm.ffi|flashinfer|tensorrt|humming"
    r"|aiconfigurator|matmul.heuristics",
    re.IGNORECASE,
)


def describe_environment() -> dict[str, object]:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = {
        package.name: package.version
        for package in metadata.distributions()
        if PACKAGES.search(package.name)
    }
    return {
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "load_average": os.getloadavg()[0],
        "gpus": _output_lines(
            "nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"
        ),
        "python": platform.python_version(),
        "commit": "".join(_output_lines("git", "describe", "--always", "--dirty")),
        "versions": {"autotune-model": autotune_model.__version__, **versions},
    }


def _output_lines(program: str, *arguments: str) -> list[str]:
    if not shutil.which(program):
        return []
    folder = Path(__file__).parent
    result = subprocess.run([program, *arguments], capture_output=True, text=True, cwd=folder)
    return result.stdout.splitlines()
