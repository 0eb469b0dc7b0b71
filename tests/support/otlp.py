"""Builders of OTLP bodies, the bodies that real agents exported, and a reader of the result."""

import gzip
import json
from pathlib import Path
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from colibri.api.otlp import OtlpReceiver
from colibri.api.results import Principal

FIXTURES = Path(__file__).parents[1] / "ingest/fixtures/otlp"
"""Saved by `scripts/check-otlp DIRECTORY --fixtures`."""
START_NS = 1_800_000_000 * 10**9


def read_fixture(variant, signal="traces"):
    return gzip.decompress((FIXTURES / f"{variant}.{signal}.pb.gz").read_bytes())


def list_spans(body):
    request = ExportTraceServiceRequest.FromString(body)
    spans = [s for group in request.resource_spans for x in group.scope_spans for s in x.spans]
    return sorted(spans, key=lambda span: span.end_time_unix_nano)


def split_request(body):
    """Return a request for each span of `body`, in the order in which they ended."""
    items = [
        (span.end_time_unix_nano, encode_protobuf([span], scoped.scope))
        for group in ExportTraceServiceRequest.FromString(body).resource_spans
        for scoped in group.scope_spans
        for span in scoped.spans
    ]
    return [request for _, request in sorted(items)]


def encode_protobuf(spans, scope=None):
    groups = [{"scope_spans": [{"spans": spans, "scope": scope}]}]
    return ExportTraceServiceRequest(resource_spans=groups).SerializeToString()


def encode_value(value):
    match value:
        case bool():
            return {"boolValue": value}
        case int():
            return {"intValue": str(value)}
        case float():
            return {"doubleValue": value}
        case list():
            return {"arrayValue": {"values": [*map(encode_value, value)]}}
        case dict():
            return {"kvlistValue": {"values": encode_attributes(value)}}
    return {"stringValue": value}


def encode_attributes(attributes):
    return [{"key": key, "value": encode_value(value)} for key, value in attributes.items()]


def make_trace_id(number):
    return f"{number:032x}"


def make_span_id(number):
    return f"{number:016x}"


def make_span(number, attributes, *, trace=1, parent=None, start=None, **fields):
    """Return a span in JSON form that ends at second `number`, and starts half a second before."""
    return {
        "traceId": make_trace_id(trace),
        "spanId": make_span_id(number),
        "parentSpanId": make_span_id(parent) if parent else "",
        "name": f"span {number}",
        "startTimeUnixNano": str(START_NS + int((start or number - 0.5) * 10**9)),
        "endTimeUnixNano": str(START_NS + number * 10**9),
        "attributes": encode_attributes(attributes),
        **fields,
    }


def make_message(role, *parts):
    parts = [{"type": "text", "content": p} if isinstance(p, str) else p for p in parts]
    return {"role": role, "parts": parts}


def make_chat_attributes(texts=(), reply=None, conversation=None):
    """`texts` alternate between the user and the assistant, unless they are already messages."""
    inputs = [
        make_message(("user", "assistant")[index % 2], text) if isinstance(text, str) else text
        for index, text in enumerate(texts)
    ]
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "gpt-5",
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 10,
        **({"gen_ai.input.messages": json.dumps(inputs)} if inputs else {}),
        **({"gen_ai.output.messages": [make_message("assistant", reply)]} if reply else {}),
        **({"gen_ai.conversation.id": conversation} if conversation else {}),
    }


def make_chat(number, texts=(), reply=None, *, conversation=None, extra=(), **fields):
    return make_span(
        number, make_chat_attributes(texts, reply, conversation) | dict(extra), **fields
    )


def make_tool(number, name="search", extra=(), **fields):
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
    return make_span(number, attributes | dict(extra), **fields)


def make_agent(number, name, extra=(), **fields):
    attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
    return make_span(number, attributes | dict(extra), start=0.1, **fields)


def make_log(name, *, span=1, time_ms=0, body=None, attributes=()):
    return {
        "traceId": make_trace_id(1) if span else "",
        "spanId": make_span_id(span) if span else "",
        "eventName": name,
        "timeUnixNano": str(START_NS + span * 10**9 + time_ms * 10**6),
        "body": encode_value(body) if body else {},
        "attributes": encode_attributes(dict(attributes)),
    }


def encode_spans(*spans):
    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}).encode()


def encode_logs(*records):
    return json.dumps({"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}).encode()


async def send_body(log, body, signal="traces", token="svc"):
    """Send `body` through a new receiver, as after a restart, and return the nonzero counts."""
    receiver = OtlpReceiver(log)
    principal, is_json = Principal(token, "agent"), body.startswith(b"{")
    result = await receiver.receive_export(signal, body, principal, is_json=is_json)
    assert result.rejections == []
    return {outcome: count for outcome, count in result.counts.items() if count}


async def send_spans(log, *spans, token="svc"):
    return await send_body(log, encode_spans(*spans), token=token)


async def read_records(log, type=None, **filters):
    """Return the records of the thought or action type `type`, with their content decoded."""
    records = []
    for record in (await log.list_records(kind="all", limit=1000, **filters)).records:
        fields = {name: getattr(record, name) for name in record.__struct_fields__}
        content = json.loads(record.content or "{}") if record.kind == "action" else {}
        if type in (None, record.type, record.action_type):
            records.append(SimpleNamespace(**fields, **{"input": None, "output": None} | content))
    return records


async def read_prompts(log, **filters):
    return [record.input["prompt"] for record in await read_records(log, "prompt", **filters)]


async def read_replies(log):
    return [record.output["text"] for record in await read_records(log, "message")]
