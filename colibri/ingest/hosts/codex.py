"""Codex: its settings files, hook payloads and tool results."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from colibri.append.captured import AMBIGUOUS, ANONYMOUS, CapturedEvent
from colibri.ingest import payloads
from colibri.ingest.factory import EventFactory, is_colibri_tool
from colibri.ingest.hosts import Host, Payload, ReasoningSetting

TITLE = "Codex"

_BOUNDARY_EVENTS = (
    *("SessionStart", "UserPromptSubmit", "SubagentStart", "SubagentStop"),
    *("Stop", "Interrupt", "SessionEnd"),
)
_EXIT_CODE_PATTERN = r"(?m)^(?:Exit code:|Process exited with code) (-?[0-9]{1,10})$"
_OUTCOME_PATTERNS = {
    "interrupted": r"(?:Wall time: .*\n)?aborted(?: by user|$)|Script terminated",
    "denied": (
        r"(?:exec command|patch|user) rejected|(?:Command|Tool call) blocked by|rejected by user"
        r"|(?s:exec_command failed.*?Rejected\(|`.*?` rejected: )"
    ),
    "error": (
        r"apply_patch verification failed|failed (?:in|to) |execution error"
        r"|unsupported (?:custom tool )?call|\w+ failed(?: for|:)|err: "
    ),
}


def is_own_tool(tool: str) -> bool:
    server, _, name = tool.removeprefix("mcp__").partition("__")
    return tool.startswith("mcp__") and is_colibri_tool(server, name)


def normalize_tool_name(name: str, namespace: str = "") -> str:
    """Return the name that hooks give to a tool, except that they prefix "collaboration"."""
    if namespace.startswith("mcp__"):
        return f"{namespace.rstrip('_')}__{name.lstrip('_')}"
    return re.sub("^(?:collaboration|functions|multi_agent_v1)(?=.)", "", namespace + name)


def parse_call_output(tool: str, output: Any) -> tuple[str, Any, int | None]:
    """Return the status, output and exit code of a call from the output sent to the model."""
    status, exit_code = "ok", None
    decoded = payloads.decode_embedded_json(output) if tool in ("Bash", "apply_patch") else None
    if isinstance(decoded, dict) and isinstance(decoded.get("metadata"), dict):
        output, exit_code = decoded.get("output"), decoded["metadata"].get("exit_code")
    elif isinstance(output, dict):
        status = "error" if output.get("isError") or output.get("success") is False else "ok"
    elif isinstance(output, str):
        # Only the header is Codex's own text. The command's output may imitate it.
        header, separator, body = output.partition("\nOutput:\n")
        has_header = tool in ("Bash", "apply_patch", "write_stdin")
        if (
            has_header
            and not output.startswith("Script ")
            and (match := re.search(_EXIT_CODE_PATTERN, header))
        ):
            output, exit_code = body if separator else "", int(match[1])
        else:
            is_script_error = output.startswith("Script failed")
            message = output.rpartition("Script error:\n")[2] if is_script_error else output
            matches = (key for key, text in _OUTCOME_PATTERNS.items() if re.match(text, message))
            status = next(matches, "error" if is_script_error else "ok")
    status = "error" if exit_code else status
    exit_code = None if tool == "apply_patch" else exit_code
    return status, output if status == "ok" else {"error": output}, exit_code


def _parse_call(
    factory: EventFactory, event_name: str, fields: dict[str, Any]
) -> Sequence[CapturedEvent]:
    tool = normalize_tool_name(payloads.pop_text(fields, "tool_name"))
    input = fields.get("tool_input")
    id = factory.qualify_id(fields["tool_use_id"]) if fields.get("tool_use_id") else None
    # The transcript may name a call that a script made only by the script's id.
    identity = ANONYMOUS if not id or tool in ("Bash", "apply_patch") else None
    if event_name == "PreToolUse":
        event = factory.make_call_start(id, tool, input, identity=identity)
    else:
        response = fields.get("tool_response")
        # A command's response is its bare output. Only the transcript has its exit code.
        outcome = ("ok", response, None) if tool == "Bash" else parse_call_output(tool, response)
        event = factory.make_call_result(id, tool, input, *outcome, identity=identity)
    return payloads.omit_own_call(event, is_own_tool(tool))


def _parse_prompt(factory: EventFactory, text: str) -> CapturedEvent:
    """Return the prompt `text`. A turn has several if the user adds input during it."""
    turn_id = factory.context.get("turn_id")
    return make_prompt(factory, factory.qualify_id(turn_id) if turn_id else None, text)


def make_prompt(factory: EventFactory, id: str | None, text: str) -> CapturedEvent:
    """Return the user's prompt, or a notification if an agent gave `text` to its subagent."""
    if "subagent" in factory.context:
        return factory.make_notification(id, "SubagentPrompt", {"prompt": text}, identity=AMBIGUOUS)
    return factory.make_prompt(id, text, identity=AMBIGUOUS)


def _locate_home() -> Path:
    return Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex")


class Codex(Host):
    name = executable = "codex"
    servers_key = "mcp_servers"
    token_reference = None
    token_variable_key = "bearer_token_env_var"
    hook_events = (*_BOUNDARY_EVENTS, "PreToolUse", "PostToolUse")
    hook_timeout_limits = dict.fromkeys(("SessionEnd", "Interrupt"), 3)
    manual_steps = ("Run /hooks in Codex and trust Colibri's hooks; until then it skips them.",)
    disabling_settings = ((("features", "hooks"), False), (("features", "codex_hooks"), False))
    reasoning_setting = ReasoningSetting(
        ("model_reasoning_summary",),
        ("auto", "concise", "detailed"),
        'model_reasoning_summary = "detailed"',
    )

    def locate_settings(self, settings: Path | None) -> tuple[Path, Path]:
        settings = settings or _locate_home() / "config.toml"
        if settings.suffix == ".json":
            return settings.with_name("config.toml"), settings
        return settings, settings.with_name("hooks.json")

    def locate_options(self) -> Path:
        return self.servers_file

    def locate_approval(self, json_path: tuple[str | int, ...]) -> tuple[str, ...]:
        _, event, group_index, _, hook_index = json_path
        label = payloads.convert_to_snake_case(str(event)).removeprefix("_")
        return "hooks", "state", f"{self.hooks_file}:{label}:{group_index}:{hook_index}"

    def is_approval_valid(self, approval: dict[str, Any]) -> bool:
        return bool(approval.get("trusted_hash")) and approval.get("enabled") is not False

    @classmethod
    def parse_payload(cls, fields: dict[str, Any]) -> Payload:
        name = payloads.pop_text(fields, "hook_event_name", "UnknownEvent")
        factory = payloads.open_factory(cls.name, TITLE, fields)
        paths = payloads.list_paths(
            factory.context.get("transcript_path"), fields.get("agent_transcript_path")
        )
        events: Sequence[CapturedEvent]
        if name in ("PreToolUse", "PostToolUse") and fields.get("tool_name"):
            events = _parse_call(factory, name, fields)
        elif name == "UserPromptSubmit":
            events = [_parse_prompt(factory, payloads.pop_text(fields, "prompt"))]
        else:
            # The transcript supplies messages, but an ephemeral session has none.
            text = None if paths else payloads.pop_text(fields, "last_assistant_message")
            events = [factory.make_message(None, text)] if text else []
            events = [*events, payloads.make_session_event(factory, None, name, fields)]
        is_boundary = name in _BOUNDARY_EVENTS
        return Payload(name, factory.session_id, factory.cwd, events, is_boundary, paths)

    @classmethod
    def format_reply(cls, payload: Payload, session_context: str | None) -> str:
        return payloads.format_context_reply(session_context)

    @classmethod
    def locate_history(cls) -> Path:
        return _locate_home()

    @classmethod
    def list_history(cls) -> Iterable[Path]:
        for directory in "sessions", "archived_sessions":
            yield from (cls.locate_history() / directory).rglob("rollout-*.jsonl*")


HOST = Codex
