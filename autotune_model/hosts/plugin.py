"""Turns the plugin on and off. Outside a host's tuning mode, none of our code runs."""

import importlib
import logging
import os
import sys
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from _autotune_model_startup import HOST_MODULES, stop_watching, watch
from autotune_model.hosts.session import Session, effort_named
from autotune_model.hosts.shortener import Shortener
from autotune_model.tactics import settings

logger = logging.getLogger(__package__)

# Each adapter module has ``misfits(module)`` and ``hooks(module, tuner, shortener)``.
ADAPTERS = dict(zip(HOST_MODULES, ("trtllm", "flashinfer"), strict=True))
HOST_NAMES = dict(zip(HOST_MODULES, ("TensorRT-LLM", "FlashInfer"), strict=True))


def install(effort: str = "default") -> None:
    """Speed up TensorRT-LLM's and FlashInfer's tuning, here and in workers started from now on.

    The hosts may be imported before or after.
    """
    effort_named(effort)
    os.environ[settings.HOST_SWITCH] = "1" if effort == "default" else effort
    watch()
    for module in _imported_hosts():
        attach(module)


def uninstall() -> None:
    """Leave the hosts as they were. Winners that they have cached stay."""
    os.environ.pop(settings.HOST_SWITCH, None)
    stop_watching()
    for module in _imported_hosts():
        switch = vars(module.AutoTuner).get("is_tuning_mode")
        if isinstance(switch, _TuningSwitch):
            switch.stop()
            switch.session.wait()
            del module.AutoTuner.is_tuning_mode


def attach(module: ModuleType) -> None:
    """Start following a host's tuning mode."""
    if "is_tuning_mode" not in vars(module.AutoTuner):
        module.AutoTuner.is_tuning_mode = _TuningSwitch(module)
    tuner = module.AutoTuner._instance
    if tuner is not None:
        tuner.is_tuning_mode = tuner.is_tuning_mode  # It may be tuning already.


def adapter_for(module_name: str) -> ModuleType:
    return importlib.import_module(f"autotune_model.hosts.{ADAPTERS[module_name]}.adapter")


def _imported_hosts() -> list[ModuleType]:
    return [sys.modules[name] for name in HOST_MODULES if name in sys.modules]


class _TuningSwitch:
    """Sees each assignment to ``AutoTuner.is_tuning_mode``, and hooks the tuner while it is true.

    Engines import ``autotune`` by name, so wrapping that would come too late. This descriptor has
    no ``__get__``, so reading the attribute, as every GEMM does, goes straight to the instance.
    """

    def __init__(self, module: ModuleType) -> None:
        self._module = module
        self.session = Session(HOST_NAMES[module.__name__])
        self._shortener = Shortener(self.session)
        self._tuner: Any = None
        self._hooks = ExitStack()

    def __set__(self, tuner: Any, is_tuning: bool) -> None:
        vars(tuner)["is_tuning_mode"] = is_tuning
        if not is_tuning and tuner is self._tuner:
            self.stop()
        # Read now, not at start-up: a worker is given its variables after it has started.
        elif is_tuning and self._tuner is None and settings.host_switch():
            self._tuner = tuner
            with self.session.guard():
                self._start(tuner)

    def stop(self) -> None:
        if self._tuner is None:
            return
        self._tuner = None
        with self.session.guard():
            self._hooks.close()
            self.session.finish()

    def _start(self, tuner: Any) -> None:
        _show_our_log()
        effort_named(settings.host_switch())
        adapter = adapter_for(self._module.__name__)
        if misfits := adapter.misfits(self._module):
            raise RuntimeError(f"this version of the host differs: {'; '.join(misfits)}")
        self._hooks.enter_context(adapter.hooks(self._module, tuner, self._shortener))


def _show_our_log() -> None:
    """Servers rarely set up Python's logging, and whoever turned us on wants to see it work."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
