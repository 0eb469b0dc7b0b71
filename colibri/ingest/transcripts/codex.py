"""Codex's rollout files.

A rollout holds most things twice: as a `response_item`, which the model saw, and as an `event_msg`,
which the user saw. Text comes from the former, and exit codes from the latter.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from colibri.append.captured import AMBIGUOUS, CapturedEvent
from colibri.ingest.hosts.codex import TITLE, make_prompt
from colibri.ingest.payloads import get_object, search_lines
from colibri.ingest.transcripts import UnknownLine
from colibri.ingest.transcripts.calls import Call
from colibri.ingest.transcripts.codex_calls import ITEM_STATUSES, CodexCallReader

_Line = dict[str, Any]
_Events = Iterable[CapturedEvent]

_INJECTED_TEXT = re.compile(r"\s*(?:</?[a-z_]+[ >]|# AGENTS\.md|Warning: )")
_UUID_CHARS = 36
_UUID_V7 = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-7[0-9a-f-]{21}")
_CALL_ITEMS = {
    "exec_command_end": "CommandExecution",
    "patch_apply_end": "FileChange",
    "mcp_tool_call_end": "McpToolCall",
}
_LIFECYCLE_TYPES = {
    *("compacted", "thread_rolled_back", "thread_goal_updated", "error", "stream_error"),
    *("entered_review_mode", "exited_review_mode", "EnteredReviewMode", "ExitedReviewMode"),
}
_IGNORED_TYPES = {
    # Settings and bookkeeping.
    *("additional_tools", "configuration_update", "dynamic_tools_updated", "ghost_snapshot"),
    *("inter_agent_communication_metadata", "raw_response_completed", "retained_context"),
    *("security_risk_score", "state", "thread_name_updated", "thread_settings_applied"),
    *("world_state", "guardian_assessment", "undo_completed", "item_started"),
    # Copies of what another line holds.
    *("SubAgentActivity", "sub_agent_activity", "CollabAgentToolCall", "collab_agent_spawn_end"),
    *("agent_reasoning", "agent_reasoning_raw_content", "compaction", "compaction_summary"),
    *("context_compacted", "context_compaction", "image_generation_end", "web_search_end"),
    *("view_image_tool_call", "dynamic_tool_call_request", "dynamic_tool_call_response"),
    *("collab_agent_interaction_end", "collab_waiting_end", "collab_close_end"),
    *("collab_resume_end", "AgentMessage", "ContextCompaction", "DynamicToolCall", "Extension"),
    *("FunctionCallOutput", "HookPrompt", "ImageGeneration", "ImageView", "Plan", "Reasoning"),
    "WebSearch",
}


class CodexReader(CodexCallReader):
    source, title = "codex", TITLE

    @classmethod
    def find_session_id(cls, line: _Line) -> str | None:
        meta = line.get("payload") if line.get("type") == "session_meta" else None
        meta = line if _is_bare_header(line) else meta
        if not (isinstance(meta, dict) and meta.get("id")):
            return "" if line.get("type") in ("response_item", "event_msg") else None
        parent_id = _get_parent_id(meta)
        return str((meta.get("session_id") or parent_id) if parent_id else meta["id"])

    def parse_line(self, line: _Line) -> _Events:
        self.factory.occurred_at = line.get("timestamp") or self.factory.occurred_at
        if not self.factory.session_id:  # the header is corrupt; the file's name ends with the id
            self.factory.session_id = self.path.stem[-_UUID_CHARS:]
        if _is_bare_header(line):
            line = {"type": "session_meta", "payload": line}
        kind = line.get("type") or line["record_type"]
        payload = line.get("payload", line)  # the first versions wrote items without an envelope
        if kind in ("response_item", "event_msg"):
            is_event, kind = kind == "event_msg", payload.get("type", "message")
            if is_event and kind == "agent_message":
                return ()
            if kind == "item_completed":
                payload, kind = payload["item"], payload["item"]["type"]
        self.link_subagent(self._find_spawning_call)
        events = list(self._parse_payload(kind, payload))
        is_inherited = line.get("ordinal", 0) < self.state.get("first_ordinal", 0)
        if is_inherited or self.state.get("is_inherited_turn"):  # the parent's file has the line
            self.open_calls.clear()
            return ()
        return events

    def _parse_payload(self, kind: str, payload: _Line) -> _Events:
        match kind:
            case "session_meta":
                self._start_thread(payload)
            case "task_started" | "turn_started" | "turn_context":
                return self._start_turn(payload)
            case "task_complete" | "task_completed" | "turn_complete" | "turn_aborted":
                return self._end_turn(kind, payload)
            case "message":
                return self._parse_message(payload)
            case "user_message" | "UserMessage":
                return self._make_prompt(payload.get("message") or _join_text(payload, ""))
            case "agent_message" | "inter_agent_communication" | "realtime_item":
                return [
                    self.factory.make_notification(self._make_item_id(kind, payload), kind, payload)
                ]
            case "reasoning":
                text = _join_text(payload) or _join_text({"content": payload.get("summary")})
                id = self._make_item_id(kind, payload)
                return [self.factory.make_reasoning(id, text, identity=AMBIGUOUS)] if text else ()
            case "function_call" | "custom_tool_call" | "local_shell_call" | "tool_search_call":
                return self.parse_call(payload)
            case "function_call_output" | "custom_tool_call_output" | "tool_search_output":
                return self.parse_output(payload)
            case "web_search_call" | "image_generation_call":
                input = payload.get("action") or {"prompt": payload.get("revised_prompt")}
                call = Call(self._make_item_id(kind, payload), kind.removesuffix("_call"), input)
                return self.make_result(
                    call, ITEM_STATUSES.get(payload.get("status", ""), "ok"), None
                )
            case "CommandExecution" | "FileChange" | "McpToolCall":
                return self.parse_completed_item(kind, payload)
            case _ if kind in _CALL_ITEMS:
                return self.parse_completed_item(_CALL_ITEMS[kind], payload)
            case "token_usage_record":
                self.state["has_usage_records"] = True
                id = self.factory.qualify_id(payload["response_id"])
                return [self._make_model_call(id, payload.get("model"), payload["usage"])]
            case "token_count":
                return self._parse_token_count(payload.get("info"))
            case _ if kind in _LIFECYCLE_TYPES:
                fields = {k: v for k, v in payload.items() if not k.endswith("_history")}
                status = "error" if kind.endswith("error") else "ok"
                id = self._make_item_id(kind, payload)
                return [self.factory.make_lifecycle(id, kind, fields, status=status)]
            case _ if kind not in _IGNORED_TYPES:
                raise UnknownLine(kind)
        return ()

    def _start_thread(self, meta: _Line) -> None:
        state, factory = self.state, self.factory
        state["origin_id"] = str(meta["id"])
        if "thread_id" in state:  # a fork replays its parent, starting with the parent's header
            return
        state["thread_id"] = state["origin_id"]
        factory.session_id = str(self.find_session_id({"type": "session_meta", "payload": meta}))
        factory.cwd = meta.get("cwd")
        if parent_id := _get_parent_id(meta):
            factory.context["subagent"], state["parent_id"] = state["thread_id"], parent_id
            state["first_ordinal"] = int(meta.get("subagent_history_start_ordinal") or 0)

    def _start_turn(self, payload: _Line) -> Iterator[CapturedEvent]:
        state = self.state
        self.factory.cwd = payload.get("cwd") or self.factory.cwd
        state["model"] = payload.get("model") or state.get("model")
        turn_id = str(payload.get("turn_id") or "")
        if turn_id in ("", self.factory.context.get("turn_id")):
            return
        yield from self.interrupt_calls()
        self.factory.context["turn_id"], state["counts"] = turn_id, {}
        if "parent_id" in state and _UUID_V7.fullmatch(turn_id):  # which sorts by time
            state["is_inherited_turn"] = turn_id[:13] < state["thread_id"][:13]

    def _end_turn(self, kind: str, payload: _Line) -> Iterator[CapturedEvent]:
        yield from self.interrupt_calls()
        if kind == "turn_aborted" or payload.get("error"):
            status = "error" if payload.get("error") else "interrupted"
            yield self.factory.make_lifecycle(
                self._make_item_id(kind), kind, payload, status=status
            )

    def _get_turn_key(self) -> str:
        """Return an id of the turn that is equal in a thread and in the forks that replay it."""
        turn_id = self.factory.context.get("turn_id")
        return (
            self.factory.qualify_id(turn_id)
            if turn_id
            else str(self.state.get("origin_id", self.factory.session_id))
        )

    def _make_item_id(self, kind: str, payload: _Line | None = None) -> str:
        """Return the id in `payload`, or else one from the item's position in its turn."""
        counts = self.state.setdefault("counts", {})
        counts[kind] = counts.get(kind, 0) + 1
        if id := (payload or {}).get("id"):
            return self.factory.qualify_id(id)
        return f"{self._get_turn_key()}/{kind}/{counts[kind]}"

    def _parse_message(self, payload: _Line) -> _Events:
        if payload["role"] == "assistant":
            id, text = self._make_item_id("message", payload), _join_text(payload, "")
            return [self.factory.make_message(id, text, identity=AMBIGUOUS)] if text else ()
        if payload["role"] != "user":
            return ()
        metadata = payload.get("internal_chat_message_metadata_passthrough") or {}
        if not any(
            kind.startswith("user.") for kind in metadata.get("content_item_kinds", ["user."])
        ):
            return ()
        self.state["prompt_count"] = self.state.get("prompt_count", 0) + 1
        # A typed prompt that resembles injected text is recorded from its `event_msg`.
        texts = (block.get("text") or "" for block in payload["content"])
        return self._make_prompt("".join(text for text in texts if not _INJECTED_TEXT.match(text)))

    def _make_prompt(self, text: str) -> _Events:
        id = self._get_turn_key()
        if "turn_id" not in self.factory.context:
            id += f"/{self.state.get('prompt_count', 0)}"
        return [make_prompt(self.factory, id, text)] if text else ()

    def _parse_token_count(self, info: _Line | None) -> _Events:
        """Return the model call in a cumulative count. The same count is often repeated."""
        if not info or self.state.get("has_usage_records"):
            return ()
        total = info.get("total_token_usage") or info["last_token_usage"]
        total = {key: int(value) for key, value in total.items() if key.endswith("_tokens")}
        previous, self.state["total"] = self.state.get("total", {}), total
        usage = info.get("last_token_usage") or {
            key: max(0, count - previous.get(key, 0)) for key, count in total.items()
        }
        if total == previous or not (usage.get("input_tokens") or usage.get("output_tokens")):
            return ()
        id = f"{self._get_turn_key()}/{total.get('input_tokens')}+{total.get('output_tokens')}"
        return [self._make_model_call(id, info.get("model"), usage)]

    def _make_model_call(self, id: str, model: str | None, usage: _Line) -> CapturedEvent:
        read_count = usage.get("cached_input_tokens", 0)
        write_count = usage.get("cache_write_input_tokens", 0)
        return self.factory.make_model_call(
            id,
            model or self.state.get("model"),
            input_tokens=max(0, usage.get("input_tokens", 0) - read_count - write_count),
            output_tokens=usage.get("output_tokens", 0),
            cache_read_tokens=read_count,
            cache_write_tokens=write_count,
        )

    def _find_rollout(self, thread_id: str) -> Path | None:
        """Return the file of `thread_id`, in this day's directory or else in another day's."""
        if not re.fullmatch(r"[\w-]+", thread_id):
            return None
        name, parents = f"rollout-*-{thread_id}.jsonl", self.path.parents
        path = next(parents[0].glob(name), None)
        if not path and len(parents) > 3 and parents[3].name == "sessions":
            path = next(parents[3].glob(f"*/*/*/{name}"), None)
        return path if path and path.is_file() else None

    def _find_spawning_call(self) -> str | None:
        """Return the id of the call that started this thread. Only its parent's file has it."""
        path = self._find_rollout(self.state["parent_id"])
        for line in search_lines(path, self.state["thread_id"]) if path else ():
            payload = get_object(line, "payload")
            item_id = get_object(payload, "item").get("id")
            if id := payload.get("call_id") or payload.get("event_id") or item_id:
                return self.factory.qualify_id(id)
        return None


def _is_bare_header(line: _Line) -> bool:
    return "instructions" in line and "id" in line and "type" not in line


def _get_parent_id(meta: _Line) -> str | None:
    """Return the parent's thread id if `meta` is a subagent's header."""
    value: Any = meta
    for key in "source", "subagent", "thread_spawn", "parent_thread_id":
        value = value.get(key) if isinstance(value, dict) else None
    parent_id = meta.get("parent_thread_id") or value
    return str(parent_id) if parent_id else None


def _join_text(payload: _Line, separator: str = "\n\n") -> str:
    return separator.join(
        filter(None, (block.get("text") for block in payload.get("content") or ()))
    )


READER = CodexReader
