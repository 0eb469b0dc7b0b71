"""The fault campaign, in its short form."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.processes import ROOT
from tests.support.stores import require_program


def run_python(*args):
    environment = {**os.environ, "PYTHONPATH": f"{ROOT / 'scripts'}{os.pathsep}{ROOT}"}
    return subprocess.run([sys.executable, *args], env=environment, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "part", ["kills", "disks", "power", "tamperings", "sequences", "fuzzing", "soak"]
)
def test_campaign_part_passes(part):
    require_program(
        sys.platform == "linux" and (part not in ("disks", "power") or shutil.which("strace")),
        "Linux, strace",
    )
    done = run_python("-m", "faults", "--short", part)
    assert done.returncode == 0, done.stderr
    assert f"{part}: passed" in done.stdout, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "patch",
    [
        "core.authentication.CommitKey.verify_mac = lambda *args: ()",
        "query.trusted_tree.TrustedTree.find_failures = lambda *args: {}",
        "verify.chunks.check_contents = lambda *args, **options: verify.chunks.ContentCheck()",
        "verify.projections.ScopeComparison.collect_findings = lambda *args: []",
    ],
)
def test_sequences_detect_a_disabled_check(patch):
    require_program(sys.platform == "linux", "Linux")
    imports = "from faults.__main__ import main; from colibri import core, query, verify"
    done = run_python("-c", f"{imports}; {patch}; main()", "--size", "500", "sequences")
    assert "AssertionError" in done.stderr
    assert "in sequence" in done.stderr


@pytest.mark.slow
def test_power_detects_unsynced_commits(tmp_path):
    require_program(sys.platform == "linux" and shutil.which("strace"), "Linux, strace")
    setup_code = (
        "from colibri.store.sqlite.connection import SqliteConnection as C; query = C.query\n"
        "C.query = lambda c, sql, *a, **k: query(c, sql.replace('=FULL', '=OFF'), *a, **k)"
    )
    code = (
        "import pathlib, random, sys, faults.power\n"
        "faults.power.run_campaign(pathlib.Path(sys.argv[1]), random.Random(1), 1000, sys.argv[2])"
    )
    assert "an acknowledged record is lost" in run_python("-c", code, tmp_path, setup_code).stderr
