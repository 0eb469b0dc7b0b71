"""The HTTP server: authentication, request validation, client timeouts, health and metrics."""

import asyncio
import json
import socket
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from colibri.api.tokens import create_token, revoke_tokens
from colibri.server.mcp.registry import discover_tools
from colibri.store.location import locate_store
from colibri.store.tokens import TokenFile
from tests.support.mcp import connect_http, serve_http
from tests.support.processes import run_cli, run_cli_json
from tests.support.waiting import wait_until_async
from tests.support.wire import (
    ENVELOPE,
    NEW,
    THOUGHT,
    make_initialize_request,
    make_notification,
    make_record_call,
    make_request,
    parse_tool_result,
)

JSON_HEADERS = {"accept": "application/json, text/event-stream", "content-type": "application/json"}
RECORD_HEADERS = {
    "mcp-protocol-version": NEW,
    "mcp-method": "tools/call",
    "mcp-name": "thought_record",
}


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    db = tmp_path_factory.mktemp("team") / "trail.db"
    token = create_token(db, "a1").secret
    monitor_token = create_token(db, "prometheus", role="monitor").secret
    options = ["--allow-host", "Trail.example:443", "--allow-origin", "https://app.example/"]
    with (
        serve_http(db, *options, "--client-timeout", 2) as url,
        httpx2.Client(
            base_url=url.removesuffix("/mcp"), headers=JSON_HEADERS, trust_env=False
        ) as http,
    ):
        yield SimpleNamespace(db=db, url=url, token=token, monitor_token=monitor_token, http=http)


def make_auth_header(token):
    return {"authorization": f"Bearer {token}"}


def post_thought(team, token=None, headers=(), **fields):
    """POST one `thought_record` call with the stateless protocol version."""
    headers = RECORD_HEADERS | make_auth_header(token or team.token) | dict(headers)
    body = json.dumps(make_record_call(1, ENVELOPE, **fields))
    return team.http.post("/mcp", content=body, headers=headers)


def connect_socket(team):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(30)
    client.connect(("127.0.0.1", urlsplit(team.url).port))
    return client


def encode_request_head(team, length, headers=RECORD_HEADERS):
    fields = (
        {"host": "localhost", "content-length": length}
        | JSON_HEADERS
        | make_auth_header(team.token)
        | headers
    )
    lines = ["POST /mcp HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items()), "", ""]
    return "\r\n".join(lines).encode()


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_token_determines_the_author_of_every_write(team, mode):
    thought = {"type": "plan", "task_id": f"identity-{mode}", "content": "mine"}
    async with connect_http(team.url, team.token, mode=mode) as agent:
        session = await agent.call("audit_session_start", intent="work", task_id=thought["task_id"])
        action = {"session_id": session["session_id"], "tool": "Bash"}
        calls = {
            "thought_record": lambda **author: thought | author,
            "thought_record_batch": lambda **author: {
                "thoughts": json.dumps([thought, thought | author])
            },
            "action_record": lambda **author: action | author,
        }
        tools = {t.name: t.input_schema for t in (await agent.client.list_tools()).tools}
        assert set(calls) == {
            t.name for t in discover_tools() if t.writes and "agent_id" in json.dumps(tools[t.name])
        }
        assert "agent_id" not in tools["thought_record"]["required"]
        for name, arguments in calls.items():
            for other in ("a2", "A1", "a10/x", 1):
                await agent.call_expecting_error(name, "ERR_FORBIDDEN", **arguments(agent_id=other))
            await agent.call(name, **arguments())
            await agent.call(name, **arguments(agent_id="a1"))
        records = await agent.collect_pages(
            "thought_record_list", "records", task_id=thought["task_id"], kind="all"
        )
        assert [record["agent_id"] for record in records] == ["a1"] * 8
        assert await agent.call("thought_record_list", agent_id="a2") == {"records": []}

        progress = []

        async def on_progress(*update):
            progress.append(update)

        report = await agent.call_raw("audit_verify_chain", {}, progress_callback=on_progress)
        assert report["data"]["valid"]
        assert progress


async def test_read_only_token_cannot_write(team):
    token = run_cli_json("token", "create", "auditor", "--read-only", "--db", team.db)["token"]
    async with connect_http(team.url, token) as agent:
        assert all(t.annotations.read_only_hint for t in (await agent.client.list_tools()).tools)
        for tool in discover_tools():
            if tool.writes:
                await agent.call_expecting_error(tool.name, "ERR_FORBIDDEN")
        assert (await agent.call("audit_verify_chain"))["valid"]
    assert (
        team.http.post("/capture", json={"events": []}, headers=make_auth_header(token)).status_code
        == 403
    )


def test_every_route_except_health_requires_a_valid_token(team):
    for path in ("/mcp", "/mcp/", "/capture", "/metrics"):
        for headers in (
            {},
            make_auth_header("colibri_guess"),
            {"authorization": f"Basic {team.token}"},
        ):
            for method in ("GET", "POST", "DELETE"):
                response = team.http.request(method, path, headers=headers)
                assert response.status_code == 401
                assert response.headers["www-authenticate"].startswith("Bearer")
    assert team.http.get("/healthz").json() == {"status": "ok"}
    assert team.http.get("/absent").status_code == 404


def test_revocation_is_immediate_and_closes_open_streams(team):
    token = create_token(team.db, "a1").secret
    listen = make_request(1, "subscriptions/listen", notifications={}, _meta=ENVELOPE)
    headers = make_auth_header(token) | {
        "mcp-protocol-version": NEW,
        "mcp-method": "subscriptions/listen",
    }
    with team.http.stream("POST", "/mcp", json=listen, headers=headers, timeout=10) as stream:
        lines = stream.iter_lines()
        assert any("acknowledged" in line for line in lines)
        assert post_thought(team, token).status_code == 200
        revoke_tokens(team.db, token)
        assert post_thought(team, token).status_code == 401
        assert not any(lines)
    assert post_thought(team).status_code == 200


def test_token_revoked_during_its_request_is_rejected(team):
    token = create_token(team.db, "a1").secret
    body = json.dumps(make_record_call(1, ENVELOPE)).encode()
    with connect_socket(team) as client:
        client.sendall(
            encode_request_head(
                team,
                len(body),
                RECORD_HEADERS | make_auth_header(token) | {"expect": "100-continue"},
            )
        )
        assert client.recv(100).startswith(b"HTTP/1.1 100")
        revoke_tokens(team.db, token)
        client.sendall(body)
        assert client.recv(100).startswith(b"HTTP/1.1 401")


def test_corrupt_token_file_rejects_every_token(team):
    path = TokenFile(locate_store(team.db)).path
    intact = path.read_bytes()
    path.write_bytes(intact[:-9])
    try:
        assert post_thought(team).status_code == 503
    finally:
        path.write_bytes(intact)
    assert post_thought(team).status_code == 200


@pytest.mark.parametrize(
    ("method", "path", "status", "allowed_methods"),
    [
        ("PUT", "/mcp", 405, "DELETE, GET, POST"),
        ("GET", "/capture", 405, "POST"),
        ("DELETE", "/metrics", 405, "GET"),
        ("POST", "/healthz", 405, "GET, HEAD"),
        ("GET", "/mcp//", 404, None),
        ("GET", "/healthz/", 200, None),
        ("GET", "/metrics/", 200, None),
    ],
)
def test_routes_check_path_and_method(team, method, path, status, allowed_methods):
    response = team.http.request(method, path, headers=make_auth_header(team.monitor_token))
    assert (response.status_code, response.headers.get("allow")) == (status, allowed_methods)
    if status != 200:
        assert response.json()["error"]["code"] in ("INVALID_PARAMS", "ERR_NOT_FOUND")


def test_repeated_origin_header_is_rejected(team):
    headers = [("origin", "https://app.example"), ("origin", "https://foreign.example")]
    assert team.http.get("/healthz", headers=headers).status_code == 403


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://foreign.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "https://APP.example"}, 200),
        ({"host": "foreign.example"}, 421),
        ({"host": "localhost.foreign.example"}, 421),
        ({"host": "foreign.example", "origin": "http://foreign.example"}, 421),
        ({"host": "trail.example", "origin": "https://trail.example"}, 200),
        ({"host": "[::1]:80"}, 200),
        ({"content-type": "text/plain"}, 415),
        ({"mcp-name": "task_list"}, 400),
        ({"mcp-protocol-version": "2025-11-25"}, 400),
    ],
)
def test_headers_are_validated(team, headers, status):
    assert post_thought(team, headers=headers).status_code == status


def test_session_is_bound_to_its_token_and_closed_by_delete(team):
    opened = team.http.post(
        "/mcp", json=make_initialize_request(), headers=make_auth_header(team.token)
    )
    session = {"mcp-session-id": opened.headers["mcp-session-id"]}
    own, other = (
        session | make_auth_header(team.token),
        session | make_auth_header(create_token(team.db, "a1").secret),
    )
    team.http.post("/mcp", json=make_notification("notifications/initialized"), headers=own)
    assert parse_tool_result(team.http.post("/mcp", json=make_record_call(1), headers=own).json())[
        "ok"
    ]
    assert team.http.post("/mcp", json=make_record_call(2), headers=other).status_code == 404
    assert team.http.delete("/mcp", headers=own).status_code == 200
    assert team.http.post("/mcp", json=make_record_call(3), headers=own).status_code == 404


def test_invalid_bodies_are_rejected(team):
    assert (
        "surrogate"
        in parse_tool_result(post_thought(team, content="a\ud83d").json())["error"]["message"]
    )
    headers = RECORD_HEADERS | make_auth_header(team.token)
    assert team.http.post("/mcp", content=b"{", headers=headers).status_code == 400
    for path in ("/mcp", "/capture"):
        response = team.http.post(path, content=iter([b" " * 2**20] * 17), headers=headers)
        assert response.status_code == 413
        assert "16 MiB" in response.text
    with connect_socket(team) as client:
        client.sendall(encode_request_head(team, 17 << 20))
        assert client.recv(100).startswith(b"HTTP/1.1 413")
    assert post_thought(team).status_code == 200


@pytest.mark.slow
async def test_stalled_clients_are_disconnected_without_blocking_others(team):
    id = parse_tool_result(post_thought(team, content="x" * 30_000).json())["data"]["id"]
    body = make_request(1, "tools/call", name="thought_get", arguments={"id": id}, _meta=ENVELOPE)
    body = json.dumps(body).encode()
    read_request = (
        encode_request_head(team, len(body), RECORD_HEADERS | {"mcp-name": "thought_get"}) + body
    )

    def stop_reading():
        with connect_socket(team) as client, pytest.raises(ConnectionError):
            while True:
                client.sendall(read_request)

    def stop_sending(partial_request):
        with connect_socket(team) as client:
            client.sendall(partial_request)
            return client.recv(12)

    partial_requests = [b"", b"POST /mcp HTTP/1.1\r\nHo", encode_request_head(team, 100) + b"{"]
    stalled = asyncio.gather(
        asyncio.to_thread(stop_reading),
        *(asyncio.to_thread(stop_sending, s) for s in partial_requests),
    )
    async with connect_http(team.url, team.token) as agent:

        async def record_and_check_done():
            await agent.record_thought()
            return stalled.done()

        await wait_until_async(record_and_check_done, interval=0.2)
        assert await stalled == [None, b"", b"", b"HTTP/1.1 408"]
        await agent.record_thought()


async def test_hook_records_as_the_agent_of_its_token(team, monkeypatch):
    monkeypatch.setenv("COLIBRI_URL", team.url)
    monkeypatch.setenv("COLIBRI_TOKEN", token := create_token(team.db, "laptop").secret)
    payload = {"session_id": "hooked", "hook_event_name": "UserPromptSubmit", "prompt": "go"}
    run_cli("hook", input=json.dumps(payload | {"agent_id": "a subagent"}))
    async with connect_http(team.url, token) as agent:
        (action,) = await agent.collect_pages(
            "thought_record_list", "records", session_id="hooked", kind="all"
        )
    assert action["agent_id"] == "laptop"
    rejected = team.http.post("/capture", content=b"[]", headers=make_auth_header(team.token))
    assert (rejected.status_code, rejected.json()["error"]["code"]) == (400, "INVALID_PARAMS")


async def test_metrics_count_appends_and_tool_calls(team):
    auditor_token = create_token(team.db, "scraper", role="auditor").secret

    def scrape_metrics():
        text = team.http.get("/metrics", headers=make_auth_header(auditor_token)).text
        return {
            (sample.name.removeprefix("colibri_"), *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
        }

    before, name = scrape_metrics(), 'odd "name"\n'
    async with connect_http(team.url, team.token) as agent:
        await agent.call("audit_session_start", intent="measure", session_id=name)
        thoughts = [THOUGHT | {"session_id": name}] * 3
        id = (await agent.call("thought_record_batch", thoughts=thoughts))["records"][0]["id"]
        await agent.call_expecting_error(
            "merkle_proof", "ERR_NOT_FINALIZED", session_id=name, action_id=id
        )
        await agent.call("merkle_finalize", session_id=name)
        await agent.call("merkle_proof", session_id=name, action_id=id)
        await agent.call("merkle_verify", session_id=name, action_id=id)
        await agent.call("merkle_audit", session_id=name)
    after = scrape_metrics()
    expected = {
        ("appends_total",): 5,
        ("group_size_sum",): 5,
        ("commit_seconds_count",): 3,
        ("queue_depth",): 0,
        ("merkle_proof_generation_seconds_count", "3"): 1,
        ("merkle_proofs_generated_total", "success"): 1,
        ("merkle_proofs_generated_total", "error"): 1,
        ("merkle_verification_seconds_count", "valid"): 1,
        ("merkle_verifications_total", "valid"): 1,
        ("merkle_tree_depth", name): 3,
        ("merkle_action_count", name): 3,
        ("merkle_hash_computations_total",): 10,
        ("merkle_audit_actions_total", "FULL"): 3,
    }
    assert {key: after[key] - before.get(key, 0) for key in expected} == expected
    text = team.http.get("/metrics", headers=make_auth_header(team.monitor_token)).text
    assert "colibri_appends_total" in text
    assert "session_id=" not in text
    assert ("projection_lag",) in after
