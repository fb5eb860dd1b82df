import gc
import json
import signal
import subprocess
import sys
from dataclasses import fields, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune_model.store import upkeep as cache_upkeep
from autotune_model.store import winner_file
from autotune_model.store.winners import Winner, WinnerCache
from autotune_model.tactics.problem import Problem

VERSIONS = {"cublaslt": "13.0", "cutedsl": "a1"}
PROBLEM = Problem(16, 4096, 4096)
WINNER = Winner(PROBLEM, ("cublaslt", "cutedsl"), ("cutedsl", ((128, 16), 2, True)), 9.5)

# The start of each child process: `cache` is the test's own, and `winner(m, n)` makes an entry.
CHILD = f"""
import os, resource, signal, sys, time
from pathlib import Path
import filelock
from autotune_model.store import winner_file
from autotune_model.tactics.problem import Problem
from autotune_model.store.winners import Winner, WinnerCache
cache = WinnerCache(Path("."), "H100", "graph_cold", {VERSIONS})
winner = lambda m, n=64: Winner(Problem(m, n, 64), ("cutedsl",), ("cutedsl", (m, n)), 1.0)
"""


def open_cache(folder, device="H100", mode="graph_cold", **versions):
    return WinnerCache(folder, device, mode, {**VERSIONS, **versions})


def start_child(folder, code, *arguments):
    command = [sys.executable, "-c", CHILD + code, *map(str, arguments)]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)


def test_a_new_folder_is_empty_and_loading_does_not_create_it(tmp_path):
    loaded = open_cache(tmp_path / "new").load()
    assert (loaded.winners, loaded.misses) == ([], [])
    assert not (tmp_path / "new").exists()


literals = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3).map(tuple),
    max_leaves=6,
)
sizes = st.integers(1, 2**40)
words = st.text(max_size=8)
problems = st.builds(Problem, sizes, sizes, sizes, words, words, words, sizes, st.tuples(words))


@given(problems, literals, st.none() | st.floats(0, 1e9))
def test_any_winner_comes_back_as_saved(tmp_path_factory, problem, sub_tactic, latency_us):
    cache = open_cache(tmp_path_factory.mktemp("cache"))
    winner = Winner(problem, ("cutedsl",), ("cutedsl", sub_tactic), latency_us)
    assert cache.save(winner)
    assert repr(cache.load().winners) == repr([winner])


@pytest.mark.parametrize("name", [field.name for field in fields(Problem)])
def test_every_field_of_the_problem_is_in_the_key(tmp_path, name):
    value = getattr(PROBLEM, name)
    changed = {"form": ("bias",), "sizes": (("heads", 8),)}.get(name, value * 2)
    other = replace(WINNER, problem=replace(PROBLEM, **{name: changed}))
    cache = open_cache(tmp_path)
    cache.save(WINNER)
    cache.save(other)
    assert cache.load().winners == [WINNER, other]


def test_the_set_of_allowed_backends_is_in_the_key_but_not_their_order(tmp_path):
    alone = replace(WINNER, allowed_backends=("cutedsl",))
    retuned = replace(WINNER, tactic=("cublaslt", 3))
    cache = open_cache(tmp_path)
    cache.save(WINNER)
    cache.save(alone)
    cache.save(replace(retuned, allowed_backends=("cutedsl", "cublaslt")))
    shuffled = WinnerCache(tmp_path, "H100", "graph_cold", dict(reversed(VERSIONS.items())))
    assert shuffled.load().winners == [alone, retuned]


def test_a_changed_kernel_drops_only_its_own_backends_winners(tmp_path):
    library = Winner(Problem(1, 64, 64), WINNER.allowed_backends, ("cublaslt", 0), 3.0)
    open_cache(tmp_path).save(WINNER)
    open_cache(tmp_path).save(library)
    loaded = open_cache(tmp_path, cutedsl="b2", unrelated="7").load()
    assert loaded.winners == [library]
    [miss] = loaded.misses
    assert (miss.kind, miss.problem) == ("stale", PROBLEM)
    assert miss.reason == "tuned with cutedsl a1, which is now b2"


def test_a_missing_backend_is_a_miss(tmp_path):
    open_cache(tmp_path).save(WINNER)
    loaded = WinnerCache(tmp_path, "H100", "graph_cold", {"cublaslt": "13.0"}).load()
    assert not loaded.winners
    assert loaded.misses[0].reason == "cutedsl is not available here"


def test_two_installs_keep_their_own_winners_in_one_folder(tmp_path):
    newer = replace(WINNER, tactic=("cutedsl", "other"))
    open_cache(tmp_path).save(WINNER)
    open_cache(tmp_path, cutedsl="b2").save(newer)
    assert open_cache(tmp_path).load().winners == [WINNER]
    assert open_cache(tmp_path, cutedsl="b2").load().winners == [newer]


@pytest.mark.parametrize(
    ("there", "reason"),
    [
        ({"device": "B200"}, "tuned on B200, not H100"),
        ({"mode": "eager"}, "timed as eager, not graph_cold"),
    ],
)
def test_a_foreign_entry_is_a_miss_and_is_never_relabelled(tmp_path, there, reason):
    open_cache(tmp_path, **there).save(WINNER)
    local = replace(WINNER, problem=Problem(1, 64, 64))
    open_cache(tmp_path).save(local)
    loaded = open_cache(tmp_path).load()
    assert loaded.winners == [local]
    assert [(miss.kind, miss.reason) for miss in loaded.misses] == [("foreign", reason)]
    assert open_cache(tmp_path, **there).load().winners == [WINNER]


@pytest.mark.parametrize(
    "damage",
    [
        b'{"format": 1, "dev',
        b"\0" * 100,
        b"\xff\xfe\xfd",
        b"[1, 2]",
        b"[" * 100_000,
        {"format": "1"},
        {"problem": {"m": "16"}},
        {"latency_us": -1},
        {"latency_us": float("nan")},
        {"sub_tactic": "print('ran')"},
        {"sub_tactic": "[1, 2]"},
        {"sub_tactic": "(1,"},
        {"allowed_backends": [1]},
        {"versions": {"cutedsl": []}},
    ],
    ids=lambda damage: repr(damage)[:30],
)
def test_a_damaged_line_is_a_miss_and_spares_its_neighbours(tmp_path, damage):
    cache = open_cache(tmp_path)
    cache.save(WINNER)
    good = cache.path.read_bytes()
    if isinstance(damage, dict):
        damage = json.dumps(json.loads(good) | damage).encode()
    cache.path.write_bytes(good + damage)
    later = replace(WINNER, problem=Problem(1, 64, 64))
    cache.save(later)
    loaded = cache.load()
    assert loaded.winners == [WINNER, later]
    [miss] = loaded.misses
    assert miss.kind == "corrupt"
    assert "line 2" in miss.reason


def test_another_format_version_is_a_miss(tmp_path):
    cache = open_cache(tmp_path)
    cache.save(WINNER)
    cache.path.write_text(cache.path.read_text().replace('"format": 1', '"format": 2'))
    loaded = cache.load()
    assert not loaded.winners
    assert "format version" in loaded.misses[0].reason


def test_an_older_winner_never_displaces_a_newer_one_whatever_its_line(tmp_path):
    cache = open_cache(tmp_path)
    cache.save(WINNER)
    versions = (("cublaslt", "12.9"), ("cutedsl", "a1"))
    old = winner_file.Entry(
        replace(WINNER, tactic=("cutedsl", 0)), "H100", "graph_cold", versions, 1
    )
    assert cache_upkeep.merge(cache.path, [old]) == cache_upkeep.Merged(added=1, replaced=0)
    assert cache.load().winners == [WINNER]


@pytest.mark.parametrize("versions", [VERSIONS, {"cublaslt": "13.0"}])
def test_a_newer_winner_among_fewer_tactics_displaces_nothing(tmp_path, versions):
    wide = replace(WINNER, field="AAAABBBB")
    open_cache(tmp_path).save(wide)
    narrow = replace(WINNER, tactic=("cublaslt", 0), field="BBBB")
    entry = winner_file.Entry(narrow, "H100", "graph_cold", tuple(versions.items()), 1e10)
    assert cache_upkeep.merge(tmp_path / winner_file.FILE_NAME, [entry]).replaced == 0
    assert open_cache(tmp_path).load().winners == [wide]


def test_a_new_winner_replaces_one_that_a_fast_clock_dated(tmp_path):
    cache = open_cache(tmp_path)
    other = replace(WINNER, tactic=("cutedsl", 0))
    entry = winner_file.Entry(other, "H100", "graph_cold", (("cutedsl", "a1"),), 1e10)
    winner_file.append_entries(cache.path, [entry])
    cache.load()
    cache.save(WINNER)
    assert cache.load().winners == [WINNER]


def test_a_stuck_lock_is_waited_out_once_and_costs_no_winner(tmp_path, monkeypatch):
    cache = open_cache(tmp_path)
    winners = [replace(WINNER, problem=Problem(m, 64, 64)) for m in (1, 2, 3)]
    with winner_file.locked(cache.path):
        monkeypatch.setattr(winner_file, "LOCK_TIMEOUT_S", 0.01)
        assert not cache.save(winners[0])
        monkeypatch.setattr(winner_file, "LOCK_TIMEOUT_S", 1e9)
        assert not any(map(cache.save, winners[1:]))
    cache.flush()
    assert cache.load().winners == winners


def test_sixteen_writers_some_killed_mid_write_lose_nothing_even_while_pruned(tmp_path):
    code = """
writer = int(sys.argv[1])
print("ready", flush=True)
while not Path("go").exists():
    time.sleep(0.02)
for m in range(1, 21):
    if writer % 4 == 0 and m == 11:
        with winner_file.locked(cache.path), cache.path.open("ab", buffering=0) as file:
            file.write(b'{"format": 1, "device": "H1')
            os.kill(os.getpid(), signal.SIGKILL)
    assert cache.save(winner(m, writer))
"""
    writers = {writer: start_child(tmp_path, code, writer) for writer in range(1, 17)}
    for process in writers.values():
        assert process.stdout.readline() == "ready\n"
        process.stdout.close()
    (tmp_path / "go").touch()
    cache = open_cache(tmp_path)
    for writer, process in writers.items():
        cache_upkeep.prune(cache.path, list, dry_run=False)
        assert process.wait() == (0 if writer % 4 else -signal.SIGKILL)
    finished = {(m, writer) for writer in writers for m in range(1, 21 if writer % 4 else 11)}
    assert {winner.tactic[1] for winner in cache.load().winners} == finished


def test_a_read_only_folder_still_serves(tmp_path):
    open_cache(tmp_path).save(WINNER)
    for path in (*tmp_path.iterdir(), tmp_path):
        path.chmod(0o555)
    code = """
if os.geteuid() == 0:
    os.setuid(65534)  # Permissions do not bind root.
print(cache.save(winner(1)), len(cache.load().winners))
"""
    output, _ = start_child(tmp_path, code).communicate()
    tmp_path.chmod(0o755)
    assert output == "False 1\n"


def test_a_disk_that_fills_mid_line_keeps_what_was_saved_and_recovers(tmp_path):
    code = """
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
print(sum(cache.save(winner(m)) for m in range(1, 10)))
"""
    saved = int(start_child(tmp_path, code).communicate()[0])
    assert 0 < saved < 9
    cache = open_cache(tmp_path)
    assert cache.save(WINNER)
    assert len(cache.load().winners) == saved + 1
    assert cache.load().misses == []


def test_failing_to_save_warns_once(tmp_path, caplog):
    (tmp_path / "file").touch()
    cache = open_cache(tmp_path / "file" / "winners")
    assert not cache.save(WINNER)
    assert not cache.save(WINNER)
    assert caplog.text.count("not saved") == 1


@pytest.mark.parametrize("is_enabled", [True, False])
def test_loading_does_not_rescan_the_heap_and_leaves_the_collector_as_it_was(is_enabled, tmp_path):
    cache = WinnerCache(tmp_path, "H100", "graph_cold", VERSIONS)
    winners = [replace(WINNER, problem=Problem(m, 64, 64)) for m in range(3000)]
    versions = tuple(VERSIONS.items())
    entries = [winner_file.Entry(each, "H100", "graph_cold", versions, 0) for each in winners]
    winner_file.append_entries(cache.path, entries)
    (gc.enable if is_enabled else gc.disable)()
    try:
        before = sum(each["collections"] for each in gc.get_stats())
        assert cache.load().winners == winners
        assert sum(each["collections"] for each in gc.get_stats()) - before <= 2
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
