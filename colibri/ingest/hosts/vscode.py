"""Visual Studio Code: its settings files and hook payloads, as its documentation describes them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from colibri.append.captured import AMBIGUOUS, CapturedEvent
from colibri.ingest import payloads
from colibri.ingest.factory import EventFactory, is_colibri_tool
from colibri.ingest.hosts import Host, Payload, get_config_directory
from colibri.ingest.hosts.copilot import Copilot

TITLE = "VS Code"

_BOUNDARY_EVENTS = ("SessionStart", "UserPromptSubmit", "Stop")


def _parse_call(
    factory: EventFactory, name: str, fields: dict[str, Any]
) -> Sequence[CapturedEvent]:
    tool, input = payloads.pop_text(fields, "tool_name"), fields.get("tool_input")
    id = factory.make_scoped_id(fields["tool_use_id"]) if fields.get("tool_use_id") else None
    if name == "PreToolUse":
        event = factory.make_call_start(id, tool, input)
    else:
        event = factory.make_call_result(id, tool, input, "ok", fields.get("tool_response"))
    server, _, server_tool = tool.removeprefix("mcp_").partition("_")
    is_own_tool = tool.startswith("mcp_") and is_colibri_tool(server, server_tool)
    return payloads.omit_own_call(event, is_own_tool)


class VSCode(Host):
    name = "vscode"
    executable = "code"
    servers_key = "servers"
    hook_events = Copilot.hook_events
    fail_closed_events = Copilot.fail_closed_events
    has_flat_hooks = shares_hooks = True
    reasoning_limit = "VS Code's hooks carry no reasoning, assistant text or token counts."

    def locate_settings(self, settings: Path | None) -> tuple[Path, Path | None]:
        user_settings = get_config_directory("Code") / "User" / "mcp.json"
        if settings not in (None, user_settings):
            # A workspace's hooks are committed, and Copilot denies each call where one is missing.
            return settings or user_settings, None
        return user_settings, Path.home() / ".copilot" / "hooks" / "colibri.json"

    def locate_options(self) -> Path:
        return self.servers_file

    @classmethod
    def parse_payload(cls, fields: dict[str, Any]) -> Payload:
        fields = payloads.convert_keys_to_snake_case(fields)
        name = payloads.pop_text(fields, "hook_event_name", "UnknownEvent")
        factory = payloads.open_factory(cls.name, TITLE, fields)
        id = payloads.make_delivery_id(factory, name, fields)
        events: Sequence[CapturedEvent]
        if name in ("PreToolUse", "PostToolUse") and fields.get("tool_name"):
            events = _parse_call(factory, name, fields)
        elif name == "UserPromptSubmit":
            prompt = payloads.pop_text(fields, "prompt")
            events = [factory.make_prompt(id, prompt, identity=AMBIGUOUS)]
        else:
            events = [payloads.make_session_event(factory, id, name, fields, identity=AMBIGUOUS)]
        return Payload(name, factory.session_id, factory.cwd, events, name in _BOUNDARY_EVENTS)

    @classmethod
    def format_reply(cls, payload: Payload, session_context: str | None) -> str:
        return payloads.format_context_reply(session_context)


HOST = VSCode
