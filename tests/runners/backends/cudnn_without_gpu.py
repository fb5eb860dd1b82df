"""Drives the real cuDNN Frontend as far as it goes with no GPU: python THIS SM_VERSION.

Every form and tactic passes the package's own checks. One kernel of each class is compiled, and
its name printed. Nothing is launched.
"""

import os
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch

from autotune_model.runners import nvfp4
from autotune_model.runners.backends import cudnn as backend
from autotune_model.runners.grouped.check import random_grouped_operands
from autotune_model.runners.grouped.operands import empty_outputs
from autotune_model.tactics.known_devices import known_device
from tests.grouped_problems import FORMS, grouped

REAL_EMPTY = torch.empty
ONE_GROUP = ("no_offsets", "prob")


def aligned_on_cpu(*shape, device=None, **options):
    """As the CUDA allocator aligns it."""
    like = REAL_EMPTY(*shape, device="meta", **options)
    if device == "meta":
        return like
    buffer = REAL_EMPTY(like.nbytes + 512, dtype=torch.uint8)
    return buffer[-buffer.data_ptr() % 512 :][: like.nbytes].view(like.dtype).view(like.shape)


def main(sm_version):
    os.environ["CUTE_DSL_ARCH"] = f"sm_{sm_version}a"
    import cutlass.cute
    import cutlass.utils

    real_compile, compiled, launches = cutlass.cute.compile, set(), []

    def compile_once(kernel, *arguments, **options):
        if type(kernel) not in compiled:
            real_compile(kernel, *arguments, **options)
            compiled.add(type(kernel))
            print("compiled", type(kernel).__module__)
        return lambda *arguments: launches.append(kernel)

    cutlass.cute.compile = compile_once
    cutlass.utils.HardwareInfo = lambda: SimpleNamespace(get_max_active_clusters=lambda n: 148 // n)
    torch.empty, backend.quantize_on_gpu = aligned_on_cpu, nvfp4.quantize
    mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        current_device=lambda: 0,
        get_device_capability=lambda *_: divmod(sm_version, 10),
        current_stream=lambda *_, **__: SimpleNamespace(cuda_stream=0),
    ).start()

    runner, device = backend.CudnnRunner(), known_device("NVIDIA B200")
    device = replace(device, sm_version=sm_version)
    for form in FORMS:
        for experts, m, words in (2, 512, ("prob",)), (1, 77, ("no_offsets",)), (1, 9, ONE_GROUP):
            problem = grouped(experts, m, 256, 256, form + words)
            tensors = (*random_grouped_operands(problem, "cpu"), *empty_outputs(problem, "cpu"))
            for candidate in runner.candidates(problem, device):
                launches.clear()
                runner.bind(problem, device, candidate.sub_tactic)(*tensors)
                assert len(launches) == 1, (problem, candidate)


if __name__ == "__main__":
    main(int(sys.argv[1]))
