"""``autotune()`` and the op's dispatch, on a pretend GPU."""

import logging
import tracemalloc
from dataclasses import replace

import pytest
import torch

import autotune_model
from autotune_model import autotune, ops
from autotune_model.measure.gpu import GpuLostError
from autotune_model.ops import plans, runtime
from autotune_model.ops.dispatcher import CacheMissError
from autotune_model.runners import first_use, nvfp4, quantize, workloads
from autotune_model.store.winners import Winner
from autotune_model.tactics.errors import InputError, TacticFailedError
from autotune_model.tactics.problem import Problem
from tests.autotune_model.tuning.fake_gpu import TILES, toy_candidates, toy_latency_us


def best_tile(m):
    return min((c.sub_tactic for c in toy_candidates(m)), key=lambda t: toy_latency_us(m, t))


def tune(gpu, m, effort="default", **options):
    with autotune(effort, **options) as session:
        gpu.gemm(m)
    return session


def test_tunes_every_bucket_and_serves_what_it_timed(gpu):
    session = tune(gpu, 3, "exhaustive", max_tokens=64)
    chosen = {each.outcome.problem.m: each.outcome.chosen.sub_tactic for each in session.results}
    assert {1, 2, 3, 4, 8, 16, 32, 64} <= chosen.keys()
    for m, tile in chosen.items():
        assert gpu.served(m) == tile == best_tile(m)


def test_a_tactic_that_is_not_timed_is_not_compiled(gpu):
    tune(gpu, 8)
    assert gpu.compiled == set(gpu.samples) != set(TILES)


@pytest.mark.parametrize(("drift", "winners_samples"), [(1.0, 2), (1.02, 3)])
def test_a_clear_loser_gets_one_sample_and_a_third_settles_a_disagreement(
    gpu, drift, winners_samples
):
    gpu.drift = drift
    (tuned,) = tune(gpu, 1, "exhaustive").results
    counts = {
        each.candidate.sub_tactic: len(each.samples_us) for each in tuned.outcome.measurements
    }
    assert (counts[128, 256], counts[8, 128]) == (1, winners_samples)


def test_a_second_process_times_nothing_and_serves_the_same_at_every_m(gpu):
    tune(gpu, 64)
    first = [gpu.served(m) for m in range(1, 65)]
    gpu.restart()
    gpu.compiled = set(TILES)
    tune(gpu, 64)
    assert [gpu.served(m) for m in range(1, 65)] == first
    assert not gpu.samples
    assert autotune_model.misses() == []


def test_every_m_is_served_by_a_valid_tactic(gpu):
    tune(gpu, 32)
    for m in (0, 3, 31, 33, 129, 600):
        operands = nvfp4.random_operands(Problem(m, 64, 64), "cpu")[:5]
        out = ops.dense._gemm_on_gpu(*operands, torch.bfloat16)
        assert torch.equal(out, nvfp4.reference_gemm(*operands, torch.bfloat16))
    assert [problem.m for problem in autotune_model.misses()] == [33, 129, 600]


def test_a_winner_is_not_served_where_its_runner_would_not_list_it(gpu, monkeypatch):
    tune(gpu, 64)
    usual, candidates = gpu.served(27), gpu.candidates
    gpu.restart()
    monkeypatch.setattr(
        gpu,
        "candidates",
        lambda problem, device: [
            each
            for each in candidates(problem, device)
            if (problem.m, each.sub_tactic) != (27, usual)
        ],
    )
    assert gpu.served(27) != usual


def test_the_first_call_readies_every_bucket_of_its_layer(gpu):
    tune(gpu, 128)
    gpu.restart()
    gpu.compiled.clear()
    gpu.gemm(1)
    ready = set(gpu.compiled)
    assert len(ready) > 1
    assert {gpu.served(m) for m in range(1, 129, 3)} <= ready == gpu.compiled


def test_loading_winners_readies_their_kernels_and_the_quantiser(gpu, monkeypatch):
    tune(gpu, 128)
    winners = runtime.dispatcher_for(torch.device("cpu"), None).store.winners()
    gpu.restart()
    gpu.compiled.clear()
    quantisers = []
    monkeypatch.setattr(quantize, "_kernel", lambda *arguments: quantisers.append(arguments))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert runtime.load_winners() == len(winners)
    assert gpu.compiled == {winner.tactic[1] for winner in winners}
    assert quantisers == [(0, torch.bfloat16)]


def test_a_miss_times_nothing_prefers_a_compiled_tactic_and_warns_once(gpu, caplog):
    gpu.compiled = {(128, 256)}
    assert [gpu.served(m) for m in (1, 2, 3)] == [(128, 256)] * 3
    assert not gpu.samples
    assert caplog.text.count("No tuned tactic") == 1


def save_winner(gpu, m, tile):
    store = runtime.dispatcher_for(torch.device("cpu"), None).store
    store.add(Winner(Problem(m, 64, 64), ("toy",), ("toy", tile), 5.0))
    gpu.restart()


def test_past_the_last_bucket_the_layers_winners_have_no_privilege(gpu):
    gpu.compiled = set(TILES)
    predicted = gpu.served(32)
    save_winner(gpu, 1, (128, 256))
    assert gpu.served(1) == (128, 256) != predicted == gpu.served(32)


def test_a_saved_winner_that_no_longer_binds_is_a_miss_and_is_tuned_again(gpu):
    save_winner(gpu, 1, (7, 7))
    assert gpu.served(1) in TILES
    assert len(autotune_model.misses()) == 1
    tune(gpu, 1)
    assert gpu.samples


def test_a_miss_with_nothing_compiled_compiles_one_tactic(gpu):
    assert {gpu.served(5)} == gpu.compiled


def test_strict_mode_fails_on_a_miss_and_says_why(gpu, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_MODEL_STRICT", "1")
    tune(gpu, 16)
    gpu.gemm(11)
    with pytest.raises(CacheMissError, match="tuned for M=1 to 16"):
        gpu.gemm(17)
    gpu.restart()
    gpu.kernel_version = "2"
    with pytest.raises(CacheMissError, match="toy 1, which is now 2"):
        gpu.gemm(16)


def test_nothing_is_timed_during_a_capture_and_the_next_eager_call_still_tunes(gpu):
    with autotune():
        gpu.is_capturing = True
        gpu.gemm(4)
        assert not gpu.samples
        assert len(autotune_model.misses()) == 1
        gpu.is_capturing = False
        gpu.gemm(4)
    assert gpu.samples


def test_a_capture_on_an_untested_architecture_takes_only_a_checked_tactic(gpu, monkeypatch):
    gpu.device = replace(gpu.device, sm_version=100)
    monkeypatch.setattr(first_use, "_gives_right_answer", lambda *arguments: True)
    gpu.is_capturing = True
    with pytest.raises(first_use.UncheckedTacticError, match="before capturing"):
        gpu.gemm(4)
    gpu.is_capturing = False
    gpu.compiled = {(128, 64)}
    gpu.gemm(200)
    gpu.is_capturing, gpu.compiled = True, set(TILES)
    assert gpu.served(4) == (128, 64)


@pytest.mark.parametrize("fault", ["wrong", "idle", "raises", "scribbles"])
def test_a_fast_but_faulty_tactic_never_wins_or_costs_the_others(gpu, fault):
    gpu.faults = {(8, 64): fault}
    session = tune(gpu, 4, "exhaustive")
    assert {each.outcome.chosen.sub_tactic for each in session.results} <= {(8, 128)}
    failed = {f.candidate.sub_tactic for each in session.results for f in each.outcome.failures}
    assert failed == {(8, 64)}


def test_when_every_tactic_is_wrong_the_op_raises(gpu):
    gpu.faults = dict.fromkeys(TILES, "wrong")
    with pytest.raises(TacticFailedError, match="differs from the reference"):
        tune(gpu, 1)
    with pytest.raises(TacticFailedError, match="wrong answer"):
        gpu.gemm(1)


def test_a_ruined_context_stops_at_once_and_only_its_tactic_is_remembered(gpu):
    gpu.faults = {(16, 64): "ruins"}
    with pytest.raises(GpuLostError, match=r"\(16, 64\)"):
        tune(gpu, 1, "exhaustive")
    assert gpu.launched.count((16, 64)) == 1
    assert gpu.launched[-1] == (16, 64)
    gpu.restart()
    gpu.is_ruined = False
    tune(gpu, 1, "exhaustive")
    assert set(gpu.samples) == set(TILES) - {(16, 64)}


def test_tuning_leaves_the_callers_tensors_and_random_state_alone(gpu):
    operands = nvfp4.random_operands(Problem(5, 64, 64), "cpu", seed=7)[:5]
    before, random_state = [each.clone() for each in operands], torch.get_rng_state()
    with autotune():
        first = ops.dense._gemm_on_gpu(*operands, torch.bfloat16)
    assert all(map(torch.equal, operands, before))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.equal(ops.dense._gemm_on_gpu(*operands, torch.bfloat16), first)


def test_a_winner_among_those_that_fit_in_memory_is_served_but_not_saved(gpu):
    gpu.faults = {(8, 128): "hungry"}
    tune(gpu, 1, "exhaustive")
    assert gpu.served(1) != (8, 128)
    gpu.restart()
    gpu.faults = {}
    tune(gpu, 1, "exhaustive")
    assert gpu.served(1) == (8, 128)


def test_with_no_room_to_time_the_op_still_runs_and_nothing_is_saved(gpu, monkeypatch, cache_dir):
    def out_of_memory(layer, device):
        raise torch.OutOfMemoryError

    monkeypatch.setitem(workloads.WORKLOADS, "gemm", out_of_memory)
    assert all(each.outcome.latency_us is None for each in tune(gpu, 4).results)
    assert not gpu.samples
    assert not list(cache_dir.rglob("winners*"))


def test_a_slow_launcher_wins_in_graphs_and_loses_in_eager_mode(gpu, monkeypatch):
    gpu.launcher_us = {(8, 128): 300}
    tune(gpu, 1, "exhaustive")
    assert gpu.served(1) == (8, 128)
    gpu.restart()
    monkeypatch.setenv("AUTOTUNE_MODEL_EAGER", "1")
    tune(gpu, 1, "exhaustive")
    assert gpu.served(1) != (8, 128)


@pytest.mark.parametrize("options", [{"effort": "predict"}, {"budget_s": 0}])
def test_with_no_timing_every_bucket_still_gets_a_repeatable_pick(gpu, options):
    picks = []
    for _ in range(2):
        gpu.restart()
        gpu.compiled.clear()
        tune(gpu, 64, **options)
        picks.append([gpu.served(m) for m in (1, 7, 24, 64)])
        assert not gpu.samples
        assert autotune_model.misses() == []
    assert picks[0] == picks[1]


def test_retune_times_again(gpu):
    tune(gpu, 2)
    gpu.samples.clear()
    tune(gpu, 2, retune=True)
    assert gpu.samples


def test_an_unwritable_cache_still_tunes_and_serves(gpu, cache_dir, caplog):
    cache_dir.write_text("a file where the folder should be")
    with caplog.at_level(logging.WARNING):
        tune(gpu, 2, "exhaustive")
    assert gpu.served(2) == best_tile(2)
    assert "not saved" in caplog.text


@pytest.mark.parametrize("options", [{"effort": "max"}, {"max_tokens": 0}, {"budget_s": -1}])
def test_a_bad_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))), autotune(**options):
        pass


def test_hits_leave_memory_flat(gpu):
    operands = nvfp4.random_operands(Problem(5, 64, 64), "cpu")[:5]
    binds = []
    gpu.bind = lambda *arguments: binds.append(arguments) or (lambda *operands: None)
    ops.dense._gemm_on_gpu(*operands, torch.bfloat16)
    tracemalloc.start()
    for _ in range(20_000):
        ops.dense._gemm_on_gpu(*operands, torch.bfloat16)
    kept_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept_bytes < 20_000
    assert len(binds) == 1
    assert [len(each) for each in plans.PLANS.values()] == [1]


def test_no_backend_records_a_gradient_for_the_bias(gpu):
    *operands, bias = nvfp4.random_operands(Problem(5, 64, 64, form=("bias",)), "cpu")
    for each in (bias, torch.nn.Parameter(bias), bias.clone().requires_grad_()):
        assert not ops.dense._gemm_on_gpu(*operands, torch.bfloat16, None, each).requires_grad


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("act_fp4", lambda tensor: tensor.to(torch.int8)),
        ("act_fp4", misaligned),
        ("weight", lambda tensor: tensor.T.contiguous().T),
        ("act_sf", lambda tensor: tensor[:-16]),
        ("weight_scale", lambda tensor: tensor.to("meta")),
        ("alpha", lambda tensor: tensor.bfloat16()),
        ("bias", lambda tensor: tensor.float()),
        ("bias", misaligned),
    ],
)
def test_a_call_like_one_seen_before_is_still_validated(gpu, name, spoil):
    operands = nvfp4.random_operands(Problem(5, 64, 64, form=("bias",)), "cpu")._asdict()
    operands["act_fp4"] = operands.pop("act")
    ops.dense._gemm_on_gpu(**operands, output_dtype=torch.bfloat16)
    operands[name] = spoil(operands[name])
    with pytest.raises(InputError, match=name):
        ops.dense._gemm_on_gpu(**operands, output_dtype=torch.bfloat16)


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("form", [(), ("bias",), ("column_major",), ("bias", "column_major")])
def test_every_form_is_tuned_and_laid_out_as_on_the_cpu(gpu, groups, form):
    problem = Problem(2, 48, 64, output_dtype="float16", groups=groups, form=form)
    *operands, bias = nvfp4.random_operands(problem, "cpu")
    arguments = (*operands, torch.float16, None, bias, "column_major" in form)
    with autotune() as session:
        out = ops.dense._gemm_on_gpu(*arguments)
    expected = ops.nvfp4_gemm(*arguments)
    assert torch.equal(out, expected)
    assert out.stride() == expected.stride()
    assert problem in [each.outcome.problem for each in session.results]
