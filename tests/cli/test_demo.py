import os
import re
import subprocess
import sys
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.support.processes import COLIBRI, ROOT, run_cli, run_cli_json


def normalize_output(text):
    """Remove what differs between runs: the project's path, times, list prices and each `seq`."""
    text = re.sub(r"(?m)^\d+  |(seq |#)\d+|\d+ events", "", text)
    text = re.sub(r"\S*[/\\]shop\b[/\\]?|\$\d+\.\d+", "", text)
    return " ".join(re.sub(r"\d{4}-\d\d-\d\d|\d\d:\d\d(:\d\d)?", "", text).split())


@pytest.mark.slow
def test_demo_prints_what_the_readme_shows_and_detects_both_tampered_copies(tmp_path):
    user_env = {"COLIBRI_DB": str(tmp_path / "own.db"), "COLIBRI_ANCHOR_DIR": str(tmp_path / "own")}
    output_directory = tmp_path / "kept"
    result = run_cli("demo", "--keep", output_directory, env={**os.environ, **user_env})
    assert result.stderr == ""
    assert re.findall(r"^(Valid|INVALID)", result.stdout, re.MULTILINE) == [
        "Valid",
        *["INVALID"] * 2,
    ]
    assert list(tmp_path.iterdir()) == [output_directory]
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    examples = re.search("```console\n(.*?)```", readme, re.DOTALL)[1].split("\n\n# ")
    assert len(examples) == 5
    for example in examples:
        assert normalize_output(example) in normalize_output(result.stdout)
    assert run_cli_json("verify", "--db", output_directory / "store/trail.db")["valid"]
    report = run_cli_json("verify", "--db", output_directory / "rewritten/trail.db", expect=1)
    assert report["first_broken_at"] in result.stdout
    assert "not empty" in run_cli("demo", "--keep", output_directory, expect=2).stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_demo_serves_viewer_and_removes_temporary_files(tmp_path):
    env = {**os.environ, "TMPDIR": str(tmp_path), "BROWSER": "true"}
    with subprocess.Popen(
        [COLIBRI, "demo", "--view"], stdout=subprocess.PIPE, text=True, env=env
    ) as child:
        try:
            url = next(line for line in child.stdout if line.startswith("http://127.0.0.1:"))
            with build_opener(ProxyHandler({})).open(url.strip()) as page:
                assert b"Fix the flaky upload test." in page.read()
            assert list(tmp_path.iterdir())
        finally:
            child.terminate()
    assert child.returncode == 0
    assert not list(tmp_path.iterdir())
