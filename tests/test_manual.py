"""The manual's code runs, its commands parse, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from autotune_model.cli.main import parse_arguments

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
BLOCK = re.compile(r"^(<!-- not run: .+? -->\n+)?```(\w*)\n((?s:.*?))^```", re.MULTILINE)
COMMAND = re.compile(r"^(?:\$ )?(?:\w+=\S+ )*(?:\S*/)?autotune-model ([^|>#&\n]*)", re.MULTILINE)


def blocks(page, *languages):
    """Each block's code, and whether the comment above it excuses it from running."""
    found = BLOCK.findall(page.read_text())
    return [(code, bool(excuse)) for excuse, language, code in found if language in languages]


def commands(page):
    shell = "".join(code for code, _ in blocks(page, "sh", "bash", "console", ""))
    return COMMAND.findall(shell.replace("\\\n", " "))


def run_script(path, folder):
    environment = os.environ | {"AUTOTUNE_MODEL_CACHE_DIR": str(folder / "cache")}
    result = subprocess.run(
        [sys.executable, path], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def name(path):
    return path.name


@pytest.mark.parametrize("example", EXAMPLES, ids=name)
def test_example_runs(example, tmp_path):
    run_script(example, tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name)
def test_a_pages_python_runs_from_top_to_bottom(page, tmp_path):
    for code, _ in blocks(page, "python"):
        compile(code, page.name, "exec")
    script = tmp_path / "page.py"
    script.write_text("".join(code for code, excused in blocks(page, "python") if not excused))
    run_script(script, tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=name)
def test_a_pages_commands_parse(page):
    for command in commands(page):
        if "--help" not in command:
            assert callable(parse_arguments(shlex.split(command)).run)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_a_pages_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []
