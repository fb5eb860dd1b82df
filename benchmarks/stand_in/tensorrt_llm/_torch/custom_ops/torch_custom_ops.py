"""The NVFP4 op. Tests set ``kernels`` to a simulated GPU, or swap in a runner of real kernels."""

import torch
from tensorrt_llm import IS_2026_LINE
from tensorrt_llm._torch.autotuner import (
    AutoTuner,
    ConstraintSpec,
    DistributedTuningStrategy,
    DynamicTensorSpec,
    TunableRunner,
    TuningConfig,
)
from torch import Tensor

DEFAULT_BACKENDS = "cutlass,cublaslt,cuda_core"

kernels = None


def _round_down(tokens):
    return 1 << tokens.bit_length() - 1


def _buckets(tokens):
    return tuple(1 << power for power in range(tokens.bit_length()))


def _scale_size(shapes):
    tokens, half_k = shapes[0]
    return 2 * -(-tokens // 128) * 128 * -(-(half_k // 16) // 4) * 4


class NVFP4GemmUnifiedRunner(TunableRunner):
    tuning_config = TuningConfig(
        dynamic_tensor_specs=(DynamicTensorSpec(0, 0, _buckets, _round_down),),
        constraint_specs=(ConstraintSpec(2, 0, _scale_size),),
        distributed_tuning_strategy=DistributedTuningStrategy.PARALLEL,
    )

    def __init__(self, output_buffer, output_dtype, allowed_backends):
        self.output_buffer = output_buffer
        self.output_dtype = output_dtype
        self.allowed_backends = allowed_backends

    def unique_id(self):
        return self.output_buffer, self.output_dtype, tuple(self.allowed_backends)

    def get_valid_tactics(self, inputs, profile, **kwargs):
        listed = kernels.trtllm_tactics(len(inputs[0]))
        return [tactic for tactic in listed if tactic[0] in self.allowed_backends]

    def should_profile_tactic_in_subprocess(self, custom_op, inputs, tactic, config, **kwargs):
        return tactic[0] == "cutedsl"

    def forward(self, inputs, tactic=-1, **kwargs):
        (m, half_k), n = inputs[0].shape, len(inputs[1])
        kernels.run(m, n, 2 * half_k, tactic)
        return torch.empty(m, n, dtype=self.output_dtype)


def _tuned_gemm(inputs, output_dtype, output_buffer, allowed_backends, **kwargs):
    backends = [name.strip() for name in allowed_backends.split(",")]
    if not set(backends) <= {"cutlass", "cublaslt", "cutedsl", "cuda_core"}:
        raise ValueError(f"Unknown backend in {allowed_backends!r}")
    runner = NVFP4GemmUnifiedRunner(output_buffer, output_dtype, backends)
    _, tactic = AutoTuner.get().choose_one(
        "trtllm::nvfp4_gemm::gemm", [runner], runner.tuning_config, inputs, **kwargs
    )
    return runner(inputs, tactic=tactic, **kwargs)


def _gemm_1_2(
    act_fp4: Tensor,
    weight: Tensor,
    act_sf: Tensor,
    weight_scale: Tensor,
    alpha: Tensor,
    output_dtype: torch.dtype,
    to_userbuffers: bool = False,
    allowed_backends: str = DEFAULT_BACKENDS,
) -> Tensor:
    inputs = [act_fp4, weight, act_sf, weight_scale, alpha]
    return _tuned_gemm(inputs, output_dtype, to_userbuffers, allowed_backends)


def _gemm_2026(
    act_fp4: Tensor,
    weight: Tensor,
    act_sf: Tensor,
    weight_scale: Tensor,
    alpha: Tensor,
    output_dtype: torch.dtype,
    output_buffer_kind: int = 0,
    allowed_backends: str = DEFAULT_BACKENDS,
    group: list[int] | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    inputs = [act_fp4, weight, act_sf, weight_scale, alpha]
    return _tuned_gemm(inputs, output_dtype, output_buffer_kind, allowed_backends, bias=bias)


nvfp4_gemm = torch.library.custom_op(
    "trtllm::nvfp4_gemm", _gemm_2026 if IS_2026_LINE else _gemm_1_2, mutates_args=()
)


@nvfp4_gemm.register_fake
def _(act_fp4, weight, act_sf, weight_scale, alpha, output_dtype, *args, **kwargs):
    return act_fp4.new_empty((act_fp4.shape[0], weight.shape[0]), dtype=output_dtype)
