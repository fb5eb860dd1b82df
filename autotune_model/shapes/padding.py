"""The multiples to which each host pads an NVFP4 weight."""

from dataclasses import dataclass

# Both hosts pad the outputs of an expert's first GEMM, and so the inputs of its second.
EXPERT_ROWS = 128


@dataclass(frozen=True, slots=True)
class Padding:
    dense: int = 1  # N and K of each rank's share.
    vocabulary: int = 1  # Before it is split.
    expert_rows: int = 1
    expert_hidden: int = 1


# TensorRT-LLM's are those of NVFP4LinearMethod and its CUTLASS MoE. vLLM's are those of
# pad_nvfp4_weight_for_cutlass, VocabParallelEmbedding and its FlashInfer trtllm-gen MoE.
HOST_PADDINGS = {
    "trtllm": Padding(32, 1, EXPERT_ROWS, 1),
    "vllm": Padding(32, 64, EXPERT_ROWS, 256),
}


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
