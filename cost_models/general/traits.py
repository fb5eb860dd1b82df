"""Named traits of a tactic, read from its signature or parameters. It knows no library."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from functools import lru_cache

from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.kernel_launch import KernelLaunch

# Numbers are ordered. Any other value is only equal to another, or not.
Traits = dict[str, Hashable]

# A mangled name's template values, back-references, and the lengths that precede identifiers.
_MANGLED = re.compile(r"L[a-z](\d+)E|S[0-9A-Z]{0,3}_|E\d+E|(\d+)(?=[A-Za-z_])")
_NUMBER = re.compile(r"\d+")


def parts_of(candidate: Candidate) -> dict[Hashable, Traits]:
    """By role, the parts whose latencies add up: each kernel, or each group of parameters.

    Parameters named "fc1.tile" and "fc2.tile" belong to two parts.
    """
    parts: dict[Hashable, Traits] = {}
    met: Counter[str] = Counter()
    for kernel in candidate.kernels:
        role, traits = _kernel_traits(kernel)
        met[role] += 1
        parts[role, met[role]] = traits
    for name, value in () if parts else candidate.parameters or [("", candidate.sub_tactic)]:
        traits = parts.setdefault(name.rpartition(".")[0], {"backend": candidate.backend})
        # A bare integer is a place in a list, and says nothing of its neighbours.
        traits.update(_flattened(name, value if name or type(value) is not int else str(value)))
    return parts


def _flattened(name: str, value: Hashable) -> Iterator[tuple[str, Hashable]]:
    if isinstance(value, tuple):
        for position, item in enumerate(value):
            yield from _flattened(f"{name}[{position}]", item)
    else:
        yield name, value


@lru_cache(maxsize=4096)
def _kernel_traits(kernel: KernelLaunch) -> tuple[str, Traits]:
    role, traits = _name_traits(kernel.name)
    launch = (kernel.block, tuple(max(size, 1) for size in kernel.cluster), kernel.registers)
    return role, {**traits, **dict(_flattened("launch", launch)), "shared": kernel.shared_bytes}


@lru_cache(maxsize=4096)
def _name_traits(name: str) -> tuple[str, Traits]:
    """The name's first word, and its words and numbers, each number under the word before it."""
    traits: Traits = {}
    met: dict[str, int] = {}
    word, values = "", 0
    for token in _tokens(name):
        if isinstance(token, int):
            values += 1
            traits.setdefault(f"{word}<{values}>", token)
            continue
        word, numbers = _without_numbers(token)
        values, met[word] = 0, met.get(word, 0) + 1
        traits[word] = True
        for position, number in enumerate(numbers):
            traits[f"{word} {met[word]}.{position}"] = number
    return next(iter(met), ""), traits


def _tokens(name: str) -> Iterator[str | int]:
    if not name.startswith("_Z"):
        yield from name.split("_")
        return
    position = 0
    while found := _MANGLED.search(name, position):
        value, length = found.groups()
        position = found.end()
        if value:
            yield int(value)
        elif length:
            yield name[position : (position := position + int(length))]


@lru_cache(maxsize=4096)
def _without_numbers(token: str) -> tuple[str, list[int]]:
    return _NUMBER.sub("#", token), list(map(int, _NUMBER.findall(token)))
