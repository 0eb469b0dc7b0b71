"""GitHub Copilot CLI: its settings files, hook payloads and tool results.

Its own hooks get camelCase payloads without an event name. Those in Claude Code's settings get the
same event in snake_case, with Claude Code's tool names. Both forms yield the same event here.
"""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from colibri.append.captured import AMBIGUOUS, ANONYMOUS, CapturedEvent
from colibri.ingest import payloads
from colibri.ingest.factory import EventFactory, is_colibri_tool
from colibri.ingest.hosts import Host, Payload
from colibri.ingest.payloads import search_lines

TITLE = "Copilot CLI"

_BOUNDARY_EVENTS = ("SessionStart", "UserPromptSubmit", "SubagentStop", "Stop", "SessionEnd")
_EVENT_SIGNATURES = {
    "PostToolUse": {"tool_name", "tool_result"},
    "PostToolUseFailure": {"tool_name", "error"},
    "PreToolUse": {"tool_name"},
    "UserPromptSubmit": {"prompt"},
    "SubagentStop": {"agent_name", "stop_reason"},
    "SubagentStart": {"agent_name"},
    "Stop": {"stop_reason"},
    "SessionStart": {"source"},
    "SessionEnd": {"reason"},
    "ErrorOccurred": {"error"},
    "PreCompact": {"trigger"},
}
"""The fields that identify each event, the most specific first."""
_TOOL_NAMES = {
    "Agent": "task",
    "AskUserQuestion": "ask_user",
    "Bash": "powershell" if os.name == "nt" else "bash",
    "Edit": "edit",
    "Glob": "glob",
    "Grep": "grep",
    "Read": "view",
    "Task": "task",
    "TodoWrite": "update_todo",
    "WebFetch": "web_fetch",
    "WebSearch": "web_search",
    "Write": "create",
}
_STATUSES = {"success": "ok", "denied": "denied", "rejected": "denied", "aborted": "interrupted"}
_MAX_LIVE_SESSIONS = 16
_EXIT_CODE_PATTERN = r"<[^<>\n]*with exit code (-?[0-9]{1,10})>\s*\Z"


def is_own_tool(tool: str) -> bool:
    server, _, name = tool.rpartition("-")
    return is_colibri_tool(server, name)


def normalize_tool_name(tool: str) -> str:
    """Some models use the name `rg` for `grep`. A snake_case payload does not distinguish them."""
    return "grep" if tool == "rg" else tool


def _restore_tool_name(tool: str, input: Any) -> str:
    """Return Copilot's name for the tool that Claude Code names `tool`."""
    if tool == "Edit" and isinstance(input, str):
        return "apply_patch"
    if tool in ("Read", "Edit", "Write") and isinstance(input, dict) and "command" in input:
        return "str_replace_editor"
    return _TOOL_NAMES.get(tool, tool)


def parse_tool_result(tool: str, result_type: str, text: Any) -> tuple[str, Any, int | None]:
    """Return the status, output and exit code of a call. A failed command is a "success"."""
    status, exit_code = _STATUSES.get(result_type, "error"), None
    is_shell = tool.endswith(("bash", "powershell")) and isinstance(text, str)
    if is_shell and (match := re.search(_EXIT_CODE_PATTERN, text[-256:])):
        exit_code = int(match[1])
        status = "error" if exit_code and status == "ok" else status
    return status, text if status == "ok" else {"error": text}, exit_code


def _parse_call(
    factory: EventFactory, id: str | None, event_name: str, fields: dict[str, Any]
) -> Sequence[CapturedEvent]:
    tool = payloads.pop_text(fields, "tool_name")
    input = payloads.decode_embedded_json(fields.get("tool_args", fields.get("tool_input")))
    tool = normalize_tool_name(_restore_tool_name(tool, input) if "tool_input" in fields else tool)
    if event_name == "PreToolUse":
        event = factory.make_call_start(id, tool, input, identity=ANONYMOUS, call_id=None)
    else:
        result = payloads.convert_keys_to_snake_case(payloads.get_object(fields, "tool_result"))
        result_type = str(result.get("result_type", "failure" if "error" in fields else "success"))
        text = fields.get("error") or result.get("text_result_for_llm")
        outcome = parse_tool_result(tool, result_type, text)
        event = factory.make_call_result(
            id, tool, input, *outcome, identity=ANONYMOUS, call_id=None
        )
    return payloads.omit_own_call(event, is_own_tool(tool))


def _find_session_id(agent_id: str) -> str:
    """Return the session of the agent `agent_id`, which is the session itself or a subagent."""
    directory = _locate_home() / "session-state"
    if os.path.isdir(directory / agent_id):
        return agent_id
    paths = sorted(directory.glob("*/events.jsonl"), key=os.path.getmtime)
    for path in reversed(paths[-_MAX_LIVE_SESSIONS:]):
        if any(line.get("agentId") == agent_id for line in search_lines(path, agent_id)):
            return path.parent.name
    return agent_id


def _locate_home() -> Path:
    return Path(os.environ.get("COPILOT_HOME") or Path.home() / ".copilot")


class Copilot(Host):
    name = executable = "copilot"
    token_reference = "${COLIBRI_TOKEN}"
    hook_events = (
        *("sessionStart", "userPromptSubmitted", "preToolUse", "postToolUse"),
        *("postToolUseFailure", "subagentStart", "subagentStop", "agentStop", "sessionEnd"),
    )
    fail_closed_events = ("preToolUse", "PreToolUse")
    has_flat_hooks = shares_hooks = True
    disabling_settings = ((("disableAllHooks",), True),)

    def locate_settings(self, settings: Path | None) -> tuple[Path, Path]:
        home = _locate_home()
        return home / "mcp-config.json", settings or home / "hooks" / "colibri.json"

    def locate_options(self) -> Path:
        return _locate_home() / "settings.json"

    @classmethod
    def parse_payload(cls, fields: dict[str, Any]) -> Payload:
        fields = payloads.convert_keys_to_snake_case(fields)
        names = (name for name, keys in _EVENT_SIGNATURES.items() if keys <= fields.keys())
        name = payloads.pop_text(fields, "hook_event_name", next(names, "UnknownEvent"))
        is_in_subagent = "agent_id" in fields and fields["agent_id"] == fields.get("session_id")
        if is_in_subagent:  # its own id replaces the session's
            fields["session_id"] = (
                _find_session_id(payloads.pop_text(fields, "parent_agent_id"))
                or fields["session_id"]
            )
        factory = payloads.open_factory(cls.name, TITLE, fields)
        id = payloads.make_delivery_id(factory, name, fields)
        for key in (
            "traceparent",
            "tracestate",
            "initial_prompt",
            "response",
            "last_assistant_message",
        ):
            fields.pop(key, None)  # the texts are in the transcript
        events: Sequence[CapturedEvent]
        if "ToolUse" in name and fields.get("tool_name"):
            events = _parse_call(factory, id, name, fields)
        elif is_in_subagent and name in ("UserPromptSubmit", "Stop"):
            events = []  # SubagentStart and SubagentStop report the same
        elif name == "UserPromptSubmit":
            prompt = payloads.pop_text(fields, "prompt")
            events = [factory.make_prompt(id, prompt, identity=ANONYMOUS)]
        else:
            events = [payloads.make_session_event(factory, id, name, fields, identity=AMBIGUOUS)]
        directory = _locate_home() / "session-state" / os.path.basename(factory.session_id)
        path = factory.context.get("transcript_path") or str(directory / "events.jsonl")
        is_boundary = name in _BOUNDARY_EVENTS and not is_in_subagent
        paths = payloads.list_paths(path)
        return Payload(name, factory.session_id, factory.cwd, events, is_boundary, paths)

    @classmethod
    def format_reply(cls, payload: Payload, session_context: str | None) -> str:
        reply = {"additionalContext": session_context}
        return payloads.format_json_reply(reply) if session_context else ""

    @classmethod
    def locate_history(cls) -> Path:
        return _locate_home() / "session-state"

    @classmethod
    def list_history(cls) -> Iterable[Path]:
        directory = cls.locate_history()
        return [*directory.glob("*/events.jsonl"), *directory.glob("*.jsonl")]


HOST = Copilot
