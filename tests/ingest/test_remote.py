import os
import socket
import sys

import pytest

import colibri
from colibri.access.principals import Principal
from colibri.api.access import bind_log
from colibri.api.capture import receive_events
from colibri.ingest.remote_sink import parse_server_url
from colibri.store import spool
from colibri.store.location import locate_store
from tests.support.hooks import (
    API_KEY,
    make_call_payload,
    make_payload,
    read_all_bytes,
    read_sessions_and_actions,
    run_hook,
)
from tests.support.mcp import serve_http
from tests.support.processes import run_cli, run_cli_json


@pytest.mark.slow
def test_hooks_and_proxy_record_remotely_and_spool_during_outage(db, tmp_path):
    server_db = tmp_path / "team/trail.db"
    with colibri.open_log_sync(server_db):
        token = run_cli_json("token", "create", "ada", "--db", server_db)["token"]
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        env = {**os.environ, "COLIBRI_URL": f"http://{address}/mcp", "COLIBRI_TOKEN": token}
        run_hook(db, make_call_payload("PreToolUse", "early", input={"key": API_KEY}), env=env)
        assert "Cannot reach" in run_cli("doctor", "--db", db, env=env, expect=2).stdout
    assert token.encode() not in read_all_bytes(tmp_path)
    with serve_http(server_db, address=address):
        assert '"s1"' in run_hook(db, make_payload("SessionStart"), env=env).stdout
        rejected = run_hook(
            db,
            make_call_payload("PreToolUse", "refused"),
            env={**env, "COLIBRI_TOKEN": token[:-1]},
            expect=1,
        )
        assert "unknown, expired or revoked" in rejected.stderr
        run_hook(db, make_payload("Stop"), env=env)
        assert "--all" in run_cli("doctor", "--db", db, env=env, expect=2).stdout
        run_cli("doctor", "--db", db, "--flush", "--all", env=env)
        run_hook(db, make_payload("SessionEnd"), env=env)
        child = "import os, sys; sys.stdin.read(); sys.exit('COLIBRI_TOKEN' in os.environ)"
        request = '{"id": 1, "method": "tools/call", "params": {"name": "add"}}\n'
        run_cli("proxy", "--db", db, "--", sys.executable, "-c", child, input=request, env=env)
    actions, sessions = read_sessions_and_actions(server_db)
    assert [a["tool"] for a in actions] == [
        *("Bash", "SessionStart", "Stop", "Bash", "SessionEnd"),
        *("SessionStart", "add", "SessionEnd"),
    ]
    assert {a["agent_id"] for a in actions} == {"ada"}
    assert [session.sealed for session in sessions.values()] == [True, True]
    assert not db.exists()
    assert not spool.list_files(locate_store(db))
    assert API_KEY.encode() not in read_all_bytes(tmp_path)


@pytest.mark.slow
def test_doctor_checks_and_flushes_to_the_installed_server(db, tmp_path):
    server_db = tmp_path / "team/trail.db"
    token = run_cli_json("token", "create", "ada", "--db", server_db)["token"]
    env = {**os.environ, "COLIBRI_TOKEN": token}
    with serve_http(server_db) as url:
        run_cli("install", "claude-code", "--db", db, "--url", url)
        rejected = run_hook(
            db,
            make_payload("Stop"),
            env={**env, "COLIBRI_URL": url, "COLIBRI_TOKEN": token[:-1]},
            expect=1,
        )
        assert "unknown, expired or revoked" in rejected.stderr
        assert "claude-code: ok" in run_cli("doctor", "--flush", "--all", env=env).stdout
        run_cli("token", "revoke", "ada", "--db", server_db)
        assert "server: problem" in run_cli("doctor", env=env, expect=2).stdout
    assert len(read_sessions_and_actions(server_db)[0]) == 1
    assert not db.exists()


async def test_server_masks_events_and_rejects_only_the_invalid_one(log):
    event = '{"key": "%s", "session_id": "s", "intent": "i", "tool": "t", %s}'
    valid, invalid = event % ("1", f'"input": "{API_KEY}"'), event % ("2", '"status": "odd"')
    bound = bind_log(log, Principal("ada", "agent"))
    response = await receive_events(bound, f'{{"events": [{invalid}, {valid}, {valid}]}}'.encode())
    assert "status" in response.outcomes[0].rejection_reason
    assert response.outcomes[1].id == response.outcomes[2].id
    (record,) = (await log.list_records(kind="action")).records
    assert API_KEY not in record.content
    forged = event % ("3", '"agent_id": "eve"')
    (result,) = (await receive_events(bound, f'{{"events": [{forged}]}}'.encode())).outcomes
    assert (await log.get_record(result.id)).agent_id == "ada/eve"
    with pytest.raises(colibri.InvalidParams):
        await receive_events(bound, b"[")


@pytest.mark.parametrize(
    "url", ["http://team.example", "team:8750", "https://a:b@team", "http://["]
)
def test_malformed_or_plaintext_url_is_rejected(url):
    with pytest.raises(colibri.InvalidParams, match="https"):
        parse_server_url(url)
