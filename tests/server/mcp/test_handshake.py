"""The response to `initialize` that precedes the import of the SDK."""

import json
import subprocess
import sys

import pytest

from colibri.server.mcp.handshake import parse_initialize_request
from tests.support.processes import COLIBRI
from tests.support.wire import (
    make_initialize_request,
    make_notification,
    make_record_call,
    make_request,
    parse_tool_result,
    start_host,
)


def parse_request(message):
    return parse_initialize_request(json.dumps(message).encode())


@pytest.mark.slow
@pytest.mark.parametrize("revision", ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"])
def test_early_response_equals_that_of_the_sdk(sqlite_db, revision):
    request = make_initialize_request(revision)
    with start_host(sqlite_db) as client:
        client.send_request(make_request(9, "ping"))  # so that the SDK answers `initialize`
        assert client.send_request(request) == parse_request(request).make_response()


@pytest.mark.parametrize(
    "message",
    [
        make_initialize_request("2099-01-01"),
        make_request(0, "initialize"),
        make_initialize_request() | {"id": None},
        make_initialize_request() | {"method": "ping"},
        [make_initialize_request()],
    ],
)
def test_other_messages_are_left_to_the_sdk(message):
    assert parse_request(message) is None


def test_input_that_ends_during_the_import_gets_one_response_for_each_request(sqlite_db):
    ready = make_notification("notifications/initialized")
    messages = [
        make_initialize_request(),
        ready,
        make_record_call(0),
        make_request(2, "tools/list"),
    ]
    process = subprocess.run(
        [COLIBRI, "serve", "--db", sqlite_db],
        input="".join(f"{json.dumps(message)}\n" for message in messages).encode(),
        capture_output=True,
        check=True,
    )
    handshake, *others = map(json.loads, process.stdout.splitlines())
    call, listing = sorted(others, key=lambda response: response["id"])
    assert handshake["result"]["serverInfo"]["name"] == "colibri"
    assert parse_tool_result(call)["ok"]
    assert listing["result"]["tools"]


def test_startup_module_does_not_import_the_sdk():
    source = """
import sys, colibri.server.lifecycle, colibri.server.mcp.registry as registry
registry.discover_tools()
print(*sys.modules)
"""
    modules = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    assert not {"mcp", "mcp_types", "pydantic"} & {*modules}
