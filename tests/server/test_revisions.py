"""Behaviour that differs between MCP revisions."""

import json
import time
from contextlib import ExitStack

import httpx2
import pytest

from tests.support.mcp import serve_http
from tests.support.processes import hold_write_lock, run_cli_json
from tests.support.wire import (
    ENVELOPE,
    NEW,
    make_initialize_request,
    make_notification,
    make_record_call,
    make_request,
    parse_tool_result,
    start_host,
)

INITIALIZED = make_notification("notifications/initialized")
BATCH = [make_record_call(1), INITIALIZED, make_request(2, "tools/list"), 7, make_record_call(3)]
LISTEN = make_request(
    9, "subscriptions/listen", notifications={"resourcesListChanged": True}, _meta=ENVELOPE
)
MISSING_URI = "colibri://tasks/absent"


@pytest.fixture
def http(db):
    token = run_cli_json("token", "create", "a1", "--db", db)["token"]
    headers = {"accept": "application/json, text/event-stream", "authorization": f"Bearer {token}"}
    with httpx2.Client(headers=headers, trust_env=False, timeout=30) as client:
        yield client


def check_batch_response(responses):
    by_id = {response["id"]: response for response in responses}
    assert len(responses) == 4
    assert [parse_tool_result(by_id[id])["ok"] for id in (1, 3)] == [True, True]
    assert by_id[2]["result"]["tools"]
    assert by_id[None]["error"]["code"] == -32600


@pytest.mark.slow
def test_stdio_accepts_batches_in_their_revision(db):
    with start_host(db) as host:
        host.initialize("2025-03-26")
        check_batch_response(host.send_request(BATCH))
        host.send([INITIALIZED])
        assert host.send_request([])["error"]["code"] == -32600
        missing = host.send_request(make_request(4, "resources/read", uri=MISSING_URI))
        assert missing["error"]["code"] == -32002


@pytest.mark.slow
@pytest.mark.parametrize("shutdown", ["end of input", "signal"])
def test_stdio_in_the_stateless_revision(db, shutdown):
    with start_host(db) as host:
        request = make_request(1, "resources/read", uri=MISSING_URI, _meta=ENVELOPE)
        assert host.send_request(request)["error"]["code"] == -32602
        assert host.send_request(BATCH)["error"]["code"] == -32600
        assert "acknowledged" in host.send_request(LISTEN)["method"]
        host.process.terminate() if shutdown == "signal" else host.process.stdin.close()
        closing_response = host.receive()
        assert (closing_response["id"], closing_response["result"]["resultType"]) == (9, "complete")


@pytest.mark.slow
def test_http_accepts_batches_in_their_revision(db, http):
    with serve_http(db) as url:
        initialized = http.post(url, json=make_initialize_request("2025-03-26"))
        session = {"mcp-session-id": initialized.headers["mcp-session-id"]}
        assert http.post(url, json=[INITIALIZED], headers=session).status_code == 202
        check_batch_response(http.post(url, json=BATCH, headers=session).json())
        later_revision = session | {"mcp-protocol-version": "2025-06-18"}
        assert http.post(url, json=BATCH, headers=later_revision).status_code == 400
        assert http.post(url, json=BATCH, headers={"mcp-session-id": "0" * 32}).status_code == 404


@pytest.mark.slow
def test_http_disconnection_cancels_a_write_and_shutdown_closes_a_subscription(db, http):
    version = {"mcp-protocol-version": NEW}
    headers = version | {"mcp-method": "tools/call", "mcp-name": "thought_record"}
    with ExitStack() as streams:
        with serve_http(db) as url:
            with hold_write_lock(db):
                with pytest.raises(httpx2.ReadTimeout):
                    http.post(url, json=make_record_call(1, ENVELOPE), headers=headers, timeout=0.3)
                time.sleep(1)  # the commit attempt in progress must time out first
            http.post(url, json=make_record_call(2, ENVELOPE, content="kept"), headers=headers)
            headers = version | {"mcp-method": "subscriptions/listen"}
            stream = streams.enter_context(http.stream("POST", url, json=LISTEN, headers=headers))
            events = (line[5:] for line in stream.iter_lines() if line.startswith("data:"))
            assert "acknowledged" in next(events)
        assert json.loads(list(events)[-1])["result"]["resultType"] == "complete"
    assert run_cli_json("status", "--db", db)["thought_count"] == 1
