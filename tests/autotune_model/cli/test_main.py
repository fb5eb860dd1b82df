import json
import subprocess
import sys
from pathlib import Path

import pytest

from autotune_model import __version__
from autotune_model.cli.commands import Report, shapes
from autotune_model.cli.main import COMMANDS
from tests.command_line import error_of, run, text_of

SWEEP = Path(__file__).parents[3] / "benchmarks" / "data" / "h100-repeat.parquet"


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AUTOTUNE_MODEL_CACHE_DIR", str(tmp_path / "cache"))
    Path("shapes.csv").write_text("n,k\n64,128\n")
    Path("queries.csv").write_text("system,m,n,k\nb200_sxm,8,4096,4096\n")


def raise_in_shapes(monkeypatch, error):
    def fail(args):
        raise error

    monkeypatch.setattr(shapes, "run", fail)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_refuses_an_unknown_flag_in_one_line(command):
    assert "--json" in text_of(command, "--help")
    assert "error:" in error_of(command, "--no-such-flag")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "COMMAND"),
        (["warm-up"], "invalid choice: 'warm-up'"),
        (["cache"], "ACTION"),
        (["shapes", "shapes.csv", "--tp", "0"], "--tp: expected a whole number of 1 or more"),
        (["shapes", "shapes.csv", "--max-tokens", "9" * 30], "above the limit of 1,048,576"),
        (["warmup", "shapes.csv", "--max-tokens", "1048577"], "above the limit of 1,048,576"),
        (["collect", "shapes.csv", "--between", "1001"], "above the limit of 1,000"),
        (["shapes", "~$shapes.csv"], "No such file"),
        (["shapes", "~config.json"], "No such file"),
        (["shapes", "missing.csv"], "missing.csv: No such file"),
        (["shapes", "."], "config.json: No such file"),
        (["shapes", "two\nlines.csv"], "No such file"),
        (["shapes", SWEEP], "not UTF-8"),
        (["cache", "prune", "--older-than", "nan"], "expected a number above 0"),
        (["evaluate", "shapes.csv"], "shapes.csv"),
    ],
)
def test_bad_input_gives_one_line_that_names_the_cause(words, cause):
    assert cause in error_of(*words)


def test_json_goes_before_or_after_any_subcommand():
    forms = ("--json cache list", "cache --json list", "cache list --json")
    assert [json.loads(text_of(*form.split()))["entries"] for form in forms] == [[], [], []]


def test_a_library_that_prints_does_not_break_the_json(monkeypatch):
    monkeypatch.setattr(shapes, "run", lambda args: print("noise") or Report([1], "one", 3))
    assert run("shapes", "shapes.csv", "--json") == (3, "[1]\n", "noise\n")


def test_a_missing_library_names_its_extra(monkeypatch):
    raise_in_shapes(monkeypatch, ModuleNotFoundError("no", name="matplotlib"))
    assert "pip install 'autotune-model[report]'" in error_of("shapes", "shapes.csv")


def test_an_interrupt_exits_quietly(monkeypatch):
    raise_in_shapes(monkeypatch, KeyboardInterrupt())
    assert run("shapes", "shapes.csv") == (130, "", "")


def test_a_closed_pipe_exits_quietly():
    Path("many.csv").write_text("n,k\n" + "".join(f"{n},64\n" for n in range(1, 20_000)))
    command = f"{sys.executable} -m autotune_model shapes many.csv | head -n 1"
    result = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert (result.stdout.split(), result.stderr) == (["layer", "n", "k"], "")


def test_version():
    assert text_of("--version") == f"{__version__}\n"


@pytest.mark.parametrize(
    ("words", "unwanted"),
    [
        (["--help"], {"torch", "numpy"}),
        (["shapes", "shapes.csv"], {"torch", "numpy"}),
        (["cache", "list"], {"torch", "numpy"}),
        (["estimate", "queries.csv"], {"torch"}),
        (["evaluate", SWEEP, "--max-timings", "0"], {"torch"}),
    ],
)
def test_quick_commands_import_no_heavy_library(words, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "autotune_model", *words]
    result = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.stdout
    assert "autotune_model.cli.main" in imported
    assert not imported & unwanted


def test_doctor_names_a_switch_that_is_not_understood(monkeypatch):
    monkeypatch.setattr("autotune_model.hosts.plugin.ADAPTERS", {})
    monkeypatch.setenv("AUTOTUNE_MODEL_STRICT", "maybe")
    code, out, _ = run("doctor")
    assert code == 1
    assert "AUTOTUNE_MODEL_STRICT must be one of" in out
