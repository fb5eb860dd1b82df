"""Makes GPU kernel autotuners finish sooner, by timing only the tactics that could win."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autotune_model.hosts.plugin import install, uninstall
    from autotune_model.ops.runtime import autotune, load_winners, misses
    from autotune_model.own_kernels import tune

__all__ = ["autotune", "install", "load_winners", "misses", "tune", "uninstall"]
__version__ = "0.2.0"


def __getattr__(name: str) -> object:
    """Importing the package imports neither torch nor numpy."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    homes = {"install": "hosts.plugin", "uninstall": "hosts.plugin", "tune": "own_kernels"}
    module = homes.get(name, "ops.runtime")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
