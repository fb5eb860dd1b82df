"""Notices when a host's autotuner is imported. ``autotune_model.pth`` runs this at start-up.

It stands outside the package, and imports only ``os`` and ``sys``, because every Python process
in the environment pays for it.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

HOST_MODULES = ("tensorrt_llm._torch.autotuner", "flashinfer.autotuner")
# Most programs that import these have no use for us, so with the switch unset they stay untouched.
COMPILER_MODULES = ("triton.runtime.autotuner", "torch._inductor.compile_fx")


class HostWatcher:
    """A finder that finds nothing of its own, and runs ``_attach`` after a host has loaded."""

    @classmethod
    def find_spec(
        cls, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        is_wanted = name in COMPILER_MODULES and "TLLM_AUTOTUNE_MODEL" in os.environ
        if name not in HOST_MODULES and not is_wanted:
            return None
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            # Until Python 3.12, a finder may have only the older find_module.
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                _attach_after_loading(spec)
                return spec
        return None


def watch() -> None:
    if HostWatcher not in sys.meta_path:
        sys.meta_path.insert(0, HostWatcher)


def stop_watching() -> None:
    if HostWatcher in sys.meta_path:
        sys.meta_path.remove(HostWatcher)


def _attach_after_loading(spec: "ModuleSpec") -> None:
    if spec.loader is None:
        return
    loader = spec.loader

    class AttachingLoader:
        def __getattr__(self, name: str) -> object:
            return getattr(loader, name)

        def exec_module(self, module: "ModuleType") -> None:
            spec.loader = module.__loader__ = loader
            loader.exec_module(module)
            _attach(module)

    spec.loader = AttachingLoader()  # type: ignore[assignment]


def _attach(module: "ModuleType") -> None:
    try:
        from autotune_model.hosts.plugin import attach

        attach(module)
    except Exception:  # Nothing of ours may stop a host from loading.
        import logging

        logging.getLogger("autotune_model.hosts").warning(
            "autotune-model could not attach to %s", module.__name__, exc_info=True
        )
