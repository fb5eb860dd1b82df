"""Turns the plugin on and off. Outside a host's tuning mode, none of our code runs."""

import importlib
import logging
import os
import sys
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from _autotune_model_startup import COMPILER_MODULES, HOST_MODULES, stop_watching, watch
from autotune_model.hosts.session import Session, effort_named
from autotune_model.hosts.shortener import Shortener
from autotune_model.tactics import settings

logger = logging.getLogger(__package__)

# Each adapter module has ``misfits(module)`` and ``hooks(module, tuner, shortener)``.
# A compiler has no tuning mode: its ``hooks(module, session)`` stay on until ``uninstall``.
_MODULES = (*HOST_MODULES, *COMPILER_MODULES)
ADAPTERS = dict(zip(_MODULES, settings.HOSTS, strict=True))
HOST_NAMES = dict(zip(_MODULES, ("TensorRT-LLM", "FlashInfer", "Triton", "Inductor"), strict=True))

_compiler_hooks: dict[str, ExitStack] = {}


def install(effort: str = "default") -> None:
    """Speed up the hosts' tuning, here and in workers started from now on.

    The hosts may be imported before or after. AUTOTUNE_MODEL_HOSTS says which are covered.
    """
    effort_named(effort)
    settings.hosts()
    os.environ[settings.HOST_SWITCH] = "1" if effort == "default" else effort
    watch()
    for module in _imported(_MODULES):
        attach(module)


def uninstall() -> None:
    """Leave the hosts as they were. Winners that they have cached stay."""
    os.environ.pop(settings.HOST_SWITCH, None)
    stop_watching()
    while _compiler_hooks:
        _compiler_hooks.popitem()[1].close()
    for module in _imported(HOST_MODULES):
        switch = vars(module.AutoTuner).get("is_tuning_mode")
        if isinstance(switch, _TuningSwitch):
            switch.stop()
            switch.session.wait()
            del module.AutoTuner.is_tuning_mode


def attach(module: ModuleType) -> None:
    """Start following a host's tuning mode."""
    if module.__name__ in COMPILER_MODULES:
        _hook_compiler(module)
        return
    if "is_tuning_mode" not in vars(module.AutoTuner):
        module.AutoTuner.is_tuning_mode = _TuningSwitch(module)
    tuner = module.AutoTuner._instance
    if tuner is not None:
        tuner.is_tuning_mode = tuner.is_tuning_mode  # It may be tuning already.


def adapter_for(module_name: str) -> ModuleType:
    return importlib.import_module(f"autotune_model.hosts.{ADAPTERS[module_name]}.adapter")


def _imported(names: tuple[str, ...]) -> list[ModuleType]:
    return [sys.modules[name] for name in names if name in sys.modules]


def _hook_compiler(module: ModuleType) -> None:
    name = module.__name__
    if name in _compiler_hooks or not settings.host_switch():
        return
    session, hooks = Session(HOST_NAMES[name]), ExitStack()
    with session.guard():
        if ADAPTERS[name] not in settings.hosts():
            return
        hooks.callback(session.wait)
        hooks.enter_context(_fitting_adapter(module).hooks(module, session))
    _compiler_hooks[name] = hooks  # Also after a failure, which is then not reported again.


def _fitting_adapter(module: ModuleType) -> ModuleType:
    _show_our_log()
    effort_named(settings.host_switch())
    adapter = adapter_for(module.__name__)
    if misfits := adapter.misfits(module):
        raise RuntimeError(f"this version of the host differs: {'; '.join(misfits)}")
    return adapter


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
        for module in _imported(COMPILER_MODULES):  # They were imported before the switch came.
            _hook_compiler(module)
        if ADAPTERS[self._module.__name__] not in settings.hosts():
            self._tuner = None
            return
        adapter = _fitting_adapter(self._module)
        self._hooks.enter_context(adapter.hooks(self._module, tuner, self._shortener))


def _show_our_log() -> None:
    """Servers rarely set up Python's logging, and whoever turned us on wants to see it work."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
