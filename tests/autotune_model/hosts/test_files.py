"""``import`` and ``trtllm-cache``."""

import json
import logging
import sys

import pytest

from autotune_model.cost_models.tables import read_table
from autotune_model.hosts.plugin import install, uninstall
from autotune_model.runners import nvfp4
from autotune_model.tactics.problem import Problem
from tests.autotune_model.hosts.warm_up import ALL_BACKENDS, operands, trtllm_gemm, trtllm_winners
from tests.command_line import error_of, json_of

LINE = (
    "[01/10/2026-08:00:00] [TRT-LLM] [RANK 0] [I] [Autotuner] Profiled runner=<tensorrt_llm._torch."
    "custom_ops.torch_custom_ops.NVFP4GemmUnifiedRunner object at 0x7f01>, tactic=('cutlass', 2), "
    "shapes=[torch.Size([16, 2048]), torch.Size([7168, 2048]), torch.Size([32768]), "
    "torch.Size([1835008]), torch.Size([])]: 0.008100ms."
)
METADATA = {"lib_version": "1.3.0", "device_name": "NVIDIA B200", "device_capability": [10, 0]}
SHAPES = ((16, 2048), (7168, 2048), (-1,), (1835008,), (1,))


def entry(tactic="('cutlass', 4)", min_time=0.0081, runner="NVFP4GemmUnifiedRunner", shapes=SHAPES):
    key = str(("op", runner, "(0, torch.float16, ('cutlass',))", shapes))
    return {key: {"runner_id": 0, "tactic": tactic, "min_time": min_time}}


@pytest.fixture
def imported(tmp_path):
    def run(content, *flags):
        source, table = tmp_path / "source", tmp_path / "table.parquet"
        source.write_bytes(content.encode() if isinstance(content, str) else content)
        return json_of("import", source, "--output", table, *flags), list(read_table(table))

    return run


def test_a_cache_file_of_either_layout_gives_its_winners(trtllm, imported, tmp_path):
    path = tmp_path / "cache.json"
    with trtllm.autotuner.autotune(cache_path=path):
        trtllm_gemm(4)
    trtllm.tuner.profiling_cache.save_cache(path, rank=1)
    _, rows = imported(path.read_text())
    winners = trtllm_winners(trtllm.tuner)
    assert len(rows) == len(winners) == 3
    for row in rows:
        tactic, time_ms = winners[row.problem.m, row.problem.n, row.problem.k]
        assert (row.candidate.tactic, row.latency_us) == (tactic, 1e3 * time_ms)
        assert (row.device_name, row.timing_mode) == ("NVIDIA B200", "graph_warm")
        assert row.candidate.version.startswith("stand-in")


def test_one_ordinary_runs_log_teaches_the_next_warm_up(trtllm, gpu, caplog, tmp_path, monkeypatch):
    def tactics_run():
        trtllm.tuner.clear_cache()
        gpu.launched.clear()
        with trtllm.autotuner.autotune():
            trtllm_gemm(4, n=6144)
        return sum(map(len, gpu.launched.values()))

    with caplog.at_level(logging.DEBUG, "tensorrt_llm"), trtllm.autotuner.autotune():
        trtllm_gemm(4)
        trtllm_gemm(4, n=4096)
    log = tmp_path / "server.log"
    version = sys.modules["tensorrt_llm"].__version__
    log.write_text(f"[TensorRT-LLM] TensorRT LLM version: {version}\n{caplog.text}")
    install()
    untaught = tactics_run()
    monkeypatch.setenv("AUTOTUNE_MODEL_CACHE_DIR", str(tmp_path / "taught"))
    assert json_of("import", log, "--device", "b200")["rows"] == 6 * 161
    uninstall()
    install()
    assert tactics_run() < untaught


@pytest.mark.parametrize(
    "content",
    [
        LINE,
        f"\ufeffstarting\r\n{LINE}\r\n",
        f"\x1b[32m{LINE}\x1b[0m\n",
        f"Loading 50%\r{LINE}",
        json.dumps({"log": f"{LINE}\n", "stream": "stdout"}),
        f"a cut-off character: {chr(0x2588)}".encode()[:-1] + f"\n{LINE}".encode(),
    ],
)
def test_a_log_line_as_it_may_be_saved(imported, content):
    _, [row] = imported(content, "--device", "B200")
    assert (row.problem, row.latency_us) == (Problem(16, 7168, 4096), pytest.approx(8.1))
    assert row.candidate.tactic == ("cutlass", 2)


def test_two_ranks_that_share_a_line_do_not_mix(imported):
    other = LINE.replace("('cutlass', 2)", "('cutlass', 3)").replace("0.0081", "0.0200")
    report, rows = imported(f"{LINE}{other}\n{LINE[:200]}{other}", "--device", "b200")
    assert {(row.candidate.sub_tactic, round(row.latency_us)) for row in rows} == {(2, 8), (3, 20)}
    assert len(report["unreadable"]) == 1


def test_damaged_and_foreign_entries_are_counted_and_never_run(imported, tmp_path):
    marker = tmp_path / "ran"
    damaged = [
        entry(tactic=f"open({str(marker)!r}, 'w')"),
        entry(tactic="(" * 1000),
        entry(min_time=float("nan")),
        entry(min_time="fast"),
        entry(shapes=((-16, 2048), (7168, 2048))),
        {"not a key": {}},
    ]
    others = [entry(runner="AllReduceRunner"), entry(min_time=0.0)]
    sections = {f"rank_{rank}": each for rank, each in enumerate([*damaged, *others])}
    report, [row] = imported(json.dumps({"metadata": METADATA, "shared": entry(), **sections}))
    assert (len(report["unreadable"]), report["other_ops"]) == (6, 2)
    assert row.problem.output_dtype == "float16"
    assert not marker.exists()


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        ("", (), "not a TensorRT-LLM autotuner cache"),
        ('{"metadata": {', (), "not valid JSON"),
        ("{}", (), "lacks the metadata"),
        (json.dumps({"metadata": METADATA, "shared": []}), (), "shared is not a table"),
        (json.dumps({"metadata": METADATA, "rank_0": {}}), (), "found no NVFP4 timings"),
        (json.dumps({"metadata": METADATA}), ("--device", "gb300"), "written on NVIDIA B200"),
        (LINE, (), "give --device"),
        (LINE, ("--device", "b2000"), "unknown GPU"),
    ],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, content, flags, cause):
    (tmp_path / "source").write_text(content)
    assert cause in error_of("import", tmp_path / "source", *flags)


def test_a_folder_is_no_output(tmp_path):
    (tmp_path / "log").write_text(LINE)
    flags = ("--device", "b200", "--output", tmp_path)
    assert f"{tmp_path} is a folder" in error_of("import", tmp_path / "log", *flags)


@pytest.fixture
def model(tmp_path, monkeypatch):
    config = {"model_type": "llama", "hidden_size": 512, "intermediate_size": 2048}
    config |= {"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 1024}
    (tmp_path / "config.json").write_text(json.dumps({**config, "num_hidden_layers": 2}))
    monkeypatch.setattr(nvfp4, "random_operands", lambda p, _: operands(p.m, p.n, p.k))
    return tmp_path / "config.json"


def test_the_cache_script_fills_a_file_that_every_rank_hits(trtllm, gpu, model, tmp_path):
    path = tmp_path / "new" / "cache.json"
    flags = ("--tp", 2, "--max-tokens", 6, "--backends", ALL_BACKENDS, "--output", path)
    report = json_of("trtllm-cache", model, *flags)
    shapes = {(each["n"], each["k"]) for each in json_of("shapes", model, "--tp", 2)}
    assert report["entries"] == 3 * len(shapes)
    assert len(gpu.compiled) < 120 / 2
    winners = trtllm_winners(trtllm.tuner)
    for rank in range(2):
        trtllm.tuner.profiling_cache.load_cache(path, rank)
        for n, k in shapes:
            trtllm_gemm(6, n, k)
            assert gpu.last_tactic == winners[4, n, k][0]


def test_the_cache_script_keeps_what_each_rank_tuned_for_itself(trtllm, model, tmp_path):
    path, cache = tmp_path / "cache.json", trtllm.tuner.profiling_cache
    theirs = [{("moe", "Runner", "()", ((8,),)): (0, rank, 0.5)} for rank in range(2)]
    for rank, entries in enumerate(theirs):
        cache.cache = dict(entries)
        cache.save_cache(path, rank)
    json_of("trtllm-cache", model, "--tp", 2, "--max-tokens", 1, "--output", path)
    for rank, entries in enumerate(theirs):
        cache.load_cache(path, rank)
        assert cache.get_specific_custom_op("moe") == entries
        assert cache.get_specific_custom_op("trtllm::nvfp4_gemm::gemm")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"metadata": {', "not valid JSON"),
        ("[]", "lacks the metadata"),
        (
            json.dumps({"metadata": {**METADATA, "device_name": "NVIDIA GB300"}, "rank_0": {}}),
            "written on NVIDIA GB300, not on NVIDIA B200",
        ),
    ],
)
def test_the_cache_script_adds_to_no_other_file(trtllm, model, tmp_path, content, cause):
    path = tmp_path / "cache.json"
    path.write_text(content)
    assert cause in error_of("trtllm-cache", model, "--max-tokens", 1, "--output", path)
    assert path.read_text() == content


@pytest.mark.parametrize("content", [LINE.encode("utf-16"), bytes(100) + LINE.encode()])
def test_a_log_from_powershell_or_a_rotated_one_is_read(imported, content):
    assert imported(content, "--device", "b200")[1] == imported(LINE, "--device", "b200")[1]


def test_an_import_that_could_store_nothing_fails(tmp_path, cache_dir):
    (tmp_path / "log").write_text(LINE)
    (cache_dir / "timings").mkdir(parents=True)
    (cache_dir / "timings" / "NVIDIA_B200").write_text("a file where the folder should be")
    assert "File exists" in error_of("import", tmp_path / "log", "--device", "b200")
