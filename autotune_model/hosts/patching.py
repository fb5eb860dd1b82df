"""Replacing a host's methods for a while, and checking first that they are what we expect."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager


@contextmanager
def shadowed(owner: object, **replacements: object) -> Iterator[None]:
    """Set attributes on an instance or a class, and afterwards leave it exactly as it was."""
    before = dict(vars(owner))
    for name, replacement in replacements.items():
        setattr(owner, name, replacement)
    try:
        yield
    finally:
        for name in replacements:
            if name in before:
                setattr(owner, name, before[name])
            else:
                delattr(owner, name)


def misfit_methods(tuner_class: type, expected: Mapping[str, Sequence[str]]) -> list[str]:
    """Which methods are missing, or do not start with the expected parameters."""
    misfits = []
    for name, parameters in expected.items():
        method = getattr(tuner_class, name, None)
        if method is None:
            misfits.append(f"{tuner_class.__name__}.{name} is missing")
            continue
        found = list(inspect.signature(method).parameters)[1:]
        if found[: len(parameters)] != list(parameters):
            misfits.append(f"{tuner_class.__name__}.{name} takes ({', '.join(found)})")
    return misfits
