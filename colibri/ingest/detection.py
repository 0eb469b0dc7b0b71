"""Identify the host that sent a hook payload, without importing any host module."""

from typing import Any

DEFAULT_HOST = "claude-code"


def detect_host(fields: dict[str, Any], configured_host: str | None = None) -> str:
    """Return the name of the host that sent the payload `fields`.

    Several hosts run the hooks in Claude Code's settings, so a payload that identifies its host
    overrides `configured_host`, the value of `--host`.
    """
    event_name, path = fields.get("hook_event_name"), fields.get("transcript_path")
    if "cursor_version" in fields or "conversation_id" in fields:
        return "cursor"
    if "hookEventName" in fields:
        return "vscode"
    if "sessionId" in fields:
        return "copilot"
    if configured_host in ("codex", "gemini"):  # no other host reads their settings
        return configured_host
    file_name = str(path).replace("\\", "/").rpartition("/")[2]
    if file_name.startswith("rollout-"):
        return "codex"
    if "timestamp" not in fields:  # Claude Code and Codex send none
        return configured_host or DEFAULT_HOST
    if file_name.startswith("session-") or str(event_name).startswith(("Before", "After")):
        return "gemini"
    if "tool_use_id" in fields or (path and file_name != "events.jsonl"):
        return "vscode"
    return "vscode" if configured_host == "vscode" else "copilot"
