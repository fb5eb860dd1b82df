"""What the database knows about each operator: its sizes, its speed of light, its costs.

Every formula takes plain numbers or arrays, so one query and a batch share it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Sizes = Sequence[Any]  # One number or one array for each of an operator's columns, tokens first.


class Profile(NamedTuple):
    element_bytes: float
    speedup: int  # Of its tensor-core rate over bfloat16's.
    peak: str  # The key of that rate in a system file.


_BF16, _FP8 = "bfloat16_tc_flops", "fp8_tc_flops"
PROFILES = {
    "bfloat16": Profile(2, 1, _BF16),
    "int8_wo": Profile(1, 1, _BF16),
    **dict.fromkeys(("int4_wo", "w4a16_mxfp4", "w4a16_mxfp4_cutlass"), Profile(0.5, 1, _BF16)),
    **dict.fromkeys(("nvfp4_wo", "w4a16_nvfp4"), Profile(0.5625, 1, _BF16)),
    **dict.fromkeys(("fp8", "fp8_static", "fp8_block", "fp8_ootb"), Profile(1, 2, _FP8)),
    **dict.fromkeys(
        ("w4afp8", "w4a8_mxfp4_mxfp8", "w4a8_mxfp4_mxfp8_trtllm"), Profile(0.5, 2, _FP8)
    ),
    "sq": Profile(1, 2, "int8_tc_flops"),
    "nvfp4": Profile(0.5625, 4, "fp4_tc_flops"),
}


class Rates(NamedTuple):
    """One card running one dtype."""

    flop_per_ms: float
    bytes_per_ms: float
    element_bytes: float
    sm_count: int


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    columns: tuple[str, ...]  # Tokens, then the sizes that make up a site.
    defaults: Mapping[str, int]
    speed_of_light_ms: Callable[[Sizes, Rates], Any]
    costs_ms: Callable[[Sizes, Rates], list[Any]]  # The terms that LEARNED weighs.
    # Typical utilisation by (element bytes, speedup): aiconfigurator's figures.
    levels: Mapping[tuple[float, int], float]


_LAUNCH_MS = 0.005
_TILE_M = 128
_TILE_NS = (64, 128, 256)


def larger(a: Any, b: Any) -> Any:
    """Unlike np.maximum, this costs next to nothing on plain numbers."""
    return a * (a >= b) + b * (a < b)


def _smaller(a: Any, b: Any) -> Any:
    return -larger(-a, -b)


def _tiles(size: Any, tile: int) -> Any:
    return -(-size // tile)


def _gemm_speed_of_light_ms(sizes: Sizes, rates: Rates) -> Any:
    m, n, k = sizes
    moved_bytes = rates.element_bytes * (m * n + m * k + n * k)
    return larger(2 * m * n * k / rates.flop_per_ms, moved_bytes / rates.bytes_per_ms)


def _gemm_costs_ms(sizes: Sizes, rates: Rates) -> list[Any]:
    m, n, k = sizes
    flop_per_ms, bytes_per_ms, element_bytes, sm_count = rates
    weights_ms = element_bytes * n * k / bytes_per_ms
    ms_per_output = 2 * k / flop_per_ms
    costs = [_LAUNCH_MS + 0 * m, m * n * ms_per_output, weights_ms]
    costs += [2 * m * k / bytes_per_ms, 2 * m * n / bytes_per_ms]
    costs.append(sm_count * _TILE_M * _TILE_M * ms_per_output)  # One CTA's walk along K.
    tiles_m = _tiles(m, _TILE_M)
    for tile_n in _TILE_NS:
        # A last wave takes as long as a full one.
        outputs = _tiles(tiles_m * _tiles(n, tile_n), sm_count) * (sm_count * _TILE_M * tile_n)
        math_ms = outputs * ms_per_output
        costs += [math_ms, 2 * outputs / bytes_per_ms, larger(math_ms, weights_ms)]
    return costs


def _moe_speed_of_light_ms(sizes: Sizes, rates: Rates) -> Any:
    tokens, hidden, inter, topk, experts, tp, ep, matrices = sizes
    routed, expert_elements = tokens * topk // ep, hidden * inter * matrices // tp
    flop = 2 * tokens * topk * hidden * inter * matrices // ep // tp
    elements = 2 * hidden * routed + routed * inter * matrices // tp
    elements = elements + expert_elements * _smaller(experts // ep, routed)
    return larger(flop / rates.flop_per_ms, rates.element_bytes * elements / rates.bytes_per_ms)


def moe_as_gemm(sizes: Sizes) -> Sizes:
    """The dense GEMM with the same arithmetic and weights: the active experts side by side."""
    tokens, hidden, inter, topk, experts, tp, ep, matrices = sizes
    routed = _tiles(tokens * topk, ep)
    active = larger(_smaller(experts // ep, routed), 1)
    return _tiles(routed, active), active * _tiles(inter * matrices, tp), hidden


def moe_beyond_gemm_ms(sizes: Sizes, rates: Rates) -> Any:
    """Four more kernels: routing, the activation, a second GEMM and combining.

    Routing writes and combining reads every routed token in 16 bits, wherever its expert is.
    """
    tokens, hidden, _, topk, *_, matrices = sizes
    return (matrices > 1) * (4 * _LAUNCH_MS + 4 * tokens * topk * hidden / rates.bytes_per_ms)


def _moe_costs_ms(sizes: Sizes, rates: Rates) -> list[Any]:
    tokens, hidden, *_ = sizes
    around_ms = [tokens * hidden / rates.bytes_per_ms, moe_beyond_gemm_ms(sizes, rates)]
    return _gemm_costs_ms(moe_as_gemm(sizes), rates) + around_ms


GEMM = Operator(
    "gemm",
    ("m", "n", "k"),
    {},
    _gemm_speed_of_light_ms,
    _gemm_costs_ms,
    {(2, 1): 0.7, (1, 1): 0.55, (0.5625, 1): 0.45, (0.5, 1): 0.45}
    | {(1, 2): 0.45, (0.5, 2): 0.35, (0.5625, 4): 0.3},
)
GATED, NONGATED = 3, 2  # The matrices of an expert. A lone grouped GEMM has 1.
_MOE_DEFAULTS = {"moe_tp_size": 1, "moe_ep_size": 1, "matrices": GATED}
MOE = Operator(
    "moe",
    ("num_tokens", "hidden_size", "inter_size", "topk", "num_experts", *_MOE_DEFAULTS),
    _MOE_DEFAULTS,
    _moe_speed_of_light_ms,
    _moe_costs_ms,
    {(2, 1): 0.53, (1, 1): 0.45, (0.5625, 1): 0.07, (0.5, 1): 0.07}
    | {(1, 2): 0.4, (0.5, 2): 0.15, (0.5625, 4): 0.23},
)
OPERATORS = {operator.name: operator for operator in (GEMM, MOE)}
