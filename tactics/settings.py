"""The one place that reads our environment variables. Each call reads them afresh."""

import os
from pathlib import Path

from platformdirs import user_cache_path

from autotune_model.tactics.candidate import TimingMode
from autotune_model.tactics.errors import InputError

# TensorRT-LLM passes on to its workers only variables that start with TLLM or TRTLLM.
HOST_SWITCH = "TLLM_AUTOTUNE_MODEL"

HOSTS = ("trtllm", "flashinfer", "triton", "inductor")

_ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off")


def cache_dir() -> Path:
    """AUTOTUNE_MODEL_CACHE_DIR, or the user's own cache folder."""
    return _folder("AUTOTUNE_MODEL_CACHE_DIR") or user_cache_path("autotune-model")


def winners_dir() -> Path:
    return cache_dir() / "winners"


def own_winners_dir() -> Path:
    """Those of functions that were given to ``tune``."""
    return cache_dir() / "own-kernels"


def timings_dir() -> Path:
    return cache_dir() / "timings"


def summaries_dir() -> Path:
    """Where the plugin says what it did, in a file for each host and rank."""
    return cache_dir() / "summaries"


def kernels_dir() -> Path:
    """Where kernels compiled on demand are kept."""
    return cache_dir() / "kernels"


def precompiled_kernel_dir() -> Path | None:
    """AUTOTUNE_MODEL_KERNEL_DIR: a folder written by ``autotune-model compile``."""
    return _folder("AUTOTUNE_MODEL_KERNEL_DIR")


def strict() -> bool:
    """AUTOTUNE_MODEL_STRICT=1: a GEMM that no warm-up covered is an error."""
    return switch("AUTOTUNE_MODEL_STRICT")


def timing_mode() -> TimingMode:
    """AUTOTUNE_MODEL_EAGER=1: tune for, and serve, a model that runs without CUDA graphs."""
    return "eager" if switch("AUTOTUNE_MODEL_EAGER") else "graph_cold"


def host_switch() -> str:
    """TLLM_AUTOTUNE_MODEL: "1" or an effort turns the host plugin on. Empty when it is off."""
    return _word(HOST_SWITCH)


def hosts() -> tuple[str, ...]:
    """AUTOTUNE_MODEL_HOSTS: the hosts that the plugin covers, with commas between them."""
    names = tuple(os.environ.get("AUTOTUNE_MODEL_HOSTS", "").lower().replace(",", " ").split())
    for name in names:
        if name not in HOSTS:
            raise InputError(f"AUTOTUNE_MODEL_HOSTS takes {', '.join(HOSTS)}, not {name!r}")
    return names or HOSTS


def switch(variable: str) -> bool:
    if (word := _word(variable)) not in ("", "1"):
        raise InputError(f"{variable} must be one of {', '.join(_ON + _OFF)}, not {word!r}")
    return word == "1"


def expand_home(path: str | Path) -> Path:
    """``Path.expanduser`` would raise for a name that only looks like a user's: "~shapes.csv"."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _word(variable: str) -> str:
    """Every way to say on gives "1", and every way to say off gives ""."""
    word = os.environ.get(variable, "").strip().lower()
    return "1" if word in _ON else "" if word in _OFF else word


def _folder(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return expand_home(value) if value else None
