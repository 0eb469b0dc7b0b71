"""The decoded form of an OTLP request, and its limits."""

from typing import Any

import msgspec

from colibri.core.errors import InvalidParams

SOURCE = "otlp"
TRACES, LOGS = "traces", "logs"
MAX_BODY_BYTES = 64 << 20
"""The limit that the specification recommends. It applies before and after decompression."""
MAX_ITEM_COUNT = 100_000
BODY_TOO_LARGE_MESSAGE = (
    f"The request exceeds {MAX_BODY_BYTES >> 20} MiB, uncompressed, or {MAX_ITEM_COUNT:,} items; "
    "lower OTEL_BSP_MAX_EXPORT_BATCH_SIZE."
)

Attributes = dict[str, Any]


class BodyTooLarge(InvalidParams):
    def __init__(self) -> None:
        super().__init__(BODY_TOO_LARGE_MESSAGE)


class SpanEvent(msgspec.Struct, gc=False):
    name: str
    attributes: Attributes


class Span(msgspec.Struct, kw_only=True, gc=False):
    """A span, or a log record with the ids of the span that emitted it. Ids are lower-case hex."""

    trace_id: str
    span_id: str
    parent_span_id: str = ""
    name: str
    start_ns: int
    end_ns: int
    attributes: Attributes
    resource: Attributes
    scope: str
    """The name of the instrumentation."""
    events: list[SpanEvent] = []
    is_client: bool = False
    is_error: bool = False
    status_message: str = ""
    is_log: bool = False
    body: Any = None
    """The body of a log record."""


class Export(msgspec.Struct):
    """The valid items of one request, and the reason for rejecting each of the others."""

    spans: list[Span] = []
    rejections: list[str] = []
