"""Each family's configs, problems, operands and reference."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

from autotune_model.tactics.problem import Problem
from benchmarks.triton_families import kernels

Config = dict[str, int]
# The grid, and the arguments before the config's.
Launch = tuple[tuple[int, ...], tuple[Any, ...]]

HEAD_DIM = 128
SMS = 132
SHARED_BYTES = 227 * 1024
MAX_ACCUMULATORS = 128  # For each thread. Many more spill, and take long to compile.


class Operands(NamedTuple):
    cold: Sequence[Tensor]  # What a served model would not find in L2.
    out: Tensor
    launch: Callable[..., Launch]  # Given a config, then the cold tensors.
    reference: Callable[[], Tensor]


class Family(NamedTuple):
    kernel: Any
    configs: Sequence[Config]
    problems: Sequence[Problem]
    operands: Callable[[Problem], Operands]


def _random(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, dtype=torch.float16) * scale


def _norm(problem: Problem) -> Operands:
    m, width = problem.m, dict(problem.sizes)["width"]
    x, residual, weight, out = (_random(rows, width) for rows in (m, m, 1, m))
    return Operands(
        (x, residual),
        out,
        lambda config, *cold: ((cdiv(m, config["ROWS"]),), (*cold, weight, out, m, width)),
        lambda: torch.rms_norm(x.float() + residual, (width,), weight[0].float(), 1e-6),
    )


def _attention(problem: Problem) -> Operands:
    m, (context, heads, kv_heads) = problem.m, dict(problem.sizes).values()
    length, group = context + m, heads // kv_heads
    q, out = (_random(heads, m, HEAD_DIM) for _ in range(2))
    k, v = (_random(kv_heads, length, HEAD_DIM) for _ in range(2))

    def launch(config: Config, *cold: Tensor) -> Launch:
        return (cdiv(m, config["BLOCK_M"]), heads), (q, *cold, out, m, length, group, HEAD_DIM)

    def reference() -> Tensor:
        scores = q.float() @ k.float().repeat_interleave(group, 0).mT / HEAD_DIM**0.5
        is_hidden = torch.ones(m, length, dtype=torch.bool).triu(context + 1)
        shares = scores.masked_fill(is_hidden, -torch.inf).softmax(-1)
        return shares @ v.float().repeat_interleave(group, 0)

    return Operands((k, v), out, launch, reference)


def _tma_gemm(problem: Problem) -> Operands:
    m, n, k = problem.m, problem.n, problem.k
    a, b, out = _random(m, k), _random(n, k, scale=k**-0.5), _random(m, n)

    def launch(config: Config, weight: Tensor) -> Launch:
        rows, columns, depth = (config[f"BLOCK_{axis}"] for axis in "MNK")
        blocks = ([rows, depth], [columns, depth], [rows, columns])
        described = map(TensorDescriptor.from_tensor, (a, weight, out), blocks)
        return (min(cdiv(m, rows) * cdiv(n, columns), SMS),), (*described, m, n, k, SMS)

    return Operands((b,), out, launch, lambda: a @ b.T)


def _experts(problem: Problem) -> Operands:
    m, n, k, experts = problem.m, problem.n, problem.k, problem.groups
    a, b, out = _random(m, k), _random(experts, n, k, scale=k**-0.5), _random(m, n)
    random = Random(m)
    popularity = [random.lognormvariate(0, 0.5) for _ in range(experts)]
    routed = sorted(random.choices(range(experts), popularity, k=m))
    ends = {expert: token + 1 for token, expert in enumerate(routed)}
    spans = list(zip(ends, [0, *ends.values()], ends.values(), strict=False))

    @cache
    def tiles_of(rows: int) -> Tensor:
        tiles = [(e, first, end) for e, start, end in spans for first in range(start, end, rows)]
        return torch.tensor(tiles, dtype=torch.int32)

    def launch(config: Config, weight: Tensor) -> Launch:
        tiles = tiles_of(config["BLOCK_SIZE_M"])
        return (n // config["BLOCK_SIZE_N"], len(tiles)), (a, weight, out, tiles, n, k)

    return Operands((b,), out, launch, lambda: torch.cat([a[i:j] @ b[e].T for e, i, j in spans]))


def _int8_gemm(problem: Problem) -> Operands:
    m, n, k = problem.m, problem.n, problem.k
    a, scales, out = _random(m, k), _random(n, scale=k**-0.5 / 64), _random(m, n)
    b = torch.randint(-127, 128, (n, k), dtype=torch.int8)

    def launch(config: Config, weight: Tensor) -> Launch:
        if config["SPLIT_K"] > 1:
            out.zero_()
        grid = cdiv(m, config["BLOCK_M"]), n // config["BLOCK_N"], config["SPLIT_K"]
        return grid, (a, weight, scales, out, m, n, k)

    return Operands((b,), out, launch, lambda: a @ (b * scales[:, None]).T)


def _configs(count: int, fits: Callable[..., bool], **values: Sequence[int]) -> list[Config]:
    """A fixed sample of the combinations that fit."""
    usable = [each for each in product(*values.values()) if fits(*each)]
    sample = sorted(Random(0).sample(usable, min(count, len(usable))))
    return [dict(zip(values, each, strict=True)) for each in sample]


def _tile_fits(m: int, n: int, k: int, stages: int, warps: int, *_: int) -> bool:
    is_held = 8 <= m * n // (32 * warps) <= MAX_ACCUMULATORS
    return is_held and 2 * stages * k * (m + n) <= SHARED_BYTES


def _buckets(layers: Sequence[Problem], powers: range) -> list[Problem]:
    return [replace(layer, m=2**power) for layer in layers for power in powers]


def _layer(op: str, n: int = 0, k: int = 0, groups: int = 1, **sizes: int) -> Problem:
    return Problem(0, n, k, "float16", "float16", op, groups, sizes=tuple(sizes.items()))


FAMILIES = {
    "norm": Family(
        kernels.add_rms_norm,
        _configs(
            150,
            lambda rows, block, warps: 1 <= rows * block // (32 * warps) <= 64,
            ROWS=(1, 2, 4, 8, 16),
            BLOCK=(128, 256, 512, 1024, 2048, 4096, 8192),
            num_warps=(1, 2, 4, 8, 16, 32),
        ),
        _buckets(
            [_layer("rms_norm", width=each) for each in (2880, 4096, 896, 7168)], range(2, 15)
        ),
        _norm,
    ),
    "int8": Family(
        kernels.int8_weight_gemm,
        _configs(
            200,
            _tile_fits,
            BLOCK_M=(16, 32, 64, 128),
            BLOCK_N=(32, 64, 128, 256),
            BLOCK_K=(64, 128, 256),
            num_stages=(3, 4),
            num_warps=(4, 8),
            SPLIT_K=(1, 4),
        ),
        _buckets(
            [
                replace(_layer("gemm", n, k), dtype="w8a16")
                for n, k in ((7168, 5120), (5120, 8192), (1536, 2048), (13824, 3072))
            ],
            range(12),
        ),
        _int8_gemm,
    ),
    "tma": Family(
        kernels.persistent_tma_gemm,
        _configs(
            160,
            lambda m, n, k, stages, *others: (
                _tile_fits(m, n, k, stages, *others)
                and 2 * (stages * k * (m + n) + m * n) <= SHARED_BYTES
            ),
            BLOCK_M=(64, 128, 256),
            BLOCK_N=(32, 64, 128, 256),
            BLOCK_K=(64, 128),
            num_stages=(3, 4, 6),
            num_warps=(4, 8),
            GROUP_M=(1, 8),
        ),
        _buckets(
            [
                _layer("gemm", n, k)
                for n, k in ((4608, 3584), (3584, 9472), (11008, 2048), (2560, 2560))
            ],
            range(1, 13),
        ),
        _tma_gemm,
    ),
    "experts": Family(
        kernels.experts_gemm,
        _configs(
            150,
            _tile_fits,
            BLOCK_SIZE_M=(16, 32, 64, 128),
            BLOCK_SIZE_N=(32, 64, 128, 256),
            BLOCK_SIZE_K=(64, 128, 256),
            num_stages=(2, 3, 5),
            num_warps=(4, 8),
        ),
        _buckets(
            [
                _layer("grouped_gemm", *each)
                for each in ((1536, 2048, 32), (2048, 768, 32), (3584, 4096, 8), (1024, 2560, 64))
            ],
            range(3, 14),
        ),
        _experts,
    ),
    "attention": Family(
        kernels.causal_attention,
        _configs(
            120,
            lambda m, n, stages, warps: m * (n + HEAD_DIM) // (32 * warps) <= 192,
            BLOCK_M=(16, 32, 64, 128),
            BLOCK_N=(16, 32, 64, 128),
            num_stages=(1, 2, 3),
            num_warps=(2, 4, 8),
        ),
        _buckets(
            [
                _layer("attention", context=context, heads=heads, kv_heads=kv_heads)
                for context, heads, kv_heads in (
                    *((0, 32, 8), (2048, 32, 8), (512, 64, 8), (4096, 12, 2)),
                )
            ],
            range(2, 13),
        ),
        _attention,
    ),
}
