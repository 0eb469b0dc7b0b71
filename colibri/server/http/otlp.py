"""The OTLP/HTTP endpoints: content negotiation, status codes and response bodies."""

import logging

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from colibri.api.otlp import (
    BODY_TOO_LARGE_MESSAGE,
    LOGS,
    MAX_BODY_BYTES,
    TRACES,
    BodyTooLarge,
    OtlpReceiver,
    is_otlp_installed,
)
from colibri.core.errors import ColibriError, Forbidden, InvalidParams, NotFound
from colibri.core.sanitize import escape_surrogates
from colibri.server.http.middleware import JSON_MEDIA_TYPE, HttpError, get_headers, read_body
from colibri.server.mcp.context import PRINCIPAL_KEY

TRACES_PATH, LOGS_PATH = "/v1/traces", "/v1/logs"

_SIGNALS_BY_PATH = {TRACES_PATH: TRACES, LOGS_PATH: LOGS}
_PROTOBUF_MEDIA_TYPE = "application/x-protobuf"
_REJECTED_COUNT_FIELDS = {TRACES: "rejectedSpans", LOGS: "rejectedLogRecords"}
_RETRY_HEADERS = {"retry-after": "1"}
_MAX_MESSAGE_CHARS = 1000

logger = logging.getLogger("colibri.server")


class OtlpEndpoint:
    def __init__(self, receiver: OtlpReceiver, client_timeout: float) -> None:
        self._receiver, self._client_timeout = receiver, client_timeout
        self._is_installed = is_otlp_installed()

    async def receive_export(self, request: Request) -> Response:
        principal, signal = request.scope[PRINCIPAL_KEY], _get_signal(request)
        principal.check_permission("write")
        if not (self._is_installed and signal):
            message = "OpenTelemetry requires `pip install colibri-trail[otel]` on the server."
            raise HttpError(501, NotFound(message))
        media_type = _get_media_type(request)
        if media_type not in (JSON_MEDIA_TYPE, _PROTOBUF_MEDIA_TYPE):
            message = f"Content-Type must be {_PROTOBUF_MEDIA_TYPE} or {JSON_MEDIA_TYPE}."
            raise HttpError(415, InvalidParams(message))
        encoding = get_headers(request.scope).get("content-encoding", "").lower()
        if encoding not in ("", "identity", "gzip"):
            error = InvalidParams("Content-Encoding must be gzip or omitted.")
            raise HttpError(415, error, {"accept-encoding": "gzip"})
        timeout, is_json = self._client_timeout, media_type == JSON_MEDIA_TYPE
        body = await read_body(
            request.scope, request.receive, timeout, MAX_BODY_BYTES, BODY_TOO_LARGE_MESSAGE
        )
        try:
            result = await self._receiver.receive_export(
                signal, body, principal, is_json=is_json, is_gzip=encoding == "gzip"
            )
        except ColibriError as error:
            logger.info("An export from %r failed. %s", principal.agent_id, error)
            raise _make_http_error(error) from None
        return Response(_encode_result(signal, result.rejections, is_json), media_type=media_type)


def _make_http_error(error: ColibriError) -> HttpError:
    if isinstance(error, Forbidden):
        return HttpError(403, error)
    if isinstance(error, InvalidParams):
        return HttpError(413 if isinstance(error, BodyTooLarge) else 400, error)
    return HttpError(503, error, _RETRY_HEADERS)  # an exporter discards its batch after a 500


def _get_signal(request: Request) -> str | None:
    return _SIGNALS_BY_PATH.get(request.scope["path"].rstrip("/"))


def _get_media_type(request: Request) -> str:
    return get_headers(request.scope).get("content-type", "").partition(";")[0].strip().lower()


def make_error_response(request: Request, error: HttpError) -> Response:
    """Return the response of `error`. On an OTLP path, its body is a google.rpc.Status."""
    if not _get_signal(request):
        return error.response
    status, message = error.response.status_code, _truncate_message(str(error.error))
    if _get_media_type(request) == _PROTOBUF_MEDIA_TYPE:
        return Response(_encode_field(2, message), status, error.headers, _PROTOBUF_MEDIA_TYPE)
    return Response(
        msgspec.json.encode({"message": message}), status, error.headers, JSON_MEDIA_TYPE
    )


def _encode_result(signal: str, rejections: list[str], is_json: bool) -> bytes:
    """Return an Export*ServiceResponse, with `partial_success` only if an item was rejected."""
    if not rejections:
        return b"{}" if is_json else b""
    message = _truncate_message(f"{len(rejections):,} invalid; the first: {rejections[0]}")
    if is_json:
        fields = {_REJECTED_COUNT_FIELDS[signal]: str(len(rejections)), "errorMessage": message}
        return msgspec.json.encode({"partialSuccess": fields})
    return _encode_field(1, _encode_field(1, len(rejections)) + _encode_field(2, message))


def _truncate_message(message: str) -> str:
    return escape_surrogates(message[:_MAX_MESSAGE_CHARS])


def _encode_field(number: int, value: int | str | bytes) -> bytes:
    """Encode one protobuf field. An error response must not require the extra reported missing."""
    if isinstance(value, int):
        return _encode_varint(number << 3) + _encode_varint(value)
    data = value.encode() if isinstance(value, str) else value
    return _encode_varint(number << 3 | 2) + _encode_varint(len(data)) + data


def _encode_varint(value: int) -> bytes:
    if value < 0x80:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)
