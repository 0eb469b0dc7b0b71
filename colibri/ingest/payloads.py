"""The steps that the parsers of hook payloads have in common."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from colibri.append.captured import CapturedEvent
from colibri.core.errors import InvalidParams
from colibri.core.logs import get_logger
from colibri.core.sanitize import encode_json, parse_json
from colibri.core.times import format_timestamp
from colibri.ingest.factory import HOOK, EventFactory, is_valid_path

_CONTEXT_FIELDS = ("agent_type", "permission_mode", "transcript_path", "turn_id")
_MAX_UNIX_MS = 1 << 45

logger = get_logger("ingest")


def open_factory(source: str, title: str, fields: dict[str, Any]) -> EventFactory:
    """Remove the session's keys from the payload `fields`, and return a factory that has them."""
    session_id = fields.pop("session_id", None)
    if not (session_id and isinstance(session_id, str)):
        raise InvalidParams(f"A hook payload of {title} must have a session id that is a string.")
    cwd = fields.pop("cwd", None)
    factory = EventFactory(source, title, HOOK, session_id, cwd if is_valid_path(cwd) else None)
    factory.context = {key: value for key in _CONTEXT_FIELDS if (value := fields.pop(key, None))}
    if subagent := fields.pop("agent_id", None):
        factory.context["subagent"] = subagent
    return factory


def pop_text(fields: dict[str, Any], key: str, default: str = "") -> str:
    """Remove `key` from `fields` and return its value as a string, or `default` if it is empty."""
    return str(fields.pop(key, None) or default)


def get_object(fields: dict[str, Any], key: str) -> dict[str, Any]:
    """Return the value of `key` if it is an object, or else an empty one."""
    return value if isinstance(value := fields.get(key), dict) else {}


def list_paths(*values: Any) -> list[str]:
    return list(filter(is_valid_path, values))


def convert_to_snake_case(name: str) -> str:
    return "".join(f"_{char.lower()}" if char.isupper() else char for char in name)


def convert_keys_to_snake_case(fields: dict[str, Any]) -> dict[str, Any]:
    return {convert_to_snake_case(key): value for key, value in fields.items()}


def make_delivery_id(factory: EventFactory, event_name: str, fields: dict[str, Any]) -> str | None:
    """Remove the timestamp from `fields`, and return an id that each hook of the event derives.

    The timestamp is in Unix milliseconds or in ISO 8601. Return None if it is invalid.
    """
    timestamp = fields.pop("timestamp", None)
    if type(timestamp) is int and 0 < timestamp < _MAX_UNIX_MS:
        timestamp = format_timestamp(timestamp)
    if not (isinstance(timestamp, str) and timestamp[:4].isdecimal()):
        return None
    return factory.make_scoped_id(f"{event_name}/{timestamp}")


def decode_embedded_json(value: Any) -> Any:
    """Return the object that the string `value` encodes, or else `value` itself."""
    if not (isinstance(value, str) and value.startswith("{")):
        return value
    try:
        return parse_json(value.encode(errors="replace"))
    except ValueError:
        return value


def make_session_event(
    factory: EventFactory, id: str | None, name: str, fields: dict[str, Any], **details: Any
) -> CapturedEvent:
    """Return the lifecycle event `name`, which may start or end the session."""
    is_start, is_end = name.lower() == "sessionstart", name.lower() == "sessionend"
    return factory.make_lifecycle(
        id, name, fields, include_context=is_start, seals=is_end, **details
    )


def omit_own_call(event: CapturedEvent, is_own_tool: bool) -> Sequence[CapturedEvent]:
    """Return `event`, unless it is the start or the success of a call to Colibri's server."""
    return () if is_own_tool and event.status in ("started", "ok") else (event,)


def format_json_reply(reply: dict[str, Any]) -> str:
    return f"{encode_json(reply).decode()}\n"


def format_context_reply(session_context: str | None) -> str:
    """Return the `hookSpecificOutput` response that passes `session_context` to the model."""
    output = {"hookEventName": "SessionStart", "additionalContext": session_context}
    return format_json_reply({"hookSpecificOutput": output}) if session_context else ""


def search_lines(path: Path, text: str) -> Iterator[dict[str, Any]]:
    """Yield the objects in the JSON Lines file `path` that contain `text`."""
    pattern = text.encode(errors="replace")
    try:
        with path.open("rb") as file:
            for data in file:
                try:
                    line = parse_json(data) if pattern in data else None
                except ValueError:
                    continue  # the file's own reader reports the line
                if isinstance(line, dict):
                    yield line
    except OSError as error:
        logger.debug("Cannot search %s: %s", path, error)
