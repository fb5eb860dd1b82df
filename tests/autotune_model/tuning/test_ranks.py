"""Four real processes over gloo, each with its own cache folder and its own timing noise."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from autotune_model.cost_models.tables import read_table
from autotune_model.store.gpu_store import Store
from tests.autotune_model.tuning import faulty_recording
from tests.autotune_model.tuning.faulty_recording import (
    MAX_TOKENS,
    FaultyRecording,
    small_sweep,
    write_shapes,
)

RANKS = 4  # One more than there are layers.


@pytest.fixture
def launch(tmp_path):
    model = [write_shapes(tmp_path / "shapes.csv", small_sweep()), f"--max-tokens={MAX_TOKENS}"]

    def launch(command, *flags, faults=None):
        """Each rank's exit code and output, with the environment that torchrun would give it."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        processes = []
        for rank in range(RANKS):
            environment = {
                **os.environ,
                **{"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "LOCAL_RANK": "0"},
                **{"RANK": str(rank), "WORLD_SIZE": str(RANKS), "GLOO_SOCKET_IFNAME": "lo"},
                "AUTOTUNE_MODEL_CACHE_DIR": str(tmp_path / f"machine{rank}"),
                "FAULT": (faults or {}).get(rank, ""),
            }
            words = [
                sys.executable,
                "-m",
                faulty_recording.__name__,
                command,
                *model,
                *flags,
                "--json",
            ]
            root = Path(__file__).parents[3]
            processes.append(
                subprocess.Popen(words, env=environment, cwd=root, stdout=subprocess.PIPE)
            )
        try:
            outputs = [process.communicate(timeout=200)[0] for process in processes]
        finally:
            for process in processes:
                process.kill()
        return [process.returncode for process in processes], outputs

    return launch


def test_after_a_rank_dies_a_rerun_does_only_what_is_missing(launch, tmp_path, monkeypatch):
    def saved():
        for rank in range(RANKS):
            monkeypatch.setenv("AUTOTUNE_MODEL_CACHE_DIR", str(tmp_path / f"machine{rank}"))
            yield set(Store(FaultyRecording({}).setup).winners())

    codes, _ = launch("warmup", faults={1: "crashes", 2: "fails"})
    assert all(codes)
    finished = set().union(*saved())
    corrupt = tmp_path / "machine3" / "winners" / "winners.jsonl"
    corrupt.parent.mkdir(parents=True)
    corrupt.write_bytes(b"\x00{")

    # Ranks 0 and 1 now take the two unfinished layers, and every tactic raises on rank 1.
    codes, (report, *others) = launch("warmup", faults={1: "fails"})
    assert (codes, others) == ([1, 0, 0, 0], [b""] * 3)
    assert len(json.loads(report)["errors"]) == 1
    assert json.loads(report)["summary"]["cached"] == len(finished) == 4 + 2 + 2
    first, *rest = saved()
    assert len(first) == 4 + 4 + 2
    assert rest == [first] * 3
    assert finished <= first


def test_collect_shares_out_the_problems_and_writes_one_table(launch, tmp_path):
    output = tmp_path / "table.parquet"
    codes, (report, *_) = launch("collect", "--between=0", f"--output={output}")
    assert codes == [0] * RANKS
    rows = sum(row.problem.m.bit_count() == 1 for row in small_sweep())
    assert json.loads(report)["new_rows"] == len(read_table(output)) == rows
