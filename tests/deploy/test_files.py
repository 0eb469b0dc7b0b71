"""The files in deploy/ pass their own validators, and name only what exists."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tomllib

import pytest

from colibri.cli.server import run_server
from tests.support.processes import COLIBRI, ROOT
from tests.support.stores import require_program
from tests.support.tls import write_certificate

DEPLOY = ROOT / "deploy"


def run_validator(program, *arguments, **options):
    path = require_program(shutil.which(program), program)
    return subprocess.run([path, *arguments], capture_output=True, text=True, **options)


def parse_serve_command(arguments, tmp_path):
    write_certificate(tmp_path)
    assert arguments[0] == "serve"
    arguments = [a.replace("/etc/colibri/tls", str(tmp_path)) for a in arguments[1:]]
    return run_server.make_context("serve", arguments).params


def test_alert_rules_pass_their_rule_tests():
    tests = ROOT / "tests/deploy/alerts_test.yml"
    result = run_validator("promtool", "test", "rules", tests)
    assert result.returncode == 0, result.stdout + result.stderr
    alerts = re.findall(r"alert: (\w+)", (DEPLOY / "colibri-alerts.yml").read_text())
    assert set(alerts) == set(re.findall(r'alertname="(\w+)"', tests.read_text()))


def test_prometheus_configuration_is_valid(tmp_path):
    shutil.copytree(DEPLOY, tmp_path, dirs_exist_ok=True)
    (tmp_path / "colibri.token").write_text("colibri_secret\n")
    result = run_validator("promtool", "check", "config", tmp_path / "prometheus.yml")
    assert result.returncode == 0, result.stdout + result.stderr


def test_systemd_unit_is_valid(tmp_path):
    text = (DEPLOY / "colibri.service").read_text()
    (unit := tmp_path / "colibri.service").write_text(
        text.replace("/opt/colibri/bin/colibri", str(COLIBRI))
    )
    result = run_validator("systemd-analyze", "verify", "--recursive-errors=no", unit)
    assert (result.returncode, result.stderr) == (0, "")
    command = re.search(r"^ExecStart=(.*)", text.replace("\\\n", ""), re.MULTILINE)[1]
    arguments = shlex.split(command.replace("$COLIBRI_OPTIONS", ""))[1:]
    assert parse_serve_command(arguments, tmp_path)["hosts"] == ("${COLIBRI_HOST}",)


@pytest.mark.slow
def test_compose_file_is_valid(tmp_path):
    command = ["docker-compose", "--file", DEPLOY / "compose.yaml", "config"]
    result = run_validator(*command, env=os.environ | {"COLIBRI_HOST": "trail.test"})
    assert result.returncode == 0, result.stderr
    arguments = re.findall(r"^ +- (serve|--\S+)$", result.stdout, re.MULTILINE)
    assert parse_serve_command(arguments, tmp_path)["hosts"] == ("trail.test",)
    assert "Set COLIBRI_HOST" in run_validator(*command).stderr


def test_dockerfile_names_existing_files_extras_and_options(tmp_path):
    text = (DEPLOY / "Dockerfile").read_text()
    sources = " ".join(re.findall(r"^COPY (?!--)(.*) \S+$", text, re.MULTILINE)).split()
    assert [source for source in sources if not (ROOT / source).exists()] == []
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    assert {*wheel["packages"], *wheel["force-include"]} <= set(sources)
    extras = re.search(r"'\.\[(.*)\]'", text)[1].split(",")
    assert set(extras) <= set(project["project"]["optional-dependencies"])
    command = json.loads(re.search(r"^CMD (.*)", text, re.MULTILINE)[1])
    assert parse_serve_command(command, tmp_path)["address"] == "0.0.0.0:8750"
