import asyncio
import json
import os
import signal
import subprocess
import sys

import pytest
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client

from tests.support.hooks import API_KEY, get_steps, read_all_bytes, read_sessions_and_actions
from tests.support.processes import COLIBRI, hold_write_lock, install_npm_packages, run_cli

ECHO_SERVER = "import os, sys\nwhile data := os.read(0, 9999): os.write(1, data)\nsys.exit(7)"


def start_proxy(db, source, *args):
    command = [COLIBRI, "proxy", "--db", db, "--", sys.executable, "-c", source, *args]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def make_request(id, name, **arguments):
    return {"id": id, "method": "tools/call", "params": {"name": name, "arguments": arguments}}


def encode_line(message):
    return json.dumps(message).encode() + b"\n"


def assert_echoed(child, message):
    child.stdin.write(encode_line(message))
    child.stdin.flush()
    assert child.stdout.readline() == encode_line(message)


def test_proxy_relays_bytes_unchanged_and_pairs_calls(db):
    """The server echoes, so the client sends both requests and responses."""
    messages = [
        [make_request(1, "slow", key=API_KEY, text="a\ud83d"), make_request("1", "other")],
        {"id": 1, "method": "roots/list"},
        {"id": "1", "error": {"code": -1}},
        {"id": 1, "result": {"text": "x" * 300_000}},
        make_request(1, "failing"),
        {"id": 1, "result": {"isError": True}},
        make_request(2, "cancelled"),
        {"method": "notifications/cancelled", "params": {"requestId": 2}},
        make_request(3, "endless"),
    ]
    invalid_lines = b'not json\r\n\n\xff\x00{"id": []}\n5\nno newline'
    with start_proxy(db, ECHO_SERVER, "--token", "abc123def456") as child:
        for message in messages:
            assert_echoed(child, message)
        assert child.communicate(invalid_lines)[0] == invalid_lines
    assert child.returncode == 7
    actions, sessions = read_sessions_and_actions(db)
    assert get_steps(actions[1:]) == [
        *[("slow", "started"), ("other", "started"), ("other", "error"), ("slow", "ok")],
        *[("failing", "started"), ("failing", "error")],
        *[("cancelled", "started"), ("cancelled", "interrupted")],
        *[("endless", "started"), ("SessionEnd", "error")],
    ]
    assert actions[1]["call_id"] == actions[4]["call_id"] != actions[5]["call_id"]
    assert actions[-1]["output"] == {"exit_code": 7}
    assert [session.sealed for session in sessions.values()] == [True]
    assert not any(
        secret.encode() in read_all_bytes(db.parent) for secret in (API_KEY, "abc123def456")
    )


def test_call_is_durable_before_server_receives_it(db):
    source = """if True:
        import sys, colibri
        from colibri.store import spool
        from colibri.store.location import locate_store
        with colibri.open_log_sync(sys.argv[1]) as log:
            print("ready", flush=True)
            for _ in sys.stdin:
                files = spool.list_files(locate_store(sys.argv[1]))
                spooled = b"".join(file.read() or b"" for file in files)
                print(b'"tool":"t"' in spooled or bool(log.list_records(tool="t").records))
    """
    with start_proxy(db, source, db) as child:
        assert child.stdout.readline().strip() == b"ready"
        output = child.communicate(encode_line(make_request(1, "t")))[0]
    assert output.strip() == b"True"


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_proxy_tolerates_locked_store_and_seals_on_sigterm(db):
    with start_proxy(db, ECHO_SERVER) as child:
        assert_echoed(child, make_request(1, "before"))
        with hold_write_lock(db):
            assert_echoed(child, make_request(2, "during"))
        child.terminate()
        assert child.wait() == 128 + signal.SIGTERM
    actions, sessions = read_sessions_and_actions(db)
    assert [a["tool"] for a in actions] == ["SessionStart", "before", "during", "SessionEnd"]
    assert [session.sealed for session in sessions.values()] == [True]


def test_proxy_exits_with_server_when_grandchild_holds_pipe(db):
    source = "import subprocess, sys; subprocess.Popen([sys.executable, '-c', 'open(0).read()'])"
    with start_proxy(db, source) as child:
        assert child.wait() == 0


def test_error_names_missing_executable(db):
    assert "'no-such-server'" in run_cli("proxy", "--db", db, "no-such-server", expect=2).stderr


@pytest.fixture(scope="module")
def reference_server():
    directory = install_npm_packages("@modelcontextprotocol/server-everything@2026.8.31")
    return str(directory / "node_modules/.bin/mcp-server-everything")


@pytest.mark.slow
async def test_proxy_records_reference_server_calls(db, reference_server):
    command = StdioServerParameters(
        command=COLIBRI,
        args=["proxy", "--db", str(db), "--", reference_server],
        env=dict(os.environ),
    )
    async with Client(stdio_client(command, errlog=sys.__stderr__), mode="legacy") as client:
        assert "echo" in [tool.name for tool in (await client.list_tools()).tools]
        assert "héllo" in (await client.call_tool("echo", {"message": "héllo"})).content[0].text
        assert (await client.call_tool("echo", {})).is_error
    actions, sessions = await asyncio.to_thread(read_sessions_and_actions, db)
    assert [a["status"] for a in actions if a["tool"] == "echo"] == [
        *("started", "ok", "started", "error")
    ]
    assert "héllo" in actions[2]["output"]["content"][0]["text"]
    assert [session.sealed for session in sessions.values()] == [True]
