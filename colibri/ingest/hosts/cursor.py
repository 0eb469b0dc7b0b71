"""Cursor: its settings files and hook payloads, as its documentation describes them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from colibri.append.captured import AMBIGUOUS, CapturedEvent
from colibri.ingest import payloads
from colibri.ingest.factory import EventFactory, is_colibri_tool
from colibri.ingest.hosts import Host, Payload

TITLE = "Cursor"

_BOUNDARY_EVENTS = ("sessionStart", "beforeSubmitPrompt", "stop", "sessionEnd")
_CALL_EVENTS = ("preToolUse", "postToolUse", "postToolUseFailure")
_TURN_STATUSES = {"aborted": "interrupted", "error": "error"}
_TOKEN_FIELDS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")


def _parse_call(
    factory: EventFactory, name: str, fields: dict[str, Any]
) -> Sequence[CapturedEvent]:
    tool = payloads.pop_text(fields, "tool_name")
    input = payloads.decode_embedded_json(fields.get("tool_input"))
    id = factory.make_scoped_id(fields["tool_use_id"]) if fields.get("tool_use_id") else None
    if name == "preToolUse":
        event = factory.make_call_start(id, tool, input)
    else:
        duration_ms = _get_count(fields, "duration") or None
        outcome = _parse_outcome(name, fields)
        event = factory.make_call_result(id, tool, input, *outcome, duration_ms=duration_ms)
    server = str(fields.get("mcp_server_name"))
    return payloads.omit_own_call(event, is_colibri_tool(server, tool.removeprefix("MCP:")))


def _parse_outcome(name: str, fields: dict[str, Any]) -> tuple[str, Any, int | None]:
    """Return the status, output and exit code of a call."""
    if name == "postToolUseFailure":
        status = "denied" if fields.get("failure_type") == "permission_denied" else "error"
        status = "interrupted" if fields.get("is_interrupt") and status == "error" else status
        return status, {"error": fields.get("error_message")}, None
    output = payloads.decode_embedded_json(fields.get("tool_output"))
    result = output if isinstance(output, dict) else {}
    exit_code = code if type(code := result.get("exitCode")) is int else None
    if exit_code or result.get("isError"):
        return "error", {"error": output}, exit_code
    return "ok", output, exit_code


def _parse_usage(factory: EventFactory, id: str, fields: dict[str, Any]) -> list[CapturedEvent]:
    """Return a turn's tokens, which some versions report. The input includes cached tokens."""
    counts = {key: _get_count(fields, key) for key in _TOKEN_FIELDS}
    cached_count = counts["cache_read_tokens"] + counts["cache_write_tokens"]
    counts["input_tokens"] = max(0, counts["input_tokens"] - cached_count)
    model = str(fields.get("model_id") or fields.get("model") or "") or None
    return [factory.make_model_call(id, model, **counts)] if any(counts.values()) else []


def _get_count(fields: dict[str, Any], key: str) -> int:
    value = fields.get(key)
    return int(value) if isinstance(value, int | float) and 0 < value < 1 << 40 else 0


def _find_cwd(fields: dict[str, Any]) -> Any:
    roots = fields.pop("workspace_roots", None)
    cwd = fields.get("cwd") or (roots[0] if isinstance(roots, list) and roots else None)
    return cwd[1:] if isinstance(cwd, str) and re.match("/[A-Za-z]:", cwd) else cwd


class Cursor(Host):
    name = executable = "cursor"
    hook_events = (
        *(*_BOUNDARY_EVENTS, *_CALL_EVENTS),
        *("afterAgentThought", "afterAgentResponse", "subagentStart", "subagentStop"),
    )
    has_flat_hooks = True

    def locate_settings(self, settings: Path | None) -> tuple[Path, Path]:
        settings = settings or Path.home() / ".cursor" / "mcp.json"
        if settings.name == "hooks.json":
            return settings.with_name("mcp.json"), settings
        return settings, settings.with_name("hooks.json")

    @classmethod
    def parse_payload(cls, fields: dict[str, Any]) -> Payload:
        name = payloads.pop_text(fields, "hook_event_name", "unknownEvent")
        name = "beforeSubmitPrompt" if name == "UserPromptSubmit" else name[0].lower() + name[1:]
        fields.pop("user_email", None)
        fields["session_id"] = fields.pop("conversation_id", None) or fields.get("session_id")
        fields["cwd"] = _find_cwd(fields)
        factory = payloads.open_factory(cls.name, TITLE, fields)
        # Payloads have no timestamp, so two deliveries of one event are equal within their turn.
        turn_id = factory.make_scoped_id(
            f"{fields.pop('generation_id', '')}/{fields.get('loop_count', 0)}"
        )
        events: Sequence[CapturedEvent]
        if name in _CALL_EVENTS and fields.get("tool_name"):
            events = _parse_call(factory, name, fields)
        elif name == "beforeSubmitPrompt":
            prompt = payloads.pop_text(fields, "prompt")
            events = [factory.make_prompt(turn_id, prompt, identity=AMBIGUOUS)]
        elif name in ("afterAgentThought", "afterAgentResponse"):
            make = factory.make_reasoning if name == "afterAgentThought" else factory.make_message
            events = [make(turn_id, payloads.pop_text(fields, "text"), identity=AMBIGUOUS)]
        else:
            if name == "subagentStart" and fields.get("tool_call_id"):
                factory.parent_call_id = factory.make_scoped_id(fields["tool_call_id"])
            status = _TURN_STATUSES.get(str(fields.get("status")), "ok")
            event = payloads.make_session_event(
                factory, f"{turn_id}/{name}", name, fields, status=status, identity=AMBIGUOUS
            )
            events = [*(_parse_usage(factory, turn_id, fields) if name == "stop" else ()), event]
        return Payload(name, factory.session_id, factory.cwd, events, name in _BOUNDARY_EVENTS)

    @classmethod
    def format_reply(cls, payload: Payload, session_context: str | None) -> str:
        reply = {"additional_context": session_context}
        return payloads.format_json_reply(reply) if session_context else ""


HOST = Cursor
