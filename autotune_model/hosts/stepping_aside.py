"""Which sweeps need no search, as far as that shows before anything has run."""

import re
from collections.abc import Sequence

# On an H100's host: what loading the search takes, and a host's least for one timing.
LOADING_S, LEAST_TIMING_S = 0.1, 0.001
USUAL_BUCKETS = 8
TOLERATED_LOSS = 0.02  # Of the time that the host has spent so far.
FEW_TACTICS = 4  # Ops that nest, or only trigger a compile, have no more.
MAX_RACED = 8  # Timing so few takes less than choosing among them. A rank's share is often so few.
# Neither host marks a collective, whose ranks must launch the same tactics in the same order.
_COLLECTIVE = re.compile(
    r"all_?reduce|all_?gather|all_?to_?all|reduce_?scatter|a2a|mega_?moe|\.comm\.|\.moe_ep\.", re.I
)


def why_leave_alone(op: str, runners: Sequence[object], tactics: int) -> str | None:
    names = [op, *(f"{type(each).__module__}.{type(each).__qualname__}" for each in runners)]
    if any(map(_COLLECTIVE.search, names)):
        return "it is a collective"
    if tactics <= FEW_TACTICS:
        return f"it has only {tactics} tactic{'s' * (tactics != 1)}"
    return None


def repays_loading(
    tactics: Sequence[object], delay_us: float, has_buckets: bool, host_s: float
) -> bool:
    """``host_s`` is how long the host has tuned so far."""
    sweep_s = (
        len(tactics) * (LEAST_TIMING_S + delay_us / 1e6) * (USUAL_BUCKETS if has_buckets else 1)
    )
    return any(map(may_compile, tactics)) or sweep_s + TOLERATED_LOSS * host_s >= LOADING_S


def is_raced(tactics: Sequence[object]) -> bool:
    return len(tactics) <= MAX_RACED and not any(map(may_compile, tactics))


def may_compile(tactic: object) -> bool:
    """An index, with or without its backend's name, is of a kernel that was built ahead."""
    match tactic:
        case int() | (str(), int()):
            return False
    return True
