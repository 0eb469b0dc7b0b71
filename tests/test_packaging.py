"""The distribution, installed as users install it and run from another directory."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from tests.support.processes import ROOT
from tests.support.stores import require_program

PIP = ("-m", "pip", "--quiet", "--disable-pip-version-check", "--no-cache-dir")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")


def run_command(*command, **options):
    done = subprocess.run(command, capture_output=True, encoding="utf-8", **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    """A Git repository of the project as it is now, less what .gitignore leaves out."""
    git, directory = require_program(shutil.which("git"), "Git"), tmp_path / "checkout"
    for name in ("colibri", "migrations"):
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in filter(Path.is_file, ROOT.iterdir()):
        if path.name != ".git":
            shutil.copy(path, directory)
    run_command(git, "init", cwd=directory)
    run_command(git, "add", ".", cwd=directory)
    run_command(
        git, "-c", "user.name=t", "-c", "user.email=t@example.org", "commit", "-m.", cwd=directory
    )
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_finds_its_migrations_and_templates(source, checkout, tmp_path):
    requirement = f"git+{checkout.as_uri()}"
    if source == "wheel":  # by way of the source archive, as a release is built
        run_command(
            sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path / "dist", checkout
        )
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    prefix = tmp_path / "environment"
    venv.create(prefix, symlinks=sys.platform != "win32")
    paths = sysconfig.get_paths("venv", {"base": prefix, "platbase": prefix})
    python = shutil.which("python", path=paths["scripts"])
    # The dependencies are borrowed. A directory named this way brings no editable install with it.
    Path(paths["purelib"], "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run_command(
        python, *PIP, "install", *OFFLINE, "--ignore-installed", "--no-compile", requirement
    )
    checkout.rename(tmp_path / "gone")

    (working_directory := tmp_path / "elsewhere").mkdir()
    options = {
        "cwd": working_directory,
        "env": {**os.environ, "COLIBRI_DB": "trail.db", "PYTHONPATH": ""},
    }
    colibri = shutil.which("colibri", path=paths["scripts"])
    module_path = run_command(python, "-c", "import colibri; print(colibri.__file__)", **options)
    assert Path(module_path.strip()).is_relative_to(prefix)
    run_command(colibri, "record", "--type=plan", "--task=t1", "--agent=a1", "installed", **options)
    assert json.loads(run_command(colibri, "verify", "--json", **options))["record_count"] == 1
    run_command(colibri, "report", "--task", "t1", "-o", "report.html", **options)
    assert "installed" in (working_directory / "report.html").read_text(encoding="utf-8")
    assert list_files(ROOT / "colibri") <= list_files(Path(paths["purelib"], "colibri"))


def list_files(directory):
    paths = (path for path in directory.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(directory) for path in paths if path.is_file()}


@pytest.mark.slow
def test_every_import_is_a_declared_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if name != "dev"]
    declared = {
        normalize_name(re.match(r"[\w.-]+", line)[0])
        for lines in (project["dependencies"], *extras)
        for line in lines
    }
    imported = set()
    for path in (ROOT / "colibri").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    providers = packages_distributions()
    outside = imported - sys.stdlib_module_names - {"colibri"}
    assert "click" in outside
    assert not {
        m for m in outside if declared.isdisjoint(map(normalize_name, providers.get(m, [m])))
    }


def normalize_name(name):
    return re.sub(r"[-_.]+", "-", name).lower()
