"""The package as users get it: an sdist, built into a wheel, installed with no extras."""

import json
import os
import shutil
import subprocess
import sys
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    untracked = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "benchmarks")
    shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=untracked)
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, folder / "source")
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def scripts(wheel):
    """The bin folder of a new environment. Its dependencies are links to ours, to save time."""
    folder = wheel.with_name("environment")
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    pip = (sys.executable, "-m", "pip", "--python", python)
    run(*pip, "install", "--no-deps", "--no-index", "--no-compile", wheel, cwd=folder)
    [installed] = folder.glob("lib/*/site-packages/autotune_model-*.dist-info")
    link_dependencies(metadata.Distribution.at(installed), installed.parent)
    return python.parent


def link_dependencies(package, site_packages):
    for requirement in map(Requirement, package.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            dependency = metadata.distribution(requirement.name)
            for name in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
                if not (site_packages / name).exists():
                    (site_packages / name).symlink_to(dependency.locate_file(name))
            link_dependencies(dependency, site_packages)


@pytest.fixture
def users_folder(tmp_path):
    """A project with packages of its own under the names of our source folders."""
    for name in ("runners", "tactics", "cost_models"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise ImportError('this is the users')")
    variables = {"AUTOTUNE_MODEL_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(tmp_path)}
    return {"cwd": tmp_path, "env": os.environ | variables}


def test_the_wheel_installs_one_package_and_the_start_up_hook(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name.split("/")[0] for name in archive.namelist() if ".dist-info" not in name}
    assert names == {"autotune_model", "autotune_model.pth", "_autotune_model_startup.py"}


def test_the_wheel_holds_every_module_and_data_file(wheel):
    source = ROOT / "autotune_model"
    files = {
        str((Path(folder) / name).relative_to(ROOT))
        for folder, _, names in os.walk(source, followlinks=True)
        for name in names
        if not name.endswith(".pyc")
    }
    with zipfile.ZipFile(wheel) as archive:
        assert files - set(archive.namelist()) == set()


def test_the_base_install_tunes_a_recording_beside_a_users_own_packages(scripts, users_folder):
    sweep = ROOT / "benchmarks" / "data" / "h100-repeat.parquet"
    output = run(scripts / "autotune-model", "evaluate", sweep, "--json", **users_folder)
    problems = json.loads(output)["problems"]
    assert problems
    assert all(problem["chosen"] in problem["timed"] for problem in problems if problem["timed"])


def test_the_base_install_names_the_extra_that_warm_up_needs(scripts, users_folder):
    (users_folder["cwd"] / "shapes.csv").write_text("n,k\n64,64\n")
    command = [scripts / "autotune-model", "warmup", "shapes.csv"]
    result = subprocess.run(command, capture_output=True, text=True, **users_folder)
    [line] = result.stderr.splitlines()
    assert result.returncode == 2
    assert "autotune-model[" in line
