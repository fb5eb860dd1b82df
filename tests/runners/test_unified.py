import ast

import pytest
import torch

from autotune_model.runners import base, first_use, nvfp4, unified
from autotune_model.runners.base import Runner, UnsupportedError
from autotune_model.runners.compile.kernel_cache import KernelCache
from autotune_model.runners.unified import UnifiedRunner, register_runner
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.errors import InputError, TacticFailedError
from autotune_model.tactics.known_devices import known_device
from autotune_model.tactics.problem import Problem

H100, B200 = known_device("NVIDIA H100 80GB HBM3"), known_device("NVIDIA B200")
PROBLEM = Problem(4, 256, 512)


class TorchRunner(Runner):
    """A user's backend. Its tactic "tile" gets the last tile wrong."""

    backend = "torch"

    def __init__(self):
        self.launches = 0

    def candidates(self, problem, device):
        return [Candidate(self.backend, name) for name in ("right", "tile")]

    def bind(self, problem, device, sub_tactic):
        if sub_tactic not in ("right", "tile"):
            raise UnsupportedError(f"no tactic {sub_tactic}")

        def launch(act_fp4, weight, act_sf, weight_scale, alpha, bias, out):
            self.launches += 1
            operands = act_fp4, weight, act_sf, weight_scale, alpha
            out.copy_(nvfp4.reference_gemm(*operands, out.dtype, bias))
            if sub_tactic == "tile":
                out[-2:, -8:] = 0

        return launch


@pytest.fixture
def users_runner(monkeypatch):
    monkeypatch.setattr(unified, "_runners", {})
    monkeypatch.setattr(base, "_device_of", lambda tensor: H100)
    register_runner(runner := TorchRunner())
    return runner


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    cache = KernelCache(tmp_path)
    cache.why_no_compiler = None
    monkeypatch.setattr(unified, "kernel_cache", lambda: cache)
    return cache


def test_tactics_are_flat_literal_pairs_and_listing_compiles_nothing(users_runner, empty_cache):
    tactics = UnifiedRunner().get_valid_tactics(nvfp4.random_operands(PROBLEM, "cpu")[:5], None)
    assert {backend for backend, _ in tactics} >= {"cutedsl", "cutlass", "cuda_core", "torch"}
    assert ast.literal_eval(repr(tactics)) == tactics
    assert len(set(tactics)) == len(tactics)
    assert not list(empty_cache.folder.iterdir())


@pytest.mark.parametrize(
    ("device", "allowed", "backend"),
    [(H100, None, "cutedsl"), (B200, None, "cutlass"), (H100, "cuda_core, cutlass", "cutlass")],
)
def test_the_default_tactic_is_a_valid_one_of_the_native_backend(
    device, allowed, backend, empty_cache
):
    runner = UnifiedRunner(allowed_backends=allowed)
    default = runner.resolve(PROBLEM, device, -1)
    assert default[0] == backend
    assert default in runner.valid_tactics(PROBLEM, device)
    assert runner.resolve(PROBLEM, device, (backend, -1)) == default


def test_forward_runs_the_tactic_that_was_named_or_raises(users_runner):
    operands = nvfp4.random_operands(Problem(4, 16, 32, "nvfp4", "float32", form=("bias",)), "cpu")
    runner = UnifiedRunner(torch.float32, ["torch"])
    expected = nvfp4.reference_gemm(*operands[:5], torch.float32, operands.bias)
    assert torch.equal(runner(operands[:5], bias=operands.bias, column_major=True), expected)
    assert not torch.equal(runner(operands[:5], tactic=("torch", "tile")), runner(operands[:5]))
    for tactic in ("torch", "other"), ("cutlass", -1), 3, "torch":
        with pytest.raises(UnsupportedError):
            runner(operands[:5], tactic=tactic)


def test_no_tokens_launch_nothing(users_runner):
    assert users_runner(nvfp4.random_operands(Problem(0, 16, 32), "cpu")[:5]).shape == (0, 16)
    assert users_runner.launches == 0


def test_a_backend_that_cannot_run_is_skipped_unless_it_is_the_only_one(users_runner, empty_cache):
    awkward = Problem(64, 256, 3696)
    assert len(UnifiedRunner(allowed_backends="cutlass,torch").candidates(awkward, B200)) == 2
    with pytest.raises(UnsupportedError, match=r"cutlass: .*multiple of 64"):
        UnifiedRunner(allowed_backends="cutlass").candidates(awkward, B200)


def test_a_missing_library_is_a_reason_too(users_runner, monkeypatch):
    monkeypatch.setitem(unified._BUILT_IN, "cublaslt", "no_such_library:Runner")
    assert UnifiedRunner(allowed_backends="cublaslt,torch").versions(H100) == {"torch": ""}
    with pytest.raises(UnsupportedError, match=r"not installed.*no_such_library"):
        UnifiedRunner(allowed_backends="cublaslt").candidates(PROBLEM, H100)


def test_without_a_compiler_only_compiled_tactics_are_listed(empty_cache, monkeypatch):
    runner = UnifiedRunner(allowed_backends="cutlass")
    tactic = runner.valid_tactics(PROBLEM, H100)[5]
    empty_cache.why_no_compiler = "there is no compiler"
    compiled = runner.kernels(PROBLEM, H100, tactic)
    monkeypatch.setattr(empty_cache, "is_compiled", compiled.__contains__)
    message = "not compiled, and there is no compiler; .* --arch sm_90a --output-dtype float16`"
    with pytest.raises(UnsupportedError, match=message):
        runner.candidates(Problem(4, 256, 512, output_dtype="float16"), H100)
    assert runner.valid_tactics(PROBLEM, H100) == [tactic]


@pytest.mark.parametrize("allowed", ["", [], "cutlass,marlin"])
def test_unknown_backends_are_refused(allowed):
    with pytest.raises(InputError, match="allowed_backends must name some of cutedsl"):
        UnifiedRunner(allowed_backends=allowed)


def test_the_order_of_allowed_backends_is_no_part_of_the_identity():
    runners = [UnifiedRunner(allowed_backends=x) for x in ("cutlass,cutedsl", "cutedsl,cutlass")]
    assert runners[0].unique_id() == runners[1].unique_id()


class TestFirstUseOnAnArchitectureThatWeNeverRan:
    @pytest.fixture(autouse=True)
    def on_cpu(self, monkeypatch, users_runner):
        self.capturing = False
        monkeypatch.setattr(first_use, "_passed", {})
        monkeypatch.setattr(first_use, "_CURRENT_GPU", "cpu")
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: self.capturing)

    def test_a_tactic_that_is_wrong_in_one_tile_is_never_served(self, users_runner):
        for _ in range(2):
            with pytest.raises(TacticFailedError, match="wrong answer"):
                UnifiedRunner().bind(PROBLEM, B200, ("torch", "tile"))
        assert users_runner.launches == 1

    def test_a_capture_takes_only_a_tactic_that_was_checked(self, users_runner):
        tactic, more_tokens = ("torch", "right"), Problem(9, PROBLEM.n, PROBLEM.k)
        self.capturing = True
        with pytest.raises(first_use.UncheckedTacticError, match="before capturing"):
            UnifiedRunner().bind(PROBLEM, B200, tactic)
        self.capturing = False
        UnifiedRunner().bind(PROBLEM, B200, tactic)
        self.capturing = True
        assert first_use.is_verified(more_tokens, B200, tactic)
        UnifiedRunner().bind(more_tokens, B200, tactic)
        assert users_runner.launches == 1

    def test_hopper_needs_no_check(self, users_runner):
        UnifiedRunner().bind(PROBLEM, H100, ("torch", "right"))
        assert users_runner.launches == 0
