"""The one place that reads our environment variables. Each call reads them afresh."""

import os
from pathlib import Path

from platformdirs import user_cache_path

from autotune_model.tactics.candidate import TimingMode

# TensorRT-LLM passes on to its workers only variables that start with TLLM or TRTLLM.
HOST_SWITCH = "TLLM_AUTOTUNE_MODEL"


def cache_dir() -> Path:
    """AUTOTUNE_MODEL_CACHE_DIR, or the user's own cache folder."""
    return _folder("AUTOTUNE_MODEL_CACHE_DIR") or user_cache_path("autotune-model")


def winners_dir() -> Path:
    return cache_dir() / "winners"


def timings_dir() -> Path:
    return cache_dir() / "timings"


def kernels_dir() -> Path:
    """Where kernels compiled on demand are kept."""
    return cache_dir() / "kernels"


def precompiled_kernel_dir() -> Path | None:
    """AUTOTUNE_MODEL_KERNEL_DIR: a folder written by ``autotune-model compile``."""
    return _folder("AUTOTUNE_MODEL_KERNEL_DIR")


def strict() -> bool:
    """AUTOTUNE_MODEL_STRICT=1: a GEMM that no warm-up covered is an error."""
    return os.environ.get("AUTOTUNE_MODEL_STRICT") == "1"


def timing_mode() -> TimingMode:
    """AUTOTUNE_MODEL_EAGER=1: tune for, and serve, a model that runs without CUDA graphs."""
    return "eager" if os.environ.get("AUTOTUNE_MODEL_EAGER") == "1" else "graph_cold"


def host_switch() -> str:
    """TLLM_AUTOTUNE_MODEL: "1" or an effort turns the host plugin on. Empty when it is off."""
    value = os.environ.get(HOST_SWITCH, "").strip().lower()
    return "" if value in ("0", "false", "no", "off") else value


def expand_home(path: str | Path) -> Path:
    """``Path.expanduser`` would raise for a name that only looks like a user's: "~shapes.csv"."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _folder(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return expand_home(value) if value else None
