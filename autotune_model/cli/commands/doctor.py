"""``autotune-model doctor``: the GPU, our backends, the hosts, and whether each hook fits."""

import importlib
import importlib.util
import subprocess
import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Literal

from autotune_model.cli.commands import Report
from autotune_model.cli.text_table import format_table
from autotune_model.hosts import plugin
from autotune_model.hosts.session import effort_named
from autotune_model.tactics import settings
from autotune_model.tactics.device import Device
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.problem import Problem

CUTEDSL_ADVICE = """\
TensorRT-LLM leaves its CuTe DSL backend off, as each of its tactics must be compiled. The plugin
compiles only the few that it times. To turn it on, give trtllm-serve this --extra_llm_api_options:

    nvfp4_gemm_config:
      allowed_backends: [cutlass, cublaslt, cutedsl, cuda_core]"""

_SAMPLE = Problem(8, 4096, 4096)  # Small enough for every backend.


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    status: Literal["ok", "absent", "broken"]  # Only "broken" is a fault.
    detail: str


def add_arguments(parser: ArgumentParser) -> None:
    """It takes none."""


def run(args: Namespace) -> Report:
    checks = [*_gpu_and_backends(), *map(_host, plugin.ADAPTERS), _startup_hook(), _switch()]
    checks += _misread_settings()
    table = format_table(("check", "status", "detail"), [[*asdict(c).values()] for c in checks])
    return Report(
        {"checks": [asdict(check) for check in checks], "advice": [CUTEDSL_ADVICE]},
        f"{table}\n\n{CUTEDSL_ADVICE}",
        exit_code=int(any(check.status == "broken" for check in checks)),
    )


def _gpu_and_backends() -> list[Check]:
    if importlib.util.find_spec("torch") is None:
        return [Check("GPU", "absent", "torch is not installed")]
    import torch

    from autotune_model.runners.compile.kernel_cache import kernel_cache
    from autotune_model.runners.live_device import live_device
    from autotune_model.runners.unified import backend_names

    if why_not := kernel_cache().why_no_compiler:
        compiler = Check("compiler", "absent", why_not)
    else:
        compiler = Check("compiler", "ok", f"kernels go to {kernel_cache().folder}")
    if not torch.cuda.is_available():
        gpu = Check("GPU", "absent", f"torch {torch.__version__} finds none")
        backends = [Check(f"backend {name}", "absent", "needs a GPU") for name in backend_names()]
    else:
        device = live_device(torch.cuda.current_device())
        gpu = Check("GPU", "ok", f"{device.name}, SM{device.sm_version}, {device.sm_count} SMs")
        backends = [_backend(name, device) for name in backend_names()]
    return [gpu, compiler, *backends]


def _backend(name: str, device: Device) -> Check:
    from autotune_model.runners.base import UnsupportedError
    from autotune_model.runners.unified import UnifiedRunner

    try:
        count = len(UnifiedRunner(allowed_backends=name).candidates(_SAMPLE, device))
    except UnsupportedError as error:
        return Check(f"backend {name}", "absent", str(error))
    except Exception as error:  # Whatever a broken library raises is the diagnosis.
        return Check(f"backend {name}", "broken", _one_line(error))
    return Check(f"backend {name}", "ok", f"{count} tactics at M=8, N=K=4096")


def _host(module_name: str) -> Check:
    package = module_name.partition(".")[0]
    name = plugin.HOST_NAMES[module_name]
    if importlib.util.find_spec(package) is None:
        return Check(name, "absent", "not installed")
    try:
        with warnings.catch_warnings(record=True):  # A host's own would bury the report.
            module = importlib.import_module(module_name)
    except Exception as error:
        return Check(name, "absent", f"installed, but cannot be imported: {_one_line(error)}")
    adapter = plugin.adapter_for(module_name)
    version = getattr(sys.modules[package], "__version__", "unknown version")
    if misfits := adapter.misfits(module):
        return Check(name, "broken", f"{version}: {'; '.join(misfits)}")
    if package == "tensorrt_llm":
        version = f"{version} ({adapter.generation(module)})"
    return Check(name, "ok", f"{version}: every hook fits")


def _startup_hook() -> Check:
    """Asked of a fresh interpreter, as a worker is."""
    probe = "import sys; sys.exit('_autotune_model_startup' not in sys.modules)"
    if subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0:
        return Check("start-up hook", "ok", "runs in every new Python process")
    return Check(
        "start-up hook",
        "broken" if settings.host_switch() else "absent",
        "autotune_model.pth is not in site-packages, so workers get no plugin: install with pip",
    )


def _switch() -> Check:
    if not (value := settings.host_switch()):
        return Check("plugin", "absent", f"off: set {settings.HOST_SWITCH}=1")
    try:
        hosts = ", ".join(settings.hosts())
        return Check("plugin", "ok", f"on, with {effort_named(value)} effort, for {hosts}")
    except InputError as error:
        return Check("plugin", "broken", str(error))


def _misread_settings() -> Iterator[Check]:
    for read in settings.strict, settings.timing_mode, settings.hosts:
        try:
            read()
        except InputError as error:
            yield Check("environment", "broken", str(error))


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]
