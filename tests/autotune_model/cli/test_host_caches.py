"""The cache commands on the hosts' own files. FlashInfer's is written by FlashInfer."""

import json

import pytest
import torch

from tests.command_line import error_of, json_of, run, text_of

MOE = "trtllm::fused_moe::gemm1"


def flashinfer_file(path, moe_tactic=7, gemm_runner="CutlassFp4GemmRunner"):
    host = pytest.importorskip("flashinfer.autotuner.autotuner")
    tuner = host.AutoTuner()
    for m in (1, 2, 4):
        gemm = host.ProfilingCacheKey("fp4_gemm", gemm_runner, 0, ((m, 32), (32, 128), (-1,)), ())
        tuner.profiling_cache[gemm] = ((128, 64), True), None
        shapes, extras = ((m, 64), (8, 96, 64), (0,)), (torch.bfloat16, frozenset("a"))
        moe = host.ProfilingCacheKey(MOE, "<script>", 0, shapes, extras)
        tuner.profiling_cache[moe] = moe_tactic if m == 4 else 3, None
    tuner.save_configs(str(path))
    return path


def trtllm_file(path, ranks=1, tactic="('cutlass', 4)"):
    settings = "(0, torch.bfloat16, ('cutlass', 'cublaslt'))"
    entries = {
        str(
            ("trtllm::nvfp4_gemm", "NVFP4GemmUnifiedRunner", settings, ((m, 32), (128, 32), (-1,)))
        ): {
            "runner_id": 0,
            "tactic": tactic,
            "min_time": 0.008,
        }
        for m in (1, 2, 4)
    }
    metadata = {"lib_version": "1.3.0", "device_name": "NVIDIA B200", "device_capability": [10, 0]}
    sections = {f"rank_{rank}": entries for rank in range(ranks)}
    path.write_text(json.dumps({"metadata": metadata, **sections}, indent=4))
    return path


def test_flashinfers_picks_are_listed_for_every_op(tmp_path):
    entries = json_of("cache", "list", flashinfer_file(tmp_path / "a.json"))["entries"]
    rows = [(it["problem"]["m"], it["problem"]["n"], it["sub_tactic"]) for it in entries]
    gemms = [(m, 128, "((128, 64), True)") for m in (1, 2, 4)]
    assert rows == [*gemms, (1, 0, "3"), (2, 0, "3"), (4, 0, "7")]


def test_another_tactic_or_runner_is_a_changed_pick(tmp_path):
    first = flashinfer_file(tmp_path / "a.json")
    second = flashinfer_file(tmp_path / "b.json", 8, "CudnnFp4GemmRunner")
    found = json_of("cache", "diff", first, second)
    assert (len(found["changed"]), found["same"], found["only_first"]) == (4, 2, [])
    assert "(version" not in text_of("cache", "diff", first, second)


def test_trtllms_picks_are_listed_and_compared_by_rank(tmp_path):
    first = trtllm_file(tmp_path / "a.json", ranks=2)
    entry = json_of("cache", "list", first)["entries"][0]
    assert (entry["backend"], entry["sub_tactic"], entry["latency_us"]) == ("cutlass", "4", 8.0)
    found = json_of("cache", "diff", first, trtllm_file(tmp_path / "b.json", 1, "('cublaslt', 0)"))
    assert (len(found["changed"]), len(found["only_first"])) == (3, 3)


def test_a_hosts_file_is_neither_merged_nor_compared_with_ours(tmp_path, cache_dir):
    path = trtllm_file(tmp_path / "a.json")
    assert "TensorRT-LLM's own cache" in error_of("cache", "merge", path)
    assert "two of a kind" in error_of("cache", "diff", path)
    assert not cache_dir.exists()


def test_a_damaged_entry_spares_the_others(tmp_path, caplog):
    saved = json.loads(flashinfer_file(path := tmp_path / "a.json").read_text())
    path.write_text(json.dumps(saved | {"('op', 'R', ((1,),), ())": ["R", {}], "x": 1}))
    assert len(json_of("cache", "list", path)["entries"]) == 6
    assert "Skipped 2 damaged entries" in caplog.text


def test_a_report_keeps_a_hosts_names_as_text(tmp_path):
    text_of("report", flashinfer_file(tmp_path / "a.json"), "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "Picks saved by FlashInfer" in page
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


def test_coverage_finds_dense_layers_and_experts_by_their_weights(tmp_path):
    def missing(shapes, cache, *flags):
        (tmp_path / "shapes.csv").write_text(shapes)
        words = ("coverage", tmp_path / "shapes.csv", "--cache", cache, "--json", *flags)
        return [each["missing"] for each in json.loads(run(*words)[1])["layers"]]

    trtllm = trtllm_file(tmp_path / "a.json")
    assert missing("n,k\n128,64\n64,64\n", trtllm, "--max-tokens=7") == [[], [1, 2, 4]]
    experts = "n,k,experts\n96,64,8\n96,64,16\n"
    flashinfer = flashinfer_file(tmp_path / "b.json")
    assert missing(experts, flashinfer, "--max-tokens=8") == [[8], [1, 2, 4, 8]]


@pytest.mark.parametrize(("ranks", "missing"), [(2, []), (1, [1, 2, 4])])
def test_coverage_needs_a_section_for_every_rank(tmp_path, ranks, missing):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    config = {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 256, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    cache = trtllm_file(tmp_path / "a.json", ranks)
    _, out, _ = run("coverage", tmp_path, "--tp=2", "--max-tokens=4", "--cache", cache, "--json")
    layers = json.loads(out)["layers"]
    assert [each["missing"] for each in layers if (each["n"], each["k"]) == (128, 64)] == [missing]


def test_a_broken_file_is_refused_with_its_line(tmp_path):
    path = trtllm_file(tmp_path / "a.json")
    path.write_text(path.read_text().replace('"1.3.0",', '"1.3.0"'))
    assert "line 4" in error_of("cache", "list", path)


@pytest.mark.parametrize(
    ("shape", "flags", "is_covered"),
    [
        ("104,48", [], True),  # The host pads it to 128 x 64.
        ("128,64", ["--backends=cutlass,cublaslt"], True),
        ("128,64", ["--backends=cublaslt,cutlass"], False),
        ("128,64", ["--output-dtype=float16"], False),
    ],
)
def test_coverage_follows_the_hosts_key(tmp_path, shape, flags, is_covered):
    (shapes := tmp_path / "shapes.csv").write_text(f"n,k\n{shape}\n")
    cache = trtllm_file(tmp_path / "a.json")
    assert run("coverage", shapes, "--cache", cache, "--max-tokens=4", *flags)[0] == (
        not is_covered
    )
