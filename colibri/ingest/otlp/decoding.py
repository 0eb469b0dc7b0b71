"""Decode OTLP/HTTP request bodies, in binary protobuf or JSON. Needs the extra `otel`."""

import base64
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from hashlib import sha256
from typing import Any

import msgspec
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from colibri.core.errors import InvalidParams
from colibri.core.sanitize import coerce_to_json, encode_json, parse_json
from colibri.ingest.otlp import json_schema
from colibri.ingest.otlp.spans import (
    MAX_BODY_BYTES,
    MAX_ITEM_COUNT,
    TRACES,
    Attributes,
    BodyTooLarge,
    Export,
    Span,
    SpanEvent,
)

_SPAN_KIND_CLIENT, _STATUS_CODE_ERROR = 3, 2
_TRACE_ID_CHARS, _SPAN_ID_CHARS = 32, 16
_HEX_PATTERN = re.compile(r"[0-9a-f]*")


def decode_export(signal: str, body: bytes, *, is_json: bool, is_gzip: bool = False) -> Export:
    """Decode a request of `signal`, TRACES or LOGS. Raise InvalidParams or BodyTooLarge."""
    body = _decompress_body(body) if is_gzip else body
    try:
        request = _parse_json(signal, body) if is_json else _parse_protobuf(signal, body)
        groups = list(_iterate_groups(signal, request))
    except (DecodeError, ValueError, RecursionError) as error:
        encoding = "JSON" if is_json else "protobuf"
        raise InvalidParams(f"The body is not OTLP {signal} in {encoding}: {error}.") from None
    if sum(len(items) for _, _, items in groups) > MAX_ITEM_COUNT:
        raise BodyTooLarge
    convert = _convert_span if signal == TRACES else _convert_log
    export = Export()
    for resource, scope, items in groups:
        for item in items:
            try:
                message = json_schema.decode_item(signal, item) if is_json else item
                export.spans.append(convert(message, resource, scope))
            except (ValueError, RecursionError) as error:
                export.rejections.append(str(error))
    return export


def _decompress_body(body: bytes) -> bytes:
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BODY_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidParams(f"The body is not valid gzip: {error}.") from None
    if len(data) > MAX_BODY_BYTES:
        raise BodyTooLarge
    return data


def _parse_protobuf(signal: str, body: bytes) -> Any:
    request_type = ExportTraceServiceRequest if signal == TRACES else ExportLogsServiceRequest
    return request_type.FromString(body)


def _parse_json(signal: str, body: bytes) -> Any:
    try:
        return json_schema.decode_request(signal, body)
    except msgspec.ValidationError:
        raise
    except ValueError:  # JavaScript exporters write lone surrogates, which msgspec rejects
        return json_schema.decode_request(signal, encode_json(coerce_to_json(parse_json(body))))


def _iterate_groups(signal: str, request: Any) -> Iterator[tuple[Attributes, str, Any]]:
    """Yield the resource, the name and the items of each instrumentation scope that has any."""
    is_traces = signal == TRACES
    for group in (request.resource_spans if is_traces else request.resource_logs) or ():
        resource = _convert_attributes(group.resource and group.resource.attributes)
        for scoped in (group.scope_spans if is_traces else group.scope_logs) or ():
            if items := scoped.spans if is_traces else scoped.log_records:
                yield resource, (scoped.scope and scoped.scope.name) or "", items


def _convert_span(span: Any, resource: Attributes, scope: str) -> Span:
    start_ns = span.start_time_unix_nano or span.end_time_unix_nano or 0
    status = span.status or json_schema.Status()
    return Span(
        trace_id=_convert_id("traceId", span.trace_id, _TRACE_ID_CHARS, is_required=True),
        span_id=_convert_id("spanId", span.span_id, _SPAN_ID_CHARS, is_required=True),
        parent_span_id=_convert_id("parentSpanId", span.parent_span_id, _SPAN_ID_CHARS),
        name=span.name or "",
        start_ns=start_ns,
        end_ns=max(start_ns, span.end_time_unix_nano or 0),
        attributes=_convert_attributes(span.attributes),
        resource=resource,
        scope=scope,
        events=[
            SpanEvent(event.name or "", _convert_attributes(event.attributes))
            for event in span.events or ()
        ],
        is_client=span.kind in (_SPAN_KIND_CLIENT, "SPAN_KIND_CLIENT"),
        is_error=status.code in (_STATUS_CODE_ERROR, "STATUS_CODE_ERROR"),
        status_message=status.message or "",
    )


def _convert_log(record: Any, resource: Attributes, scope: str) -> Span:
    attributes = _convert_attributes(record.attributes)
    time_ns = record.time_unix_nano or record.observed_time_unix_nano or 0
    trace_id = _convert_id("traceId", record.trace_id, _TRACE_ID_CHARS)
    span_id = _convert_id("spanId", record.span_id, _SPAN_ID_CHARS)
    if not (trace_id and span_id):  # a retry must get the same ids
        origin = time_ns, resource.get("service.instance.id"), attributes.get("gen_ai.response.id")
        digest = sha256(ascii(origin).encode()).hexdigest()
        trace_id, span_id = trace_id or digest[:_TRACE_ID_CHARS], digest[-_SPAN_ID_CHARS:]
    return Span(
        trace_id=trace_id,
        span_id=span_id,
        name=record.event_name or str(attributes.get("event.name", "")),
        start_ns=time_ns,
        end_ns=time_ns,
        attributes=attributes,
        resource=resource,
        scope=scope,
        is_log=True,
        body=_convert_value(record.body),
    )


def _convert_id(
    field: str, value: bytes | str | None, length: int, *, is_required: bool = False
) -> str:
    """Return the id in lower-case hex, or "" if it is empty or zero. Raise ValueError."""
    text = value.hex() if isinstance(value, bytes) else (value or "").lower()
    is_absent = not text.strip("0")
    if is_absent and not is_required:
        return ""
    if is_absent or len(text) != length or not _HEX_PATTERN.fullmatch(text):
        raise ValueError(f"{field} must be {length} hex digits, not all zero; got {text!r:.50}")
    return text


def _convert_attributes(pairs: Iterable[Any] | None) -> Attributes:
    return {pair.key or "": _convert_value(pair.value) for pair in pairs or ()}


def _convert_value(value: Any) -> Any:
    if value is None:
        return None
    if text := value.string_value:
        return text
    field = value.get_field() if type(value) is json_schema.AnyValue else value.WhichOneof("value")
    content: Any = getattr(value, field) if field else None
    if field == "array_value":
        return [_convert_value(item) for item in content.values or ()]
    if field == "kvlist_value":
        return _convert_attributes(content.values)
    return base64.b64encode(content).decode() if isinstance(content, bytes) else content
