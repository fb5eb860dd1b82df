"""Both hosts' autotuners over our runners, on a real GPU.

FlashInfer's is the real one, set up as its ``mm_fp4`` sets it up. TensorRT-LLM's is the stand-in.
"""

import statistics
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from autotune_model.runners.nvfp4 import scale_bytes
from autotune_model.runners.unified import UnifiedRunner
from benchmarks.stand_in import trtllm_stand_in

CLOCKS_PER_MICROSECOND = 1700  # At or below an H100's, so that a delay is never too long.


@dataclass
class LiveHost:
    tuner: Any
    autotune: Callable
    op: str
    runner: Any
    config: Any

    def choose(self, inputs):
        return self.tuner.choose_one(self.op, [self.runner], self.config, inputs)[1]

    def tune(self, layers):
        """From an empty cache. ``layers`` are the inputs of the largest batch."""
        self.tuner.clear_cache()
        with self.autotune():
            for inputs in layers:
                self.choose(inputs)
        torch.cuda.synchronize()

    @contextmanager
    def recording(self):
        """Gives a list that fills with (M, N, K, tactic, us) for every timing that is taken."""
        timings, original = [], type(self.tuner)._profile_single_kernel

        def recorded(tuner, runner, inputs, tactic, *args, **kwargs):
            time_ms = original(tuner, runner, inputs, tactic, *args, **kwargs)
            (m, half_k), n = inputs[0].shape, len(inputs[1])
            timings.append((m, n, 2 * half_k, tactic, 1e3 * time_ms))
            return time_ms

        recorded.__wrapped__ = original
        with mock.patch.object(type(self.tuner), "_profile_single_kernel", recorded):
            yield timings

    def time_us(self, inputs, tactic):
        """By the host's own method."""
        # FlashInfer reads this from the config, and would pass the keyword on to the runner.
        graph = {"use_cuda_graph": True} if self.op.startswith("trtllm") else {}
        measure = self.tuner._profile_single_kernel
        return 1e3 * measure(self.runner, inputs, tactic, self.config, **graph)


class _HostedRunner(UnifiedRunner):
    """Equal settings make equal runners, which share their bound kernels and cache keys."""

    def __hash__(self):
        return hash(self.unique_id())

    def __eq__(self, other):
        return type(other) is type(self) and other.unique_id() == self.unique_id()


@contextmanager
def live_trtllm(line="2026"):
    with trtllm_stand_in(line) as host:
        simulated = host.ops.NVFP4GemmUnifiedRunner

        class NVFP4GemmUnifiedRunner(_HostedRunner, host.autotuner.TunableRunner):
            tuning_config = simulated.tuning_config

            def __init__(self, output_buffer, output_dtype, allowed_backends):
                super().__init__(output_dtype, allowed_backends)

        host.ops.NVFP4GemmUnifiedRunner = NVFP4GemmUnifiedRunner
        yield LiveHost(
            host.autotuner.AutoTuner.get(),
            host.autotuner.autotune,
            "trtllm::nvfp4_gemm::gemm",
            NVFP4GemmUnifiedRunner(0, torch.bfloat16, "cutlass,cublaslt,cutedsl,cuda_core"),
            simulated.tuning_config,
        )


@contextmanager
def live_flashinfer(allowed_backends=None):
    import flashinfer.autotuner as host

    class HostedRunner(_HostedRunner, host.TunableRunner):
        pass

    def random_bytes(low, high):
        return lambda shape, dtype, device: torch.randint(
            low, high, shape, dtype=dtype, device=device
        )

    tokens = host.DynamicTensorSpec(
        (0,),
        (0,),
        lambda most: tuple(1 << power for power in range(most.bit_length())),
        lambda m: 1 << m.bit_length() - 1,
    )
    scales = host.ConstraintSpec(2, 0, lambda shapes: scale_bytes(shapes[0][0], 2 * shapes[0][1]))
    config = host.TuningConfig(
        dynamic_tensor_specs=(tokens,),
        constraint_specs=(scales,),
        # The data that our own tuner times with: any FP4 code, and scales from 0.5 to 2.
        tensor_initializers=((0, random_bytes(0, 256)), (2, random_bytes(0x30, 0x40))),
        use_cuda_graph=True,
        use_cold_l2_cache=True,
    )
    # FlashInfer would build its delay kernel with nvcc.
    with mock.patch.multiple(
        host.autotuner,
        delay_kernel=lambda us: torch.cuda._sleep(us * CLOCKS_PER_MICROSECOND),
        get_trtllm_utils_module=lambda: None,
    ):
        runner = HostedRunner(torch.bfloat16, allowed_backends)
        yield LiveHost(host.AutoTuner.get(), host.autotune, "fp4_gemm", runner, config)


def retimed_us(time_us, tactics, rounds=5):
    """The median time of each tactic. They take turns, so that drift favours none."""
    samples = {tactic: [] for tactic in tactics}
    for _ in range(rounds if len(samples) > 1 else 1):
        for tactic, taken in samples.items():
            taken.append(time_us(tactic))
    return {tactic: statistics.median(taken) for tactic, taken in samples.items()}
