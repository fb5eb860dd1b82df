"""Where and how tactics are timed: all that a saved winner depends on, besides its problem."""

from collections.abc import Mapping
from dataclasses import dataclass

from autotune_model.tactics.candidate import TimingMode
from autotune_model.tactics.device import Device


@dataclass(frozen=True, slots=True)
class Setup:
    device: Device
    timing_mode: TimingMode
    allowed_backends: tuple[str, ...]  # Sorted.
    versions: Mapping[str, str]  # Of each backend's kernels.
