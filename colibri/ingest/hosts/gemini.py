"""Gemini CLI: its settings file, hook payloads and tool results."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from colibri.append.captured import CapturedEvent
from colibri.ingest import payloads
from colibri.ingest.factory import EventFactory, is_colibri_tool
from colibri.ingest.hosts import Host, Payload

TITLE = "Gemini CLI"

_BOUNDARY_EVENTS = ("SessionStart", "BeforeAgent", "AfterAgent", "SessionEnd")
_SHELL_TRAILER_PATTERN = (
    r"(?:\nExit Code: (?:(-?[0-9]{1,10})|\(none\)))?(?:\nSignal: (?:\(none\)|(\w+)))?"
    r"(?:\nBackground PIDs: .*)?\nProcess Group PGID: .*\Z|\nExit Code: (-?[0-9]{1,10})\Z"
)
_DENIAL_PATTERN = (
    r"Tool execution (?:blocked|denied|for .* (?:denied by policy|requires user confirmation))"
    r"|\[Operation Cancelled\] Reason: User (?:denied|did not allow)"
)


def join_parts(content: Any) -> str:
    """Return the text of `content`, which is a string, a part or a list of them."""
    if isinstance(content, list):
        return "".join(map(join_parts, content))
    if isinstance(content, dict):
        return "" if content.get("thought") else str(content.get("text") or "")
    return str(content or "")


def extract_prompt(text: str) -> str:
    """Return `text` without the context and the referenced files that Gemini CLI adds to it."""
    for tag in "session_context", "hook_context", "loaded_context":
        before, *rest = text.split(f"<{tag}>")
        text = before + "".join(part.split(f"</{tag}>", 1)[-1] for part in rest)
    return text.partition("--- Content from referenced files ---")[0].strip()


def parse_tool_response(tool: str, content: Any, error: Any) -> tuple[str, Any, int | None]:
    """Return the status, output and exit code of a call that returned `content` or `error`."""
    text = join_parts(content)
    text = text.removeprefix("<untrusted_context>\n").removesuffix("\n</untrusted_context>")
    if error:
        message = str(error.get("message") if isinstance(error, dict) else error)
        return "denied" if re.match(_DENIAL_PATTERN, message) else "error", {"error": message}, None
    if tool != "run_shell_command":
        return "ok", text, None
    if text.startswith(("Command was cancelled", "Command was automatically cancelled")):
        return "error" if "automatically" in text[:30] else "interrupted", {"error": text}, None
    # A command that exits with another code than 0 still has the status "success".
    trailer = re.search(_SHELL_TRAILER_PATTERN, text[-1024:])
    exit_code = int(code) if trailer and (code := trailer[1] or trailer[3]) else None
    if exit_code or (trailer and trailer[2]):
        return "error", {"error": text}, exit_code
    return "ok", text, exit_code


def _parse_call(
    factory: EventFactory, event_name: str, fields: dict[str, Any]
) -> Sequence[CapturedEvent]:
    tool, input = payloads.pop_text(fields, "tool_name"), fields.get("tool_input")
    if event_name == "BeforeTool":
        event = factory.make_call_start(None, tool, input)
    else:
        response = payloads.get_object(fields, "tool_response")
        content = response.get("llmContent", fields.get("tool_response"))
        outcome = parse_tool_response(tool, content, response.get("error"))
        event = factory.make_call_result(None, tool, input, *outcome)
    mcp = payloads.get_object(fields, "mcp_context")
    is_own_tool = is_colibri_tool(str(mcp.get("server_name")), str(mcp.get("tool_name")))
    return payloads.omit_own_call(event, is_own_tool)


def _locate_home() -> Path:
    return Path(os.environ.get("GEMINI_CLI_HOME") or Path.home(), ".gemini")


class Gemini(Host):
    name = executable = "gemini"
    token_reference = "${COLIBRI_TOKEN}"
    hook_events = (*_BOUNDARY_EVENTS, "BeforeTool", "AfterTool", "Notification")
    hook_timeout = 30_000
    manual_steps = (
        "Trust each project's directory when Gemini CLI asks; otherwise it skips hooks.",
    )
    disabling_settings = ((("hooksConfig", "enabled"), False),)

    def locate_settings(self, settings: Path | None) -> tuple[Path, Path]:
        settings = settings or _locate_home() / "settings.json"
        return settings, settings

    @classmethod
    def parse_payload(cls, fields: dict[str, Any]) -> Payload:
        name = payloads.pop_text(fields, "hook_event_name", "UnknownEvent")
        factory = payloads.open_factory(cls.name, TITLE, fields)
        paths = payloads.list_paths(factory.context.get("transcript_path"))
        events: Sequence[CapturedEvent]
        if name in ("BeforeTool", "AfterTool") and fields.get("tool_name"):
            events = _parse_call(factory, name, fields)
        elif name == "BeforeAgent":
            prompt = extract_prompt(payloads.pop_text(fields, "prompt"))
            events = [factory.make_prompt(None, prompt)] if prompt else []
        elif name == "Notification":
            events = [factory.make_notification(None, name, fields)]
        else:
            events = []
            if name == "AfterAgent":  # it repeats the prompt and all the messages of the turn
                fields.pop("prompt", None)
                text = payloads.pop_text(fields, "prompt_response")
                events = [factory.make_message(None, text)] if text and not paths else []
            events = [*events, payloads.make_session_event(factory, None, name, fields)]
        is_boundary = name in _BOUNDARY_EVENTS
        return Payload(name, factory.session_id, factory.cwd, events, is_boundary, paths)

    @classmethod
    def format_reply(cls, payload: Payload, session_context: str | None) -> str:
        return payloads.format_context_reply(session_context)

    @classmethod
    def locate_history(cls) -> Path:
        return _locate_home() / "tmp"

    @classmethod
    def list_history(cls) -> Iterable[Path]:
        paths = cls.locate_history().glob("*/chats/**/*.json*")
        return (path for path in paths if path.suffix in (".json", ".jsonl"))


HOST = Gemini
