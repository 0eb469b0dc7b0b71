"""The JSON encoding of OTLP, as Structs with the field names of the protobuf messages.

protobuf's own JSON parser reads hex ids as base64, and fails a whole request for one bad item.
Any field may be null or absent.
"""

from typing import Annotated, Any

import msgspec

from colibri.ingest.otlp.spans import LOGS, TRACES

_Nanoseconds = Annotated[int, msgspec.Meta(ge=0)] | None


class _Message(msgspec.Struct, rename="camel", gc=False):
    pass


class AnyValue(_Message):
    string_value: str | None = None
    int_value: int | None = None
    double_value: float | None = None
    bool_value: bool | None = None
    array_value: "_ArrayValue | None" = None
    kvlist_value: "_KeyValueList | None" = None
    bytes_value: str | None = None

    def get_field(self) -> str | None:
        """Return the name of the field that is set."""
        return next((f for f in self.__struct_fields__ if getattr(self, f) is not None), None)


class _KeyValue(_Message):
    key: str | None = None
    value: AnyValue | None = None


class _ArrayValue(_Message):
    values: list[AnyValue | None] | None = None


class _KeyValueList(_Message):
    values: list[_KeyValue] | None = None


class _Resource(_Message):
    attributes: list[_KeyValue] | None = None


class _Event(_Resource):
    name: str | None = None


class Status(_Message):
    code: int | str | None = None
    message: str | None = None


class _Span(_Event):
    trace_id: str | None = None
    span_id: str | None = None
    parent_span_id: str | None = None
    kind: int | str | None = None
    start_time_unix_nano: _Nanoseconds = None
    end_time_unix_nano: _Nanoseconds = None
    events: list[_Event] | None = None
    status: Status | None = None


class _LogRecord(_Resource):
    trace_id: str | None = None
    span_id: str | None = None
    event_name: str | None = None
    time_unix_nano: _Nanoseconds = None
    observed_time_unix_nano: _Nanoseconds = None
    body: AnyValue | None = None


class _Scope(_Message):
    scope: _Event | None = None
    spans: list[msgspec.Raw] | None = None
    log_records: list[msgspec.Raw] | None = None


class _ResourceGroup(_Message):
    resource: _Resource | None = None
    scope_spans: list[_Scope] | None = None
    scope_logs: list[_Scope] | None = None


class _Request(_Message):
    resource_spans: list[_ResourceGroup] | None = None
    resource_logs: list[_ResourceGroup] | None = None


# Without `strict`, a 64-bit integer may be a decimal string.
_REQUEST_DECODER = msgspec.json.Decoder(_Request, strict=False)
_ITEM_DECODERS: dict[str, msgspec.json.Decoder[Any]] = {
    TRACES: msgspec.json.Decoder(_Span, strict=False),
    LOGS: msgspec.json.Decoder(_LogRecord, strict=False),
}


def decode_request(signal: str, body: bytes) -> Any:
    """Return the request with its items still encoded. Raise ValueError."""
    request = _REQUEST_DECODER.decode(body)
    if request.resource_logs if signal == TRACES else request.resource_spans:
        raise msgspec.ValidationError(f"it belongs at /v1/{LOGS if signal == TRACES else TRACES}")
    return request


def decode_item(signal: str, item: msgspec.Raw) -> Any:
    """Return a span or a log record. Raise ValueError."""
    return _ITEM_DECODERS[signal].decode(item)
