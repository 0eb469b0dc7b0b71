"""Hooks whose payloads a running server records."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from colibri.ingest import hook_listener, hook_socket
from colibri.ingest.exclusions import write_exclusions
from colibri.ingest.hook_listener import HookListener
from tests.support.hooks import (
    API_KEY,
    capture_payloads,
    make_call_payload,
    make_payload,
    read_sessions_and_actions,
)
from tests.support.processes import COLIBRI
from tests.support.waiting import wait_until
from tests.support.wire import make_request, start_host

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs Unix sockets")

CALL = make_call_payload("PreToolUse")


@pytest.fixture(autouse=True)
def temporary_directory(monkeypatch):
    with tempfile.TemporaryDirectory() as directory:  # `tmp_path` is too long for a socket
        monkeypatch.setenv("TMPDIR", directory)
        yield


@pytest.fixture
def listener(db):
    with closing(HookListener(str(db))) as listener:
        listener.start_listening()
        yield listener


def get_socket_path(db):
    return hook_socket.get_socket_path(hook_socket.get_configuration(str(db), None))


def run_traced_hook(db, payload, *arguments, cwd=None, **variables):
    """Return whether a server recorded `payload`, and the hook's status, output and messages."""
    process = subprocess.run(
        [sys.executable, "-X", "importtime", COLIBRI, "hook", "--db", db, *arguments],
        input=payload,
        capture_output=True,
        text=True,
        cwd=cwd,
        env={**os.environ, **variables},
    )
    messages = [line for line in process.stderr.splitlines() if not line.startswith("import time")]
    is_served = "msgspec" not in process.stderr
    return is_served, (process.returncode, process.stdout, messages)


def count_actions(db):
    return len(read_sessions_and_actions(db)[0])


def test_server_masks_and_signs_the_payload_with_the_options_of_the_hook(db, listener):
    payload = make_call_payload("PreToolUse", input={"command": f"echo {API_KEY}"})
    assert run_traced_hook(db, payload, "--agent", "reviewer") == (True, (0, "", []))
    (action,), _ = read_sessions_and_actions(db)
    assert (action["agent_id"], action["input"]) == ("reviewer", {"command": "echo [masked]"})


@pytest.mark.parametrize(
    ("payload", "arguments"),
    [("not JSON", ()), (CALL, ("--host", "unknown")), (CALL, ("--host", "gemini", "--unknown"))],
)
def test_both_paths_have_the_same_output(db, listener, payload, arguments):
    is_served, served_result = run_traced_hook(db, payload, *arguments)
    listener.close()
    assert is_served
    assert served_result[0] == 1
    assert run_traced_hook(db, payload, *arguments) == (False, served_result)


def test_both_paths_report_a_missing_signing_key(sqlite_db):
    capture_payloads(sqlite_db, CALL)
    Path(f"{sqlite_db}.anchor").rename(f"{sqlite_db}.moved")
    _, expected = run_traced_hook(sqlite_db, make_call_payload("PreToolUse", "c2"))
    with closing(HookListener(str(sqlite_db))) as listener:
        listener.start_listening()
        assert run_traced_hook(sqlite_db, make_call_payload("PreToolUse", "c3")) == (True, expected)
    assert expected[0] == 1


def test_exclusion_added_after_the_start_applies(db, listener):
    capture_payloads(db, make_call_payload("PreToolUse", "c0"))
    write_exclusions(["/repo"])
    assert run_traced_hook(db, CALL) == (True, (0, "", []))
    assert count_actions(db) == 1


def test_hook_with_another_home_applies_its_own_exclusions(db, listener, tmp_path):
    write_exclusions(["/repo"])
    assert run_traced_hook(db, CALL, HOME=str(tmp_path)) == (False, (0, "", []))
    assert count_actions(db) == 1


@pytest.mark.parametrize(
    "payload", [make_payload("Stop"), make_call_payload("PreToolUse", transcript_path="t.jsonl")]
)
def test_payload_that_depends_on_the_process_is_recorded_by_the_hook(db, listener, payload):
    assert run_traced_hook(db, payload) == (False, (0, "", []))
    assert count_actions(db) == 1


def test_relative_db_is_resolved_in_the_working_directory_of_the_hook(sqlite_db, tmp_path):
    (other := tmp_path / "other").mkdir()
    with closing(HookListener(str(sqlite_db))) as listener:
        listener.start_listening()
        assert run_traced_hook(sqlite_db.name, CALL, cwd=tmp_path)[0]
        assert not run_traced_hook(sqlite_db.name, CALL, cwd=other)[0]
    assert count_actions(other / sqlite_db.name) == 1


def test_server_of_another_version_declines(db, listener, monkeypatch):
    monkeypatch.setattr(hook_socket, "__version__", "0.0.0")
    assert run_traced_hook(db, CALL) == (False, (0, "", []))
    assert count_actions(db) == 1


@pytest.mark.parametrize(
    "payload", [CALL, make_payload("Notification"), make_call_payload("PreToolUse", id=None)]
)
def test_lost_response_does_not_duplicate_the_record(db, listener, monkeypatch, payload):
    sent_responses = []
    monkeypatch.setattr(hook_socket, "send_fields", lambda _, fields: sent_responses.append(fields))
    assert run_traced_hook(db, payload) == (False, (0, "", []))
    assert len(sent_responses) == 1
    assert count_actions(db) == 1


def test_equal_payloads_without_an_id_are_distinct_records(db, listener):
    for _ in range(2):
        assert run_traced_hook(db, make_payload("Notification"))[0]
    assert count_actions(db) == 2


def test_truncated_request_is_not_recorded(db, listener):
    capture_payloads(db, CALL)
    fields = [hook_socket.get_configuration(str(db), None), b"id", b"", b""]
    data = make_call_payload("PreToolUse", "c2").encode()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(get_socket_path(db))
        hook_socket.send_fields(connection, fields)
        connection.sendall((len(data) + 1).to_bytes(4) + data)
        connection.shutdown(socket.SHUT_WR)
        with connection.makefile("rb") as stream:
            assert stream.read() == hook_socket.READY
    assert count_actions(db) == 1


def test_socket_in_a_directory_that_others_can_access_is_not_used(db, listener):
    os.chmod(os.path.dirname(get_socket_path(db)), 0o755)
    assert run_traced_hook(db, CALL) == (False, (0, "", []))


def test_older_server_takes_the_socket_back(sqlite_db, monkeypatch):
    monkeypatch.setattr(hook_listener, "_POLL_INTERVAL_SECONDS", 0.02)
    with closing(HookListener(str(sqlite_db))) as older:
        older.start_listening()
        with closing(HookListener(str(sqlite_db))) as newer:
            newer.start_listening()
        wait_until(lambda: hook_socket.send_payload(CALL.encode(), {"--db": str(sqlite_db)}, "id"))
    assert count_actions(sqlite_db) == 1


@pytest.mark.slow
def test_hook_records_once_while_the_server_runs_stops_and_dies(db):
    def run_call(id):
        is_served, result = run_traced_hook(db, make_call_payload("PreToolUse", id))
        assert result == (0, "", [])
        return is_served

    with start_host(db) as client:
        client.initialize()
        client.send_request(make_request(1, "tools/list"))
        assert run_call("running")
        client.process.send_signal(signal.SIGSTOP)
        assert not run_call("stopped")
        client.process.send_signal(signal.SIGCONT)
        assert run_call("resumed")
        client.process.kill()
        client.process.wait()
        assert not run_call("killed")
    call_ids = [action["call_id"] for action in read_sessions_and_actions(db)[0]]
    assert call_ids == ["running", "stopped", "resumed", "killed"]
