"""Triton's autotuner, compiling and timing only what our search asks for.

``prune_configs`` shows us the list. The sweep's first ``_bench`` runs the whole search, and the
rest are answered from it. ``run`` is left alone, as vLLM replaces it, so tuned calls pay nothing.
"""

import importlib
import math
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from autotune_model.hosts.patching import misfit_methods, shadowed
from autotune_model.hosts.session import Session
from autotune_model.tactics import settings

_METHODS = {
    "prune_configs": ("kwargs",),
    "_bench": ("args", "config", "meta"),
    "check_disk_cache": ("tuning_key", "configs", "bench_fn"),
}


def misfits(module: ModuleType) -> list[str]:
    found = misfit_methods(module.Autotuner, _METHODS)
    if not isinstance(vars(module.Autotuner).get("do_bench"), cached_property):
        found.append("Autotuner.do_bench is no cached property")
    try:
        importlib.import_module("triton.runtime._async_compile").AsyncCompileMode  # noqa: B018
    except (ImportError, AttributeError):
        found.append("AsyncCompileMode is missing")
    return found


class _NotOnDiskError(Exception):
    pass


class _KeyPart(str):
    """Passes for a config where the disk cache's key is made."""

    pre_hook = None


@contextmanager
def hooks(module: ModuleType, session: Session) -> Iterator[None]:
    host = module.Autotuner
    host_prune, host_bench, host_disk = (getattr(host, name) for name in _METHODS)
    listed: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()
    answers: WeakKeyDictionary[Any, deque[tuple[Any, Any]]] = WeakKeyDictionary()
    compiled: WeakKeyDictionary[Any, dict[object, set[str | None]]] = WeakKeyDictionary()

    def prune_configs(tuner: Any, kwargs: Any) -> Any:
        listed[tuner] = configs = list(host_prune(tuner, kwargs))
        answers.pop(tuner, None)
        return configs

    def _bench(tuner: Any, /, *args: Any, config: Any, **meta: Any) -> Any:
        configs, op = listed.pop(tuner, []), tuner.base_fn.__name__
        if len(configs) > 1 and config is configs[0] and _may_search(tuner, session, op, meta):
            with session.guard(op):
                from autotune_model.hosts.triton.sweep import Sweep

                sweep = Sweep(tuner, host_bench, configs, args, meta)
                if results := sweep.search(session, compiled.setdefault(tuner, {})):
                    untimed = [math.inf] * 3
                    answers[tuner] = deque(
                        (each, results.get(i, untimed)) for i, each in enumerate(configs)
                    )
                session.finish()
        # A subclass with a strategy of its own asks in another order, and gets real timings.
        if (pending := answers.get(tuner)) and pending[0][0] is config:
            return pending.popleft()[1]
        answers.pop(tuner, None)
        return host_bench(tuner, *args, config=config, **meta)

    def check_disk_cache(
        tuner: Any, tuning_key: Any, configs: Any, bench_fn: Callable[[], None]
    ) -> Any:
        """A stock sweep on disk is served. Our picks get a key of their own."""

        def miss() -> None:
            raise _NotOnDiskError

        try:
            if not session.is_auditing:
                with suppress(_NotOnDiskError):
                    return host_disk(tuner, tuning_key, configs, miss)
            ours = _KeyPart(f"autotune-model {settings.host_switch()}")
            return host_disk(tuner, tuning_key, [*configs, ours], bench_fn)
        finally:
            with session.guard():
                session.finish()  # With a warm cache, it says that we are on.

    with shadowed(
        host, prune_configs=prune_configs, _bench=_bench, check_disk_cache=check_disk_cache
    ):
        yield


def _may_search(tuner: Any, session: Session, op: str, meta: dict[str, Any]) -> bool:
    if not settings.host_switch() or session.has_failed(op) or meta.get("warmup"):
        return False
    # A user's timer may hold a collective, which ranks that time other configs would never leave.
    distributed = sys.modules.get("torch.distributed")
    is_grouped = distributed and distributed.is_available() and distributed.is_initialized()
    if tuner._do_bench and distributed and is_grouped and distributed.get_world_size() > 1:
        session.leave_alone(op, "its do_bench may wait for other ranks")
        return False
    return True
