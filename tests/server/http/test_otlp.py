"""The OTLP/HTTP routes: encodings, status codes, partial success, backpressure and sealing."""

import asyncio
import gzip
import json
import socket
from types import SimpleNamespace

import httpx2
import pytest
from google.protobuf.wrappers_pb2 import StringValue
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from starlette.requests import Request

from colibri import open_log_sync
from colibri.api.otlp import MAX_BODY_BYTES, MAX_PENDING_REQUESTS, OtlpReceiver
from colibri.api.results import Principal
from colibri.core.errors import Busy
from colibri.server.http import otlp
from colibri.server.http.middleware import HttpError
from colibri.server.mcp.context import PRINCIPAL_KEY
from tests.support.mcp import serve_http
from tests.support.otlp import (
    encode_logs,
    encode_protobuf,
    encode_spans,
    list_spans,
    make_chat,
    make_log,
    make_span,
    make_tool,
    make_trace_id,
    read_fixture,
)
from tests.support.processes import run_cli_json
from tests.support.waiting import wait_until

JSON, PROTOBUF = "application/json", "application/x-protobuf"


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    db = tmp_path_factory.mktemp("otlp") / "trail.db"
    token = run_cli_json("token", "create", "svc", "--db", db)["token"]
    auditor = run_cli_json("token", "create", "auditor", "--read-only", "--db", db)["token"]
    with (
        serve_http(db, "--otlp-idle", "1s") as url,
        httpx2.Client(base_url=url.removesuffix("/mcp"), trust_env=False, timeout=60) as http,
        open_log_sync(db, read_only=True) as log,
    ):
        yield SimpleNamespace(http=http, log=log, token=token, auditor=auditor)


def post_body(team, body, media_type=JSON, path="/v1/traces", token=None, encoding=None):
    headers = {"authorization": f"Bearer {token or team.token}", "content-type": media_type}
    headers |= {"content-encoding": encoding} if encoding else {}
    return team.http.post(path, content=body, headers=headers)


def list_records(team, trace=None):
    filters = {"session_id": make_trace_id(trace)} if trace else {}
    return team.log.list_records(kind="all", limit=1000, **filters).records


def read_status_message(response):
    """Return the `message` of the google.rpc.Status in `response`, which is its field 2."""
    if response.headers["content-type"] == JSON:
        return response.json()["message"]
    assert response.content[0] == 2 << 3 | 2
    return StringValue.FromString(b"\x0a" + response.content[1:]).value


@pytest.mark.parametrize("signal", ["traces", "logs"])
def test_gzipped_protobuf_is_stored_under_the_token(team, signal):
    body = gzip.compress(read_fixture("openai-agents.genai", signal))
    response = post_body(team, body, PROTOBUF, f"/v1/{signal}", encoding="gzip")
    assert (response.status_code, response.content) == (200, b"")
    assert response.headers["content-type"] == PROTOBUF
    assert len(team.log.list_records(agent_id="svc", type="model_call").records) >= 5


def test_json_follows_the_specification(team):
    span = make_tool(1, trace=0xAB, unknown={"a": 1}, status=None, events=None)
    span |= {"traceId": span["traceId"].upper(), "endTimeUnixNano": int(span["endTimeUnixNano"])}
    span["name"] = "lone \ud83d"
    response = post_body(team, encode_spans(span), f"{JSON}; charset=utf-8")
    assert (response.status_code, response.json()) == (200, {})
    assert [record.duration_ms for record in list_records(team, 0xAB)] == [500]


@pytest.mark.parametrize(("body", "media_type"), [(b"{}", JSON), (b"", PROTOBUF)])
def test_an_empty_request_succeeds(team, body, media_type):
    assert post_body(team, body, media_type).status_code == 200


def test_one_bad_json_item_fails_alone(team):
    invalid = [{"traceId": "zz" * 16}, {"spanId": "0" * 16}, {"attributes": 5}, {"kind": []}]
    spans = [make_tool(2, trace=2) | fields for fields in invalid]
    response = post_body(team, encode_spans(*spans, 7, make_tool(1, trace=2)))
    assert response.json()["partialSuccess"]["rejectedSpans"] == "5"
    assert "traceId" in response.json()["partialSuccess"]["errorMessage"]
    assert len(list_records(team, 2)) == 1
    response = post_body(team, encode_logs(make_log("x") | {"spanId": "1"}), path="/v1/logs")
    assert response.json()["partialSuccess"]["rejectedLogRecords"] == "1"


def test_one_bad_protobuf_span_fails_alone(team):
    spans = list_spans(read_fixture("pydantic-ai.genai"))[:2]
    spans[0].trace_id, spans[1].trace_id = b"short", bytes.fromhex(make_trace_id(3))
    response = post_body(team, encode_protobuf(spans), PROTOBUF)
    partial_success = ExportTraceServiceResponse.FromString(response.content).partial_success
    assert (response.status_code, partial_success.rejected_spans) == (200, 1)
    assert "traceId" in partial_success.error_message
    assert "look_up_order" in [record.tool for record in list_records(team, 3)]


VALID_BODY = encode_spans(make_chat(1, ["rejected"], trace=4))
BAD_REQUESTS = {
    "truncated JSON": (400, "JSON", VALID_BODY[:-2], JSON, None),
    "JSON array": (400, "JSON", b"[]", JSON, None),
    "deep JSON": (400, "JSON", b'{"a":' + b"[" * 100_000, JSON, None),
    "other signal": (400, "/v1/logs", encode_logs(make_log("x")), JSON, None),
    "JSON as protobuf": (400, "protobuf", VALID_BODY, PROTOBUF, None),
    "not gzip": (400, "gzip", VALID_BODY, JSON, "gzip"),
    "truncated gzip": (400, "gzip", gzip.compress(VALID_BODY)[:-6], JSON, "gzip"),
    "gzip bomb": (413, "64 MiB", gzip.compress(b" " * 2**20) * 1000, PROTOBUF, "gzip"),
    "too many items": (413, "100,000", encode_spans(*[{}] * 100_001), JSON, None),
    "media type": (415, "Content-Type", VALID_BODY, "text/plain", None),
    "encoding": (415, "Content-Encoding", VALID_BODY, JSON, "br"),
}


@pytest.mark.parametrize("name", BAD_REQUESTS)
def test_a_bad_request_stores_nothing(team, name):
    status, expected_text, body, media_type, encoding = BAD_REQUESTS[name]
    record_count = len(list_records(team))
    response = post_body(team, body, media_type, encoding=encoding)
    assert response.status_code == status
    assert expected_text in read_status_message(response)
    assert len(list_records(team)) == record_count


def test_an_oversized_body_is_rejected_before_it_is_sent(team):
    head = (
        f"POST /v1/traces HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {team.token}\r\n"
        f"content-type: {PROTOBUF}\r\ncontent-length: {MAX_BODY_BYTES + 1}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", team.http.base_url.port), timeout=20) as client:
        client.sendall(head.encode())
        assert client.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize("path", ["/v1/traces", "/v1/logs"])
def test_only_a_writing_token_may_export(team, path):
    response = post_body(team, b"", PROTOBUF, path, token="unknown")
    assert response.status_code == 401
    assert "token" in read_status_message(response)
    assert post_body(team, b"{}", path=path, token=team.auditor).status_code == 403


def test_metrics_count_the_items(team):
    post_body(team, encode_spans(make_span(1, {"http.route": "/"})))
    response = team.http.get("/metrics", headers={"authorization": f"Bearer {team.auditor}"})
    assert 'colibri_otlp_items_total{outcome="ignored",signal="traces"} 1.0' in response.text


def test_the_server_seals_an_idle_trace(team):
    post_body(team, encode_spans(make_tool(1, trace=5)))
    wait_until(lambda: team.log.get_session(make_trace_id(5)).sealed)


def make_request(body):
    async def receive_message():
        return {"type": "http.request", "body": body}

    scope = {"type": "http", "path": "/v1/traces", "headers": [(b"content-type", JSON.encode())]}
    return Request({**scope, PRINCIPAL_KEY: Principal("svc", "agent")}, receive_message)


async def test_an_overloaded_server_asks_for_a_retry(log):
    endpoint = otlp.OtlpEndpoint(OtlpReceiver(log), 30)
    bodies = [encode_spans(make_tool(n + 1)) for n in range(MAX_PENDING_REQUESTS + 1)]
    requests = [endpoint.receive_export(make_request(body)) for body in bodies]
    *accepted, error = await asyncio.gather(*requests, return_exceptions=True)
    assert {response.status_code for response in accepted} == {200}
    assert isinstance(error.error, Busy)
    assert (error.response.status_code, error.headers) == (503, {"retry-after": "1"})
    assert (await endpoint.receive_export(make_request(bodies[-1]))).status_code == 200


async def test_a_large_body_does_not_block_the_event_loop(log, unblocked):
    endpoint = otlp.OtlpEndpoint(OtlpReceiver(log), 30)
    body = encode_spans(make_chat(1, ["word " * 2_000_000]))
    assert (await endpoint.receive_export(make_request(body))).status_code == 200
    (prompt,) = (await log.list_records(type="prompt")).records
    assert "characters cut" in json.loads(prompt.content)["input"]["prompt"]


async def test_without_the_extra_the_error_names_it(log, monkeypatch):
    monkeypatch.setattr("colibri.api.otlp.find_spec", lambda name: None)
    with pytest.raises(HttpError) as raised:
        await otlp.OtlpEndpoint(OtlpReceiver(log), 30).receive_export(make_request(b"{}"))
    assert raised.value.response.status_code == 501
    assert "colibri-trail[otel]" in str(raised.value.error)
