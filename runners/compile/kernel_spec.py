"""The name of a compiled kernel."""

from collections.abc import Hashable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class KernelSpec:
    """Everything that decides a kernel's machine code. Sizes are run-time arguments.

    A compile worker imports ``module`` and calls its ``build(arch, *parameters)``, which returns
    the result of ``cute.compile`` with tvm-ffi enabled.
    """

    module: str
    arch: str
    parameters: tuple[Hashable, ...] = ()  # Python literals.
