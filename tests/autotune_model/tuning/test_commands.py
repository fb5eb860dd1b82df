"""warmup, collect, audit and demo, on a recorded sweep in place of the GPU."""

import json
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
import torch

from autotune_model.cli.commands import demo, gpu_job
from autotune_model.cost_models.tables import read_table, write_table
from autotune_model.cost_models.timing_store import TimingStore
from autotune_model.shapes import LayerShape
from autotune_model.store.gpu_store import Store
from autotune_model.tuning.warmup import layers_of
from tests.autotune_model.tuning.faulty_recording import (
    MAX_TOKENS,
    FaultyRecording,
    small_sweep,
    write_shapes,
)
from tests.command_line import error_of, json_of, run, text_of

PROBLEMS = 3 * 4  # Shapes times buckets.


@pytest.fixture
def recording(monkeypatch):
    recording = FaultyRecording({})
    monkeypatch.setattr(gpu_job, "WorkerGpu", lambda open_gpu: recording)
    return recording


@pytest.fixture
def model(tmp_path):
    return [write_shapes(tmp_path / "shapes.csv", small_sweep()), f"--max-tokens={MAX_TOKENS}"]


def unfinished(*words):
    code, out, _ = run(*words, "--json")
    assert code == 1
    return json.loads(out)


def buckets(recording):
    return [problem for problem in recording.problems() if problem.m.bit_count() == 1]


def picks(report):
    return [(row["n"], row["k"], row["m"], row["chosen"]) for row in report["problems"]]


def test_warmup_shows_progress_and_a_second_run_times_nothing(recording, model):
    _, out, progress = run("warmup", *model, "--json")
    first = json.loads(out)
    assert f"{PROBLEMS}/{PROBLEMS}" in progress
    assert 0 < first["summary"]["timings"] == len(recording.timed)
    second = json_of("warmup", *model)
    assert second["summary"]["cached"] == PROBLEMS
    assert len(recording.timed) == first["summary"]["timings"]
    assert picks(second) == picks(first)


def test_warmup_compiles_the_quantiser_too(recording, model):
    prepared = []
    recording.prepare_quantizer = prepared.append
    json_of("warmup", *model)
    assert prepared == ["bfloat16"]


def test_expert_layers_of_one_shape_are_tuned_as_far_as_any_of_them_goes():
    shapes = [LayerShape("top-2", 64, 64, 8, 2), LayerShape("top-8", 64, 64, 8, 8)]
    assert [layer.max_rows for layer in layers_of(shapes, max_tokens=10)] == [80]


def test_layers_that_share_a_name_each_report_their_error(recording, tmp_path):
    (tmp_path / "shapes.csv").write_text("layer,n,k\nmlp,64,32\nmlp,96,32\n")
    error = unfinished("warmup", tmp_path / "shapes.csv")["errors"]["mlp"]
    assert "N=64" in error
    assert "N=96" in error


def test_a_stopped_warmup_resumes_where_it_was(recording, model):
    recording.faults = {buckets(recording)[6]: "interrupts"}
    assert run("warmup", *model)[0] == 130
    finished = {problem for problem, _ in recording.timed}
    recording.faults, recording.timed = {}, []
    assert json_of("warmup", *model)["summary"]["cached"] == len(finished) > 0
    assert {problem for problem, _ in recording.timed} == set(buckets(recording)) - finished


def test_a_spent_budget_leaves_a_pick_for_every_shape_and_saves_no_guess(recording, model):
    summary = json_of("warmup", *model, "--budget=1e-9")["summary"]
    assert summary["problems"] == summary["predicted"] == PROBLEMS
    assert Store(recording.setup).winners() == []


def test_a_layer_that_fails_is_reported_and_the_others_are_tuned(recording, model):
    recording.faults = {buckets(recording)[1]: "fails"}
    report = unfinished("warmup", *model)
    assert [("it fails" in error) for error in report["errors"].values()] == [True]
    assert report["summary"]["problems"] == PROBLEMS - 4


def test_timings_are_kept_for_later_warmups(recording, model, cache_dir):
    timings = json_of("warmup", *model)["summary"]["timings"]
    assert sum(len(read_table(path)) for path in cache_dir.rglob("*.parquet")) == timings


def test_collect_resumes_and_ends_with_every_tactic(recording, model, tmp_path):
    output = tmp_path / "table.parquet"
    words = ("collect", *model, "--between=0", "--output", output)
    recording.faults = {buckets(recording)[5]: "interrupts"}
    assert run(*words)[0] == 130
    recording.faults, recording.timed = {}, []
    json_of(*words)
    assert {problem for problem, _ in recording.timed} == set(buckets(recording)[5:])
    collected = {(row.problem, row.candidate, row.latency_us) for row in read_table(output)}
    recorded = [row for row in small_sweep() if row.problem in buckets(recording)]
    assert collected == {(row.problem, row.candidate, row.latency_us) for row in recorded}
    assert json_of(*words)["new_rows"] == 0
    assert [path.name for path in tmp_path.glob("table*")] == ["table.parquet"]


def test_collect_replaces_a_changed_kernels_rows_and_keeps_other_gpus(recording, model, tmp_path):
    output = tmp_path / "table.parquet"
    row = next(iter(small_sweep()))
    old = replace(row, candidate=replace(row.candidate, version="old"), latency_us=1.0)
    write_table(output, [old, replace(old, device_name="Another GPU")])
    json_of("collect", *model, "--between=0", "--output", output)
    kept = [each.device_name for each in read_table(output) if each.candidate.version == "old"]
    assert kept == ["Another GPU"]


def test_collect_draws_the_same_extra_token_counts_on_every_run(recording, model, tmp_path):
    asked = []
    recording.candidates = lambda problem: asked.append(problem) or []
    for _ in range(2):
        assert unfinished("collect", model[0], "--output", tmp_path / "none.parquet")["rows"] == 0
    assert asked[:45] == asked[45:]
    assert sum(problem.m.bit_count() > 1 for problem in asked[:45]) == 3 * 2


def test_warmup_can_cover_layers_with_a_bias(recording, model):
    errors = unfinished("warmup", *model, "--bias")["errors"]  # The recording has none.
    assert [name.endswith(" + bias") for name in errors] == [True] * 3


def test_collect_says_what_its_time_limit_left(recording, model, tmp_path):
    words = ("collect", *model, "--between=0", "--output", tmp_path / "table.parquet")
    assert unfinished(*words, "--time-limit=1e-9")["unfinished"] == PROBLEMS


def test_collect_never_overwrites_another_kind_of_file(recording, model):
    assert "not a readable parquet file" in error_of("collect", *model, "--output", model[0])
    assert "not a readable parquet file" in error_of("collect", *model, "--output", ".")
    assert not recording.timed


def test_audit_measures_the_regret_of_a_bad_winner(recording, model):
    json_of("warmup", *model, "--effort=exhaustive")
    store = Store(recording.setup)
    winner = store.winners()[0]
    candidates = recording.candidates(winner.problem)
    worst = max(candidates, key=lambda each: recording.latency_us(winner.problem, each))
    store.add(replace(winner, tactic=worst.tactic))
    summary = json_of("audit", "--sample=99", "--tunes=0")["summary"]
    expected = 100 * recording.regret(winner.problem, worst)
    assert summary["regret_percent"]["worst"] == pytest.approx(expected)


def test_audit_counts_flips_only_when_timings_are_noisy(recording, model):
    json_of("warmup", *model)
    saved = Store(recording.setup).winners()
    assert json_of("audit", "--sample=4", "--tunes=2")["summary"]["flips"]["flip_rate_percent"] == 0
    recording.noise = 0.5
    assert json_of("audit", "--sample=9", "--tunes=4")["summary"]["flips"]["flip_rate_percent"] > 0
    assert Store(recording.setup).winners() == saved


def test_audit_of_an_empty_cache_says_what_to_do(recording):
    assert "run warmup" in error_of("audit")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_warmup_with_no_gpu_says_so_in_one_line(model):
    assert "this needs a CUDA GPU" in error_of("warmup", *model)


def test_the_demos_replay_is_labelled_blind_to_its_shapes_and_unsaved(cache_dir):
    sizes = {(layer.problem.n, layer.problem.k) for layer in demo.LLAMA_8B}
    tables = demo.tables_without_llama(demo.RECORDED_GPU)
    seen = {(p.n, p.k) for table in tables for _, _, p in table.conditions}
    assert seen
    assert not seen & sizes
    assert text_of("demo", "--replay").startswith("REPLAY")
    summary = json_of("demo", "--replay")["summary"]
    assert summary["problems"] >= 52
    assert 10 * summary["timings"] <= summary["full_sweep_timings"]
    assert summary["regret_percent"]["mean"] <= 2
    assert summary["curves"]["random order"][0]["mean_regret_pct"] > 2
    assert not cache_dir.exists()


def test_a_warmup_that_could_save_nothing_fails(recording, model, cache_dir):
    cache_dir.write_text("a file where the folder should be")
    assert unfinished("warmup", *model)["summary"]["unsaved"] == PROBLEMS


def test_collect_leaves_alone_a_table_whose_columns_it_would_drop(recording, model, tmp_path):
    rows = small_sweep().rows.slice(0, 1)
    pq.write_table(rows.append_column("note", [["mine"]]), output := tmp_path / "table.parquet")
    assert "would lose its column note" in error_of("collect", *model, "--output", output)


def test_an_export_teaches_the_next_machine(recording, model, tmp_path, monkeypatch):
    timings = json_of("warmup", *model)["summary"]["timings"]
    json_of("cache", "export", tmp_path / "export.jsonl")
    monkeypatch.setenv("AUTOTUNE_MODEL_CACHE_DIR", str(tmp_path / "next"))
    merged = json_of("cache", "merge", tmp_path / "export.jsonl")
    assert (merged["added"], merged["timings"]) == (PROBLEMS, timings)
    (table,) = TimingStore(tmp_path / "next" / "timings", recording.device.name).tables()
    assert len(table) == timings
    assert json_of("cache", "merge", tmp_path / "export.jsonl", tmp_path / "cache")["timings"] == 0
    assert json_of("warmup", *model)["summary"]["timings"] == 0


def test_coverage_names_the_buckets_that_a_warmup_left_out(recording, model):
    assert unfinished("coverage", *model)["layers"][0]["missing"] == [1, 2, 4, 8]
    json_of("warmup", *model)
    assert json_of("coverage", model[0], "--max-tokens=7", "--device=h100")["covered"]
    assert json_of("coverage", *model, "--here")["covered"]
    assert unfinished("coverage", model[0], "--max-tokens=20")["layers"][0]["missing"] == [16, 20]
    for flag in ("--output-dtype=float16", "--device=h200", "--backends=cutlass"):
        assert not unfinished("coverage", *model, flag)["covered"]
    recording.setup = replace(
        recording.setup, versions=dict.fromkeys(recording.setup.versions, "2")
    )
    assert not unfinished("coverage", *model, "--here")["covered"]


def test_explain_shows_the_saved_winner_and_times_nothing(recording, model):
    tuned = json_of("warmup", *model)["problems"][2]
    recording.timed.clear()
    sizes = [f"--{name}={tuned[name]}" for name in "mnk"]
    first, *others = json_of("explain", *sizes)["tactics"]
    assert [first["backend"], first["sub_tactic"]] == tuned["chosen"]
    assert (first["why"], first["measured_us"]) == ("the saved winner", tuned["latency_us"])
    timed = {(it["backend"], it["sub_tactic"]) for it in (first, *others) if it["measured_us"]}
    assert timed == set(map(tuple, tuned["timed"]))
    assert len(text_of("explain", *sizes).splitlines()) <= 24
    assert not recording.timed
    assert json_of("explain", *sizes, "--retune")["saved"] is None
    assert recording.timed


def test_another_card_is_planned_for_with_no_gpu(model, cache_dir):
    plan = json_of("warmup", *model, "--effort=predict", "--device=B200")
    assert all(row["expected_us"] > 1 and row["latency_us"] is None for row in plan["problems"])
    assert plan["device"] == "NVIDIA B200"
    assert plan["summary"]["predicted"] == plan["summary"]["problems"] >= PROBLEMS
    tactics = json_of("explain", "--m=16", "--n=4096", "--k=4096", "--device=h200")["tactics"]
    assert sum(each["chosen"] for each in tactics) == 1 < len(tactics)
    assert not (cache_dir / "winners").exists()
    assert "multiple of 16" in error_of("explain", "--m=1", "--n=16", "--k=17", "--device=h200")
    assert "b300, gb10, gb200" in error_of("warmup", *model, "--device=b2000")
    assert "--effort predict" in error_of("warmup", *model, "--device=b200")
