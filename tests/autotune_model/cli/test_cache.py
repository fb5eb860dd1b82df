import time
from dataclasses import replace

import pytest

from autotune_model.store.winner_file import FILE_NAME, Entry, Winner, append_entries
from autotune_model.tactics import settings
from autotune_model.tactics.problem import Problem
from tests.command_line import error_of, json_of, run, text_of

NOW_S = time.time()


@pytest.fixture(autouse=True)
def own(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_MODEL_CACHE_DIR", str(tmp_path / "own"))
    return settings.winners_dir() / FILE_NAME


def entry(m, tile=64, device="NVIDIA H100", days_old=0, latency_us=5.0, version="1"):
    winner = Winner(Problem(m, 128, 256), ("cutedsl",), ("cutedsl", (tile,)), latency_us)
    return Entry(winner, device, "graph_cold", (("cutedsl", version),), NOW_S - days_old * 86400)


def write(path, *entries):
    path.parent.mkdir(parents=True, exist_ok=True)
    append_entries(path, entries)
    return path


def listed(*words):
    entries = json_of("cache", "list", *words)["entries"]
    return [(entry["problem"]["m"], entry["sub_tactic"]) for entry in entries]


def test_list_sorts_and_filters(own):
    assert "0 winners" in text_of("cache", "list")
    write(own, entry(8), entry(2), entry(4, device="NVIDIA H200"))
    assert [m for m, _ in listed()] == [2, 8, 4]
    assert listed("--device", "h200") == [(4, "(64,)")]
    assert listed("--backend", "cutlass") == []
    assert "cutedsl (64,)" in text_of("cache", "list")


def test_a_cache_is_named_by_its_file_or_either_folder(own):
    write(own, entry(1))
    assert listed(own) == listed(own.parent) == listed(own.parent.parent) == [(1, "(64,)")]


def test_text_from_a_file_cannot_drive_the_terminal(own):
    write(own, entry(1, device="H100\x1b[2J"))
    assert "H100\\x1b[2J" in text_of("cache", "list")


def test_diff_ignores_timing_noise_and_shows_changed_tactics(own, tmp_path):
    other = write(tmp_path / "other.jsonl", entry(1, latency_us=5.1), entry(2, tile=128), entry(3))
    write(own, entry(1), entry(2), entry(4), entry(5))
    found = json_of("cache", "diff", other)
    [changed] = found["changed"]
    assert (changed["first"]["sub_tactic"], changed["second"]["sub_tactic"]) == ("(128,)", "(64,)")
    assert (found["same"], len(found["only_first"]), len(found["only_second"])) == (1, 1, 2)
    assert "1 the same, 1 changed" in text_of("cache", "diff", other)


def test_merge_prefers_timed_then_newer_and_is_idempotent(own, tmp_path):
    write(own, entry(1, days_old=1), entry(2), entry(3, days_old=1), entry(4, latency_us=None))
    other = write(
        tmp_path / "other.jsonl",
        entry(1, tile=8),
        entry(2, tile=8, days_old=1),
        entry(3, tile=8, latency_us=None),
        entry(4, tile=8, days_old=1),
    )
    merged = json_of("cache", "merge", other)
    assert (merged["added"], merged["replaced"]) == (0, 2)
    assert listed() == [(1, "(8,)"), (2, "(64,)"), (3, "(64,)"), (4, "(8,)")]
    assert json_of("cache", "merge", other)["replaced"] == 0


def test_an_export_merges_elsewhere_unchanged(own, tmp_path, monkeypatch):
    write(own, entry(1), entry(2, device="B200", version="7"))
    before = json_of("cache", "list", "--device", "b200")["entries"]
    assert json_of("cache", "export", tmp_path / "b200.jsonl", "--device", "b200")["exported"] == 1
    monkeypatch.setenv("AUTOTUNE_MODEL_CACHE_DIR", str(tmp_path / "elsewhere"))
    text_of("cache", "merge", tmp_path / "b200.jsonl")
    assert json_of("cache", "list")["entries"] == before


def test_prune_alone_drops_no_winner_and_no_line_of_another_release(own):
    write(own, entry(1), entry(1, tile=8), entry(2))
    own.write_bytes(own.read_bytes() + b'{"format": 2}\n{"form')
    pruned = json_of("cache", "prune")
    assert pruned == {"kept": 2, "removed": 0, "replaced": 1, "damaged": 1, "dry_run": False}
    assert listed() == [(1, "(8,)"), (2, "(64,)")]
    assert b'{"format": 2}\n' in own.read_bytes()


@pytest.mark.parametrize(
    ("filters", "left"),
    [
        (["--older-than", "30"], [1, 1]),
        (["--older-than", "30", "--device", "B200"], [1, 1, 2]),
        (["--superseded"], [3, 1, 2]),
        (["--backend", "cutedsl"], []),
        (["--backend", "cutedsl", "--dry-run"], [3, 1, 1, 2]),
    ],
)
def test_prune_removes_what_matches_every_filter(own, filters, left):
    old = entry(2, days_old=40), entry(3, days_old=40, device="B200")
    write(own, entry(1), entry(1, version="2"), *old)
    text_of("cache", "prune", *filters)
    assert [m for m, _ in listed()] == left


def test_an_older_winner_that_is_merged_in_supersedes_nothing(own, tmp_path):
    write(own, entry(1, version="2"))
    before = write(tmp_path / "before.jsonl", entry(1, version="2"))
    text_of("cache", "merge", write(tmp_path / "old.jsonl", entry(1, tile=8, days_old=90)))
    assert json_of("cache", "diff", before)["same"] == 1
    assert json_of("cache", "prune", "--superseded")["removed"] == 1
    assert listed() == [(1, "(64,)")]


def test_one_bad_source_stops_a_merge_before_it_writes(own, tmp_path):
    good = write(tmp_path / "good.jsonl", entry(1))
    (tmp_path / "notes.txt").write_text("hello")
    assert "notes.txt, line 1" in error_of("cache", "merge", good, tmp_path / "notes.txt")
    assert "No such file" in error_of("cache", "merge", good, tmp_path / "missing")
    assert not own.exists()


def test_export_overwrites_neither_the_cache_nor_a_file_with_nothing(own, tmp_path):
    earlier = write(tmp_path / "earlier.jsonl", entry(1))
    assert "no winners" in error_of("cache", "export", earlier)
    write(own, entry(1))
    assert "the cache itself" in error_of("cache", "export", own)
    assert listed(earlier) == listed() == [(1, "(64,)")]


@pytest.mark.parametrize("flag", ["--device", "--backend", "--older-than"])
@pytest.mark.parametrize("text", ["", " "])
def test_an_empty_filter_is_refused_and_prunes_nothing(own, flag, text):
    write(own, entry(1, days_old=9))
    assert flag in error_of("cache", "prune", "--older-than=1", flag, text)
    assert len(listed()) == 1


def test_a_gpu_is_matched_by_whole_words(own):
    names = ("NVIDIA B200", "NVIDIA GB200", "NVIDIA H20", "NVIDIA H200", "NVIDIA RTX PRO 6000")
    write(own, *(entry(m, device=name) for m, name in enumerate(names)))
    for words in ("b200", "h20", "rtx_pro_6000"):
        assert json_of("cache", "prune", "--device", words)["removed"] == 1
    assert [m for m, _ in listed()] == [1, 3]


def test_diff_shows_a_version_that_would_miss_and_can_fail_a_script(own, tmp_path):
    write(own, entry(1, version="2"))
    other = write(tmp_path / "other.jsonl", entry(1))
    assert "(version 2)" in text_of("cache", "diff", other)
    assert json_of("cache", "diff", other)["same"] == 0
    assert run("cache", "diff", other, "--exit-code")[0] == 1
    assert run("cache", "diff", own, "--exit-code")[0] == 0


def test_prune_and_export_write_through_links(own, tmp_path):
    shared = write(tmp_path / "shared.jsonl", entry(1), entry(1, tile=8))
    own.parent.mkdir(parents=True)
    own.symlink_to(shared)
    assert json_of("cache", "prune")["replaced"] == 1
    assert own.is_symlink()
    assert len(shared.read_text().splitlines()) == 1
    assert "the cache itself" in error_of("cache", "export", shared)


def test_an_op_that_is_no_gemm_is_listed_by_its_sizes(own):
    problem = Problem(8, dtype="bfloat16", op="rms_norm", sizes=(("hidden", 4096),))
    write(own, replace(entry(1), winner=Winner(problem, ("triton",), ("triton", 1), 2.0)))
    assert "rms_norm bfloat16 hidden=4096  -  -  8" in text_of("cache", "list")


def test_a_named_file_may_be_utf16_and_one_that_is_no_cache_is_refused_early(own, tmp_path):
    path = tmp_path / "named.jsonl"
    path.write_text(write(own, entry(1), entry(2)).read_text(), "utf-16", newline="\r\n")
    assert listed(path) == listed()
    path.write_text("x\n" * 20_000 + own.read_text())
    assert "line 1: cut off, or not JSON" in error_of("cache", "list", path)
    path.write_text('{"model_type": "llama"}')
    assert "is no cache" in error_of("cache", "list", path)


@pytest.mark.parametrize("action", ["list", "merge", "diff"])
def test_an_empty_file_is_no_cache(tmp_path, action):
    (tmp_path / "export.jsonl").touch()
    assert "export.jsonl is empty" in error_of("cache", action, tmp_path / "export.jsonl")


@pytest.mark.parametrize("flag", ["--device", "--backend", "--older-than"])
def test_a_repeated_filter_is_refused(flag):
    assert f"{flag} may be given only once" in error_of("cache", "prune", flag, "30", flag, "1")


def test_of_exports_joined_into_one_file_the_newer_winner_is_merged(tmp_path):
    joined = write(tmp_path / "joined.jsonl", entry(1, tile=128), entry(1, days_old=9))
    json_of("cache", "merge", joined)
    assert listed() == [(1, "(128,)")]


def test_diff_shows_an_older_version_that_only_one_side_can_serve(own, tmp_path):
    write(own, entry(1, days_old=9), entry(1, version="2"))
    found = json_of("cache", "diff", write(tmp_path / "new.jsonl", entry(1, version="2")))
    assert [each["versions"] for each in found["only_second"]] == [{"cutedsl": "1"}]
    assert (found["same"], found["only_first"]) == (1, [])
    assert run("cache", "diff", own, "--exit-code")[0] == 0
