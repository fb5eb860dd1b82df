"""Every tactic of every backend against the reference. Without a compiler, every compiled one."""

from collections import Counter

import pytest
import torch

from autotune_model.runners import nvfp4
from autotune_model.runners.base import MAX_SCRATCH_BYTES
from autotune_model.runners.compile.kernel_cache import kernel_cache
from autotune_model.runners.live_device import live_device
from autotune_model.runners.nvfp4 import W4A16, Operands, random_operands
from autotune_model.runners.operands import OUTPUT_DTYPES, empty_output, problem_of
from autotune_model.runners.unified import UnifiedRunner
from autotune_model.tactics.problem import Problem

pytestmark = pytest.mark.gpu

BIAS, COLUMN_MAJOR, BOTH = ("bias",), ("column_major",), ("bias", "column_major")
ALPHAS = ("feature_alpha",)
PROBLEMS = [
    Problem(1, 4096, 4096),
    Problem(8, 1024, 2048),
    Problem(16, 512, 7168),
    Problem(256, 1024, 1024),
    Problem(1100, 5000, 512),  # More tiles than SMs.
    *(Problem(m, n, k) for m in (1, 31, 129) for n, k in ((200, 464), (1000, 3696), (333, 1024))),
    Problem(1, 1, 16),
    Problem(5, 7, 48),
    *(Problem(m, 520, 2048, form=form) for m in (3, 72) for form in (BIAS, COLUMN_MAJOR, BOTH)),
    Problem(31, 333, 464, form=BIAS),
    Problem(3, 264, 2048, groups=3),
    Problem(129, 333, 464, groups=2),
    Problem(40, 200, 2048, groups=3, form=BOTH),
    *(
        Problem(m, n, k, output_dtype=dtype, form=form)
        for dtype in ("float16", "float32")
        for m, n, k, form in ((4, 520, 3696, ()), (129, 333, 2048, BIAS), (72, 256, 512, BOTH))
    ),
    *(
        Problem(m, n, k, W4A16, form=form)
        for m in (1, 13, 31, 129)
        for n, k, form in ((200, 464, ()), (1000, 4096, BIAS), (333, 1312, ALPHAS))
    ),
    Problem(1100, 5000, 512, W4A16, form=BIAS + ALPHAS),
    Problem(1, 1, 16, W4A16),
    *(Problem(m, 520, k, W4A16, "float16", form=BIAS) for m, k in ((4, 3696), (72, 2048))),
]
GUARD_ELEMENTS = 4096
E4M3_ONE, E2M1_ONE = 0x38, 2


def name(problem):
    sizes = f"{problem.groups}x{problem.m}x{problem.n}x{problem.k}"
    return "-".join((sizes, problem.dtype, problem.output_dtype, *problem.form))


def launches(problem):
    runner, device = UnifiedRunner(), live_device(0)
    tactics = runner.valid_tactics(problem, device)
    for tactic in tactics:
        kernel_cache().compile_ahead(runner.kernels(problem, device, tactic))
    print(name(problem), dict(Counter(backend for backend, _ in tactics)))
    return [(tactic, lambda t=tactic: runner.bind(problem, device, t)) for tactic in tactics]


def assert_every_tactic(problem, fault_of):
    """``fault_of(launch)`` says what is wrong, or None. All the faults are reported together."""
    faults = []
    for tactic, bind in launches(problem):
        try:
            fault = fault_of(bind())
        except (RuntimeError, ValueError) as error:
            fault = repr(error)
        if fault:
            faults.append(f"{tactic}: {fault}")
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            pytest.fail(f"{tactic} ruined the CUDA context: {error}")
    if faults:
        pytest.fail(f"{len(faults)} tactics failed:\n" + "\n".join(faults), pytrace=False)


class Expected:
    """The reference, give or take one rounding of the result and fp32 summation in any order."""

    def __init__(self, operands, dtype):
        self.values = nvfp4.reference_gemm(*operands[:5], torch.float64, operands.bias)
        act = operands.act.abs() if operands.act_sf is None else operands.act & 0x77
        unsigned = (act, operands.weight & 0x77, *operands[2:5])
        limits = torch.finfo(dtype)
        rounding = self.values.abs().clamp(min=limits.tiny) * limits.eps / 2
        self.slack = rounding + nvfp4.reference_gemm(*unsigned).abs() * 2.0**-19

    def fault(self, out):
        wrong = ~((out - self.values).abs() <= self.slack)
        if not wrong.any():
            return None
        first = tuple(wrong.nonzero()[0].tolist())
        return f"{int(wrong.sum())} wrong; {first} is {out[first]}, not {self.values[first]}"


def assert_right(problem, operands):
    template = empty_output(problem, "cuda")
    expected = Expected(operands, template.dtype)
    guarded = template.new_empty(template.numel() + 2 * GUARD_ELEMENTS)
    out = guarded.as_strided(template.shape, template.stride(), GUARD_ELEMENTS)

    def fault_of(launch):
        guarded.fill_(torch.nan)
        launch(*operands, out)
        launch(*operands, template)
        if fault := expected.fault(out):
            return fault
        if guarded.isnan().sum() != 2 * GUARD_ELEMENTS:
            return "wrote outside the output"
        return None if torch.equal(out, template) else "differs from one call to the next"

    assert_every_tactic(problem, fault_of)


@pytest.mark.parametrize("problem", PROBLEMS, ids=name)
def test_matches_the_reference_with_nan_in_the_scale_padding(problem):
    assert_right(problem, random_operands(problem, "cuda"))


@pytest.mark.parametrize(
    "problem",
    [Problem(4, 520, 2048), Problem(136, 264, 1024), Problem(16, 264, 1024, W4A16)],
    ids=name,
)
def test_alpha_is_read_at_each_replay_of_a_graph(problem):
    operands, out = random_operands(problem, "cuda"), empty_output(problem, "cuda")
    expected = {}
    for alpha in 1.0, 0.5, 0.0:
        operands.alpha.fill_(alpha)
        expected[alpha] = Expected(operands, out.dtype)
    ignores_alpha = expected[1.0].values.to(out.dtype)
    assert [alpha for alpha in expected if expected[alpha].fault(ignores_alpha)] == [0.5, 0.0]
    stream = torch.cuda.Stream()

    def fault_of(launch):
        operands.alpha.fill_(1.0)
        launch(*operands, out)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            graph.capture_begin()
            launch(*operands, out)
            graph.capture_end()
        for alpha in 0.5, 0.0:
            operands.alpha.fill_(alpha)
            out.fill_(torch.nan)
            graph.replay()
            if fault := expected[alpha].fault(out):
                return f"alpha {alpha}: {fault}"
        return None

    assert_every_tactic(problem, fault_of)


def packed(codes, scales):
    codes, scales = codes.to("cuda", torch.uint8), scales.to("cuda", torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4, nvfp4.swizzle_scales(scales, nvfp4.E4M3_NAN)


def every_value(rows, k):
    """Each block holds all 16 codes, and the blocks take every finite scale in turn."""
    scales = torch.arange(rows * k // 16).view(rows, -1) % nvfp4.E4M3_NAN
    return packed(torch.arange(k).expand(rows, k) % 16, scales)


def identity(rows, k):
    return packed(torch.eye(rows, k) * E2M1_ONE, torch.full((rows, k // 16), E4M3_ONE))


@pytest.mark.parametrize("dtype", OUTPUT_DTYPES.values(), ids=str)
@pytest.mark.parametrize("holder", ["act", "weight", "weight of a few tokens"])
def test_every_code_times_every_scale_decodes_exactly(holder, dtype):
    if holder == "act":
        pairs = [(every_value(8, 256), identity(256, 256))]
    elif holder == "weight":
        pairs = [(identity(256, 256), every_value(128, 256))]
    else:  # Eight tokens pick out eight codes at a time.
        codes, scales = identity(16, 256)
        pairs = [((half.clone(), scales), every_value(128, 256)) for half in codes.split(8)]
    for (act_fp4, act_sf), (weight, weight_scale) in pairs:
        operands = Operands(act_fp4, weight, act_sf, weight_scale, torch.ones(1, device="cuda"))
        problem, exact = problem_of(*operands[:5], dtype), nvfp4.reference_gemm(*operands[:5])

        def fault_of(launch, operands=operands, problem=problem, exact=exact):
            out = empty_output(problem, "cuda").fill_(torch.nan)
            launch(*operands, out)
            return None if torch.equal(out.double(), exact) else "inexact"

        assert_every_tactic(problem, fault_of)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("m", [16, 256])
def test_every_weight_decodes_exactly_and_a_bad_16_bit_token_spoils_no_other(m, dtype):
    problem = Problem(m, 128, 256, W4A16, dtype)
    act = torch.eye(m, 256, device="cuda", dtype=OUTPUT_DTYPES[dtype])
    if dtype == "bfloat16":  # Far outside the range of fp16.
        act[1::2] *= 2.0**100
        act[2::4] *= 2.0**-100
    act[3, 200], act[4, 0] = torch.inf, torch.nan
    weight, scales = every_value(128, 256)
    operands = Operands(act, weight, None, scales, torch.ones(1, device="cuda"))
    exact = nvfp4.reference_gemm(*operands[:5]).nan_to_num(7, 7, 7)

    def fault_of(launch):
        out = empty_output(problem, "cuda").zero_()
        launch(*operands, out)
        return None if torch.equal(out.double().nan_to_num(7, 7, 7), exact) else "inexact"

    assert_every_tactic(problem, fault_of)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("scale", "alpha"), [(0x7E, 2.0**-24), (0x01, 2.0**10)])
def test_sums_outside_the_range_of_fp16_are_scaled_before_narrowing(scale, alpha, dtype):
    problem = Problem(8, 256, 2048, output_dtype=dtype)
    operands = random_operands(problem, "cuda")
    for tensor, value in zip(operands[2:5], (scale, scale, alpha), strict=True):
        tensor.fill_(value)
    assert_right(problem, operands)


def test_parallel_streams_share_no_scratch():
    problem = Problem(8, 1024, 8192)
    streams = [torch.cuda.Stream() for _ in range(3)]
    operands = [random_operands(problem, "cuda", seed) for seed in range(len(streams))]
    expected = [Expected(each, torch.bfloat16) for each in operands]
    outs = [empty_output(problem, "cuda") for _ in streams]

    def fault_of(launch):
        launch(*operands[0], outs[0])
        for out in outs:
            out.fill_(torch.nan)
        torch.cuda._sleep(1_000_000)  # Holds every stream back until all their work is queued.
        for stream, each, out in zip(streams, operands, outs, strict=True):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                launch(*each, out)
        torch.cuda.synchronize()
        return next(filter(None, map(Expected.fault, expected, outs)), None)

    assert_every_tactic(problem, fault_of)


@pytest.mark.parametrize(
    "problem",
    [
        Problem(32896, 65664, 64),
        Problem(262272, 64, 16384),
        Problem(2, 262272, 16384),
        Problem(131200, 64, 16384, W4A16),
    ],
    ids=name,
)
def test_last_rows_are_right_past_2_to_the_31_within_the_scratch_cap(problem):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 8 << 30:
        pytest.skip("needs 8 GiB of free GPU memory")
    operands, out = random_operands(problem, "cuda"), empty_output(problem, "cuda")
    last_scales = -nvfp4.scale_bytes(128, problem.k)
    last_rows = (
        *(matrix[-128:] for matrix in operands[:2]),
        *(None if scales is None else scales[last_scales:] for scales in operands[2:4]),
    )
    expected, corner = Expected(Operands(*last_rows, operands.alpha), out.dtype), out[-128:, -128:]

    def fault_of(launch):
        corner.fill_(torch.nan)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        launch(*operands, out)
        scratch = torch.cuda.max_memory_allocated() - before
        if scratch > MAX_SCRATCH_BYTES or torch.cuda.memory_allocated() != before:
            return f"took {scratch} bytes of scratch, or kept some"
        return expected.fault(corner)

    assert_every_tactic(problem, fault_of)
