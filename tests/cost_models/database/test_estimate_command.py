import json
import subprocess
import sys

import pytest

from tests import command_line


@pytest.fixture
def estimate(systems):
    systems.table(
        [*systems.gemm_grid(), systems.gemm(8, 512, 512, 0.0125, "nvfp4", "nvfp4_cutedsl")]
    )

    def run(words, csv=None):
        given = ["estimate", "--tables", str(systems.root), *words.split()]
        if csv:
            (systems.root / "queries.csv").write_text(csv)
            given.append(str(systems.root / "queries.csv"))
        return command_line.run(*given)

    return run


def test_flags_ask_one_query(estimate):
    code, out, _ = estimate("--system card --m 8 --n 512 --k 512")
    assert code == 0
    assert out.splitlines()[::2] == ["12.50 us (silicon, measured)", "won by cutedsl"]


def test_zero_tokens_is_a_size_not_a_missing_flag(estimate):
    _, out, _ = estimate("--system card --m 0 --n 4000 --k 1000 --mode sol --json")
    assert json.loads(out)["latency_ms"] == pytest.approx(0.5625 * 4e6 / 4e9)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--system card --m 8", "--n, --k"),
        ("--system card --m 8 --n 8 --k 8 --mode SILICON", "PerfDataNotAvailableError"),
        ("--system card --m 8 --n 0 --k 8", "n must be"),
    ],
)
def test_a_query_without_an_answer_fails_in_one_line(estimate, words, cause):
    code, out, err = estimate(words)
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err


def test_bad_rows_are_reported_in_place(estimate, systems):
    systems.table(systems.gemm_grid(), card="broken").write_bytes(b"junk")
    rows = ["card;8;512;512;", "card;x;512;512;", "card;8;8;8;silicon", "broken;8;512;512;"]
    rows += ["card;8;512;512;FAST", ";8;512;512;", "card;8;512;-1;", "card;8;512;512;silicon"]
    text = "\n".join(["System;M;N;K;Mode", *rows])
    code, out, _ = estimate("--json", text)
    assert code == 0
    assert [answer.get("error") or answer["latency_ms"] for answer in json.loads(out)] == [
        *(0.0125, "InputError", "PerfDataNotAvailableError", "CorruptTableError"),
        *("InputError", "InputError", "InputError", 0.0125),
    ]
    assert "line 3: m is 'x'" in estimate("", text)[1].splitlines()[2]


def test_flags_stand_in_for_absent_columns(estimate):
    _, out, _ = estimate(
        "--system card --mode SOL --k 512 --json", "m,n,mode\n8,512,\n8,512,HYBRID"
    )
    assert [answer["provenance"] for answer in json.loads(out)] == ["sol", "silicon"]


def test_torch_is_never_imported(systems):
    systems.table(systems.gemm_grid())
    words = ["estimate", "--tables", str(systems.root), "--system=card", "--m=1", "--n=9", "--k=9"]
    check = f"assert cli.main({words}) == 0 and 'torch' not in sys.modules"
    script = f"import sys; from autotune_model.cli import main as cli; {check}"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
