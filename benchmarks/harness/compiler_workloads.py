"""What the compilers suite tunes. Each workload yields a name and a first call for each size."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from random import Random
from typing import Any

import torch
import triton
import triton.language as tl

Steps = Iterator[tuple[str, Callable[[], Any], Any]]  # The last is Triton's autotuner, or None.

_random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
_compile = partial(torch.compile, mode="max-autotune-no-cudagraphs", dynamic=False)


@triton.jit
def matmul(
    a,
    b,
    out,
    M,
    N,
    K,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
):
    tile, tiles_m, tiles_n = tl.program_id(0), tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    row, column = tl.swizzle2d(tile // tiles_n, tile % tiles_n, tiles_m, tiles_n, GROUP_M)
    rows = row * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = column * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        depth = start + tl.arange(0, BLOCK_K)
        left = tl.load(a + rows % M * K + depth[None, :])
        total = tl.dot(left, tl.load(b + columns * K + depth[:, None]), total)
    tl.store(out + rows * N + columns, total.to(tl.bfloat16), rows < M)


def matmul_configs() -> list[triton.Config]:
    """200 of those whose accumulators fit the registers. Some want too much shared memory."""
    names = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "GROUP_M")
    tiles = (16, 32, 64, 128, 256), (32, 64, 128, 256), (32, 64, 128)
    every = product(*tiles, (1, 8), (3, 4, 5), (4, 8))
    fitting = [each for each in every if 8 <= each[0] * each[1] // (32 * each[5]) <= 128]
    return [
        triton.Config(dict(zip(names, sizes, strict=True)), num_stages=stages, num_warps=warps)
        for *sizes, stages, warps in sorted(Random(0).sample(fitting, 200))
    ]


def triton_matmul() -> Steps:
    kernel = triton.autotune(matmul_configs(), key=["M", "N", "K"])(matmul)
    n, k = 5120, 4096
    weight = _random(n, k)

    def call(x: torch.Tensor) -> torch.Tensor:
        m, out = len(x), x.new_empty(len(x), n)
        kernel[lambda c: (triton.cdiv(m, c["BLOCK_M"]) * (n // c["BLOCK_N"]),)](
            x, weight, out, m, n, k
        )
        return out

    for m in (1024, 64, 4096, 256):
        yield f"M={m}", partial(call, _random(m, k)), kernel


def liger_dyt() -> Steps:
    from liger_kernel.ops import dyt

    for width in (4096, 7168):
        operands = _random(4096, width), _random(1), _random(width), _random(width)
        yield f"width={width}", partial(dyt.liger_dyt_fwd, *operands), dyt._dyt_fwd_kernel


def inductor_gemms() -> Steps:
    """The four GEMMs of a Llama 8B layer, with what follows each."""
    shapes = (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)
    qkv, out, gate_up, down = (_random(n, k) * k**-0.5 for n, k in shapes)

    @_compile
    def layer(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = x + x @ out.T
        gate, up = (hidden @ gate_up.T).chunk(2, dim=1)
        return x @ qkv.T, hidden + (torch.nn.functional.silu(gate) * up) @ down.T

    for m in (16, 256, 4096):
        yield f"M={m}", partial(layer, _random(m, 4096)), None


def inductor_exhaustive() -> Steps:
    torch._inductor.config.max_autotune_gemm_search_space = "EXHAUSTIVE"
    return inductor_gemms()


def inductor_model() -> Steps:
    """Two layers of transformers' Qwen2 at the 1.5B model's widths, with random weights."""
    from transformers import Qwen2Config, Qwen2Model

    widths = {"hidden_size": 1536, "intermediate_size": 8960, "vocab_size": 1024}
    heads = {"num_attention_heads": 12, "num_key_value_heads": 2}
    config = Qwen2Config(num_hidden_layers=2, use_cache=False, **widths, **heads)
    with torch.device("cuda"):
        model, tokens = Qwen2Model(config).bfloat16().eval(), torch.randint(1024, (1, 512))
    yield "512 tokens", partial(_compile(lambda: model(tokens).last_hidden_state)), None


def inductor_flex() -> Steps:
    from torch.nn.attention.flex_attention import flex_attention

    operands = [_random(2, 16, 2048, 128) for _ in range(3)]
    yield "2,048 tokens", partial(_compile(flex_attention), *operands), None


WORKLOADS: dict[str, Callable[[], Steps]] = {
    each.__name__: each
    for each in (
        *(triton_matmul, liger_dyt),
        *(inductor_gemms, inductor_exhaustive, inductor_model, inductor_flex),
    )
}
