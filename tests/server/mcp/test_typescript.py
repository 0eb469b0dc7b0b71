"""The TypeScript SDK's client, and the inspector's lint of the tool schemas."""

import json
import subprocess
from pathlib import Path

import pytest

import colibri
from colibri.api.tokens import create_token
from colibri.server.mcp.registry import discover_tools
from tests.support.mcp import serve_http
from tests.support.processes import COLIBRI, install_npm_packages

PACKAGES = ["@modelcontextprotocol/sdk@1.32.3", "@modelcontextprotocol/inspector@2.19.0"]


@pytest.fixture(scope="module")
def packages():
    return install_npm_packages(*PACKAGES)


def run_node(*arguments):
    process = subprocess.run(
        ["node", *arguments], capture_output=True, encoding="utf-8", timeout=60
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout), process.stderr


def check_client(packages, *arguments):
    results, _ = run_node(Path(__file__).with_name("typescript_client.mjs"), packages, *arguments)
    record = results["recorded"]["data"]
    assert results["tools"] == len(discover_tools())
    assert record["content"] == "é 🐦 \u2028 \0"
    assert record["hash"] == colibri.compute_hash(record)
    assert results["refused"]["error"]["code"] == "INVALID_PARAMS"
    assert results["report"]["data"]["valid"]
    assert results["report"]["data"]["record_count"] == 1
    assert results["uri"] == "colibri://tasks/t1"


@pytest.mark.slow
def test_typescript_client_works_over_stdio(packages, db):
    check_client(packages, "stdio", COLIBRI, db)


@pytest.mark.slow
def test_typescript_client_works_over_http(packages, db):
    token = create_token(db, "a1").secret
    with serve_http(db) as url:
        check_client(packages, "http", url, token)


@pytest.mark.slow
def test_inspector_reports_no_schema_warnings(packages, db):
    inspector = (
        packages / "node_modules/@modelcontextprotocol/inspector/clients/launcher/build/index.js"
    )
    server = [COLIBRI, "serve", "-e", f"COLIBRI_DB={db}"]
    listed, stderr = run_node(inspector, "--cli", *server, "--method", "tools/list", "--strict")
    assert len(listed["tools"]) == len(discover_tools())
    assert "Warning: tool" not in stderr
    assert "Error: tool" not in stderr
