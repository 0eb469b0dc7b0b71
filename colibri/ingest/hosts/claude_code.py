"""Claude Code: its settings files and hook payloads, and the events shared with its transcripts."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from colibri.append.captured import AMBIGUOUS, ANONYMOUS, CapturedEvent
from colibri.core.errors import InvalidParams
from colibri.core.logs import get_logger
from colibri.core.sanitize import parse_json
from colibri.ingest.events import SESSION_END, SESSION_START
from colibri.ingest.factory import HOOK, EventFactory, is_colibri_tool, is_valid_path
from colibri.ingest.hosts import Host, Payload, ReasoningSetting

TITLE = "Claude Code"
TASK_NOTIFICATION = "<task-notification>"

_CALL_STATUSES = {
    "PreToolUse": "started",
    "PostToolUse": "ok",
    "PostToolUseFailure": "error",
    "PermissionDenied": "denied",
}
_TASK_FAILURE_STATUSES = {"failed": "error", "killed": "interrupted", "stopped": "interrupted"}
_TURN_BOUNDARIES = (
    *(SESSION_START, "UserPromptSubmit", "Stop", "StopFailure", "SubagentStop"),
    *("PreCompact", SESSION_END),
)
_CONTEXT_FIELDS = (
    *("prompt_id", "agent_type", "session_root_dir"),
    *("permission_mode", "transcript_path", "duration_ms"),
)
_PLUGIN_PREFIX_PATTERN = r"\Aplugin_colibri(?:[-_]trail)?_"
_UNIQUE_ID_PATTERN = re.compile(r"(?:msg|toolu)_\w{8}|[A-Za-z0-9-]{16}")
"""Other model providers number their ids, such as `call_0`."""

logger = get_logger("ingest")


def qualify_id(factory: EventFactory, id: str) -> str:
    """Return `id` if it is globally unique, or else `id` scoped to the session."""
    return id if _UNIQUE_ID_PATTERN.search(id) else factory.make_scoped_id(id)


def find_element(text: str, name: str) -> str:
    """Return the text between the first `<name>` and the last `</name>`, or ""."""
    return text.partition(f"<{name}>")[2].rpartition(f"</{name}>")[0]


def _make_turn_identity(
    factory: EventFactory, id: str | None, fallback_id: str | None
) -> dict[str, Any]:
    """Return the id of an event that a hook identifies only by its turn or subagent, `id`."""
    if id:
        return {"id": qualify_id(factory, str(id)), "identity": AMBIGUOUS}
    return {"id": fallback_id, "identity": ANONYMOUS}


def make_prompt(
    factory: EventFactory, text: str, line_id: str | None = None, **fields: Any
) -> CapturedEvent:
    identity = _make_turn_identity(factory, factory.context.get("prompt_id"), line_id)
    return factory.make_prompt(text=text, **identity, **fields)


def make_final_message(
    factory: EventFactory, text: str, block_id: str | None = None, **fields: Any
) -> CapturedEvent:
    """Return the message that ends a turn or a subagent."""
    subagent = factory.context.get("subagent")
    identity = _make_turn_identity(factory, subagent or factory.context.get("prompt_id"), block_id)
    return factory.make_message(
        text=text,
        tool="SubagentStop" if subagent else "Stop",
        output={"text": text, "last_assistant_message": text},
        **identity,
        **fields,
    )


def make_api_error(
    factory: EventFactory, error: Any, text: Any, line_id: str | None = None
) -> CapturedEvent:
    turn_id = factory.context.get("subagent") or factory.context.get("prompt_id")
    return factory.make_notification(
        name="StopFailure",
        input={"error": error},
        status="error",
        output={"error": text, "last_assistant_message": text},
        **_make_turn_identity(factory, turn_id, line_id),
    )


def make_call_events(
    factory: EventFactory,
    call_id: str,
    tool: str,
    input: Any,
    status: str,
    output: Any = None,
    **fields: Any,
) -> list[CapturedEvent]:
    """Return a call's start or result, unless Colibri's own MCP server records the call."""
    if tool.startswith("mcp__") and status in ("started", "ok"):
        server, _, name = tool.removeprefix("mcp__").partition("__")
        if is_colibri_tool(re.sub(_PLUGIN_PREFIX_PATTERN, "", server), name):
            return []
    id = qualify_id(factory, call_id) if call_id else None
    if id and id != call_id:
        fields.update(call_id=call_id, identity=AMBIGUOUS)
    if status == "started":
        return [factory.make_call_start(id, tool, input, **fields)]
    exit_code = None
    if isinstance(output, dict):
        if status == "ok" and output.get("interrupted") is True:
            status = "interrupted"
        if match := re.match(r"Exit code (-?\d{1,10})\b", str(output.get("error"))):
            exit_code = int(match[1])
        if size_bytes := output.get("persistedOutputSize"):
            fields["context"] = {**fields.get("context", {}), "cut_from_bytes": size_bytes}
    return [factory.make_call_result(id, tool, input, status, output, exit_code, **fields)]


def make_task_events(factory: EventFactory, text: str) -> list[CapturedEvent]:
    """Return the notification that a background task ended, and its call's final result."""
    task_id = find_element(text, "task-id") or "task"
    events = [
        factory.make_notification(
            factory.make_scoped_id(task_id), "TaskNotification", {"text": text}, identity=AMBIGUOUS
        )
    ]
    header = text.partition("<result>")[0]
    call_id, summary = find_element(header, "tool-use-id"), find_element(header, "summary")
    if call_id and (status := _TASK_FAILURE_STATUSES.get(find_element(header, "status"))):
        match = re.search(r"exit code (-?\d{1,10})\W*$", summary)
        events.append(
            factory.make_call_result(
                qualify_id(factory, call_id),
                "",
                None,
                status,
                {"error": summary},
                int(match[1]) if match else None,
                call_id=call_id,
                revision="background",
            )
        )
    return events


def read_parent_call_id(subagent_transcript: Path) -> str | None:
    """Return the id of the call that ran a subagent, from the file next to its transcript."""
    path = subagent_transcript.with_name(f"{subagent_transcript.stem}.meta.json")
    try:
        call_id = parse_json(path.read_bytes())["toolUseId"] if path.is_file() else None
    except (OSError, ValueError, LookupError, TypeError) as error:
        logger.debug("Cannot read the parent call from %s: %r", path, error)
        return None
    return call_id if isinstance(call_id, str) else None


def _parse_payload(fields: dict[str, Any]) -> Payload:
    session_id = fields.pop("session_id", None)
    if not (session_id and isinstance(session_id, str)):
        raise InvalidParams("A hook payload must be a JSON object with a string session_id.")
    name, cwd = str(fields.pop("hook_event_name", None) or "UnknownEvent"), fields.pop("cwd", None)
    factory = EventFactory(ClaudeCode.name, TITLE, HOOK, session_id, cwd)
    factory.context = {key: fields.pop(key) for key in _CONTEXT_FIELDS if key in fields}
    path = factory.context.get("transcript_path")
    paths = [os.path.expanduser(str(path))] if is_valid_path(path) else []
    if name == "SubagentStop" and factory.context.get("agent_type") == "":
        name = "InternalRequest"  # the host's own request, such as the summary for /compact
    elif "agent_id" in fields:
        subagent = factory.context["subagent"] = fields.pop("agent_id")
        if paths and str(subagent).isalnum():
            directory = Path(paths[0].removesuffix(".jsonl"), "subagents")
            factory.parent_call_id = read_parent_call_id(directory / f"agent-{subagent}.jsonl")
    if name == "SubagentStop" and is_valid_path(fields.get("agent_transcript_path")):
        paths.append(os.path.expanduser(fields["agent_transcript_path"]))
    events = _make_hook_events(factory, name, fields)
    cwd = cwd if is_valid_path(cwd) else None
    return Payload(name, session_id, cwd, events, name in _TURN_BOUNDARIES, paths)


def _make_hook_events(
    factory: EventFactory, name: str, fields: dict[str, Any]
) -> list[CapturedEvent]:
    if name in _CALL_STATUSES and fields.get("tool_name"):
        return _make_hook_call_events(factory, name, fields)
    if name == "UserPromptSubmit" and isinstance(prompt := fields.get("prompt"), str):
        if prompt.startswith(TASK_NOTIFICATION):
            return make_task_events(factory, prompt)
        return [make_prompt(factory, prompt, input=fields)]
    text = fields.pop("last_assistant_message", None)
    if name == "StopFailure":
        error = fields.pop("error", None)
        factory.context.update(fields)
        return [make_api_error(factory, error, text)]
    if name in ("Stop", "SubagentStop") and text and isinstance(text, str):
        return [make_final_message(factory, text, input=fields or None)]
    if name == "Notification":
        return [factory.make_notification(None, name, fields)]
    return [
        factory.make_lifecycle(
            None,
            name,
            fields,
            output=None if text is None else {"last_assistant_message": text},
            include_context=name == SESSION_START,
            seals=name == SESSION_END,
        )
    ]


def _make_hook_call_events(
    factory: EventFactory, name: str, fields: dict[str, Any]
) -> list[CapturedEvent]:
    status, output = _CALL_STATUSES[name], fields.pop("tool_response", None)
    if status in ("error", "denied"):
        error = {"error": fields.pop("error" if "error" in fields else "reason", None)}
        output = error if output is None else {**error, "response": output}
    return make_call_events(
        factory,
        str(fields.pop("tool_use_id", None) or ""),
        str(fields.pop("tool_name")),
        fields.pop("tool_input", None),
        "interrupted" if fields.get("is_interrupt") is True else status,
        output,
        context={**fields, "event": name},
        duration_ms=factory.context.get("duration_ms"),
    )


class ClaudeCode(Host):
    name = "claude-code"
    executable = "claude"
    token_reference = "${COLIBRI_TOKEN}"
    fail_closed_events = ("PreToolUse",)  # when Copilot runs these hooks
    has_exec_form = shares_hooks = True
    disabling_settings = ((("disableAllHooks",), True),)
    reasoning_setting = ReasoningSetting(
        ("showThinkingSummaries",), (True,), '"showThinkingSummaries": true'
    )
    reasoning_limit = "With -p, it requests reasoning text only with --thinking-display summarized."
    hook_events = (
        *(SESSION_START, "UserPromptSubmit", *_CALL_STATUSES),
        *("SubagentStart", "SubagentStop", "Stop", "StopFailure", SESSION_END),
    )

    def locate_settings(self, settings: Path | None) -> tuple[Path, Path]:
        home, config_directory = Path.home(), os.environ.get("CLAUDE_CONFIG_DIR")
        user_settings = Path(config_directory or home / ".claude", "settings.json")
        if settings is None or settings == user_settings:
            return Path(config_directory or home, ".claude.json"), user_settings
        # Claude Code reads a project's servers from its .mcp.json, not from a settings file.
        project = settings.parent.parent if settings.parent.name == ".claude" else settings.parent
        return project / ".mcp.json", settings

    @classmethod
    def parse_payload(cls, fields: dict[str, Any]) -> Payload:
        return _parse_payload(fields)

    @classmethod
    def locate_history(cls) -> Path:
        return Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude", "projects")

    @classmethod
    def list_history(cls) -> Iterable[Path]:
        return cls.locate_history().rglob("*.jsonl")


HOST = ClaudeCode
