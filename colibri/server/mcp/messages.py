"""JSON-RPC parsing with size and depth limits, and the fast path for tool calls.

The fast path bypasses the SDK's dispatch, which costs several times as much as an append. The SDK
still handles connection setup, long-running tools, and every message that is not a valid tool call.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import msgspec
from mcp.shared.inbound import InboundModernRoute, classify_inbound_request
from mcp_types import INVALID_REQUEST, PARSE_ERROR, PROTOCOL_VERSION_META_KEY, SERVER_INFO_META_KEY

import colibri
from colibri.api.results import Principal
from colibri.core.errors import InvalidParams
from colibri.core.limits import MAX_BATCH_SIZE, MAX_DEPTH, MAX_REQUEST_BYTES, check_depth
from colibri.server.mcp.pipes import ID_SEARCH_BYTES
from colibri.server.mcp.registry import (
    Envelope,
    Tool,
    ToolRegistry,
    make_envelope,
    make_tool_result,
)

Message = dict[str, Any]
RequestId = int | str

TOO_LARGE_MESSAGE = (
    f"The request exceeds the limit of {MAX_REQUEST_BYTES >> 20} MiB; shorten or split it."
)
BATCH_REVISION = "2025-03-26"
"""The only protocol revision that has JSON-RPC batches."""

_ARRAY_START = re.compile(rb"\s*\[")
_ID = rb'"id"\s*:\s*(-?\d{1,18}|"[ !#-\[\]-~]*")\s*'
_TEXT_FIELD = rb'\s*"\w+"\s*:\s*"[^"\\]*"\s*'
_LEADING_ID = re.compile(rb"\s*\{(?:%s,)*\s*%s," % (_TEXT_FIELD, _ID))
_TRAILING_ID = re.compile(rb",\s*%s(?:,%s)*\}\s*\Z" % (_ID, _TEXT_FIELD))
_STATELESS_RESULT_FIELDS = {
    "resultType": "complete",
    "_meta": {SERVER_INFO_META_KEY: {"name": "colibri", "version": colibri.__version__}},
}


class InvalidMessage(Exception):
    """A message was rejected. `response` is the JSON-RPC response to send."""

    def __init__(self, response: Message) -> None:
        self.response = response


class FastPathCall(msgspec.Struct, frozen=True, gc=False):
    id: RequestId
    tool: Tool
    arguments: object
    stateless: bool

    async def execute_call(self, registry: ToolRegistry, principal: Principal) -> Message:
        """Call the tool and return the JSON-RPC response."""
        envelope = await registry.call_tool(self.tool, self.arguments, principal)
        return _make_tool_response(self.id, envelope, self.stateless)


def parse_message(data: bytes) -> Message:
    """Parse one JSON object of valid Unicode within the limits, or raise InvalidMessage."""
    if len(data) > MAX_REQUEST_BYTES:
        raise make_protocol_error(_search_request_id(data), TOO_LARGE_MESSAGE)
    try:
        message = msgspec.json.decode(data)
    except RecursionError:
        text = f"The request is nested deeper than the limit of {MAX_DEPTH}."
        raise make_protocol_error(_search_request_id(data), text) from None
    except ValueError as error:
        raise _diagnose_decode_error(data, error) from None
    if not isinstance(message, dict):
        raise make_protocol_error(None, "A message must be one JSON-RPC object.")
    if data.count(b"[") + data.count(b"{") > MAX_DEPTH:
        try:
            check_depth("The request", message)
        except InvalidParams as error:
            raise _make_params_error(message, get_request_id(message), error) from None
    return message


def split_batch(data: bytes) -> list[bytes] | None:
    """Return the elements of a JSON-RPC batch, or None if `data` is not a JSON array.

    Call it only in BATCH_REVISION. Raise InvalidMessage if the batch is empty or too long.
    """
    if len(data) > MAX_REQUEST_BYTES or not _ARRAY_START.match(data):
        return None
    try:
        elements = msgspec.json.decode(data, type=list[msgspec.Raw])
    except (ValueError, RecursionError):
        return None  # `parse_message` reports the cause
    if not 0 < len(elements) <= MAX_BATCH_SIZE:
        raise make_protocol_error(
            None, f"A batch must have 1 to {MAX_BATCH_SIZE:,} messages; got {len(elements):,}."
        )
    return [bytes(element) for element in elements]


def parse_fast_path_call(
    registry: ToolRegistry,
    message: Message,
    stateless: bool,
    headers: Mapping[str, str] | None = None,
) -> FastPathCall | None:
    """Return the call in `message` if it is eligible for the fast path, and None otherwise.

    `stateless` is true if the connection's protocol version has no handshake (from 2026-07-28).
    """
    match message:
        case {
            "method": "tools/call",
            "jsonrpc": "2.0",
            "params": {"name": str(name), "arguments": dict(arguments)},
        }:
            id, tool = get_request_id(message), registry.tools.get(name)
        case _:
            return None
    if id is None or tool is None or tool.long_running or _is_stateless(message) != stateless:
        return None
    if (
        stateless
        and type(classify_inbound_request(message, headers=headers)) is not InboundModernRoute
    ):
        return None
    return FastPathCall(id, tool, arguments, stateless)


def get_request_id(message: Message) -> RequestId | None:
    id = message.get("id")
    return id if type(id) in (int, str) else None


def make_protocol_error(
    id: RequestId | None, text: str, code: int = INVALID_REQUEST
) -> InvalidMessage:
    return InvalidMessage({"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": text}})


def _is_stateless(message: Message) -> bool:
    """Return whether the request carries its own protocol version."""
    match message:
        case {"params": {"_meta": dict(meta)}}:
            return PROTOCOL_VERSION_META_KEY in meta
    return False


def _make_tool_response(id: RequestId, envelope: Envelope, stateless: bool) -> Message:
    result = make_tool_result(envelope)
    if stateless:
        result |= _STATELESS_RESULT_FIELDS
    return {"jsonrpc": "2.0", "id": id, "result": result}


def _make_params_error(
    message: Message, id: RequestId | None, error: InvalidParams
) -> InvalidMessage:
    """Prefer a tool error, which hosts show to the model, to a protocol error, which most hide."""
    if id is not None and message.get("method") == "tools/call":
        return InvalidMessage(_make_tool_response(id, make_envelope(error), _is_stateless(message)))
    return make_protocol_error(id, str(error))


def _diagnose_decode_error(data: bytes, error: ValueError) -> InvalidMessage:
    """Distinguish a lone surrogate, which `json` accepts and msgspec rejects, from invalid JSON."""
    id = _search_request_id(data)
    try:
        message = json.loads(data.decode())
        json.dumps(message, ensure_ascii=False).encode()
    except UnicodeEncodeError as encode_error:
        code_point = ord(encode_error.object[encode_error.start])
        text = (
            f"The request has a lone surrogate (U+{code_point:04X}), which is not valid Unicode; "
            "remove it or send the complete character."
        )
        fields = message if isinstance(message, dict) else {}
        return _make_params_error(fields, id, InvalidParams(text))
    except (ValueError, RecursionError):
        pass  # invalid JSON for both parsers; reported below
    return make_protocol_error(id, f"The request is not JSON in UTF-8: {error}.", PARSE_ERROR)


def _search_request_id(data: bytes) -> RequestId | None:
    """Find the id at either end of `data`, where SDKs put it; a client needs it to stop waiting."""
    match = _LEADING_ID.match(data[:ID_SEARCH_BYTES]) or _TRAILING_ID.search(
        data[-ID_SEARCH_BYTES:]
    )
    try:
        return msgspec.json.decode(match[1], type=int | str) if match else None
    except ValueError:
        return None
