"""Copilot CLI's `events.jsonl`, which also holds the events of the session's subagents."""

from collections.abc import Iterable, Iterator
from typing import Any

from colibri.append.captured import ANONYMOUS, CapturedEvent
from colibri.ingest.hosts.copilot import TITLE, is_own_tool, normalize_tool_name, parse_tool_result
from colibri.ingest.payloads import decode_embedded_json, get_object
from colibri.ingest.transcripts import UnknownLine
from colibri.ingest.transcripts.calls import Call, CallReader

_Line = dict[str, Any]
_Events = Iterable[CapturedEvent]

_USAGE_KEYS = ("inputTokens", "outputTokens", "cacheReadTokens", "cacheWriteTokens")
_NOTIFICATION_TYPES = ("session.info", "session.warning", "system.notification")
_LIFECYCLE_STATUSES = {
    **dict.fromkeys(("session.error", "subagent.failed"), "error"),
    **dict.fromkeys(("session.compaction_complete", "session.context_cleared"), "ok"),
    **dict.fromkeys(("session.handoff", "session.mode_changed", "session.model_change"), "ok"),
    **dict.fromkeys(("session.permissions_changed", "session.task_complete"), "ok"),
    **dict.fromkeys(("session.truncation", "session.snapshot_rewind", "skill.invoked"), "ok"),
    "skill.invoked_ref": "ok",
    "abort": "interrupted",
}
_IGNORED_PREFIXES = (
    # Settings and bookkeeping.
    *("assistant.turn_", "assistant.fusion_", "hook.", "instruction.", "mcp.", "system.message"),
    *("session.auto", "session.binary_asset", "session.canvas.", "session.compaction_start"),
    *("session.completion_receipt", "session.fusion_", "session.journal_link"),
    *("session.mode_notice", "session.model_deselected", "session.permission_recovery"),
    *("session.plan_changed", "session.remote_", "session.schedule_", "session.session_limits"),
    *("session.usage_checkpoint", "session.workspace_file_changed", "skill.context_"),
    *("subagent.configured", "subagent.selected", "subagent.deselected", "tool_search."),
    # Copies of what a call's start and result hold.
    *("external_tool.", "human_response.", "permission.", "subagent.completed"),
)


class CopilotReader(CallReader):
    source, title = "copilot", TITLE

    @classmethod
    def find_session_id(cls, line: _Line) -> str | None:
        if line.get("type") == "session.start":
            return str(get_object(line, "data").get("sessionId") or "")
        return "" if line.get("type") in ("user.message", "assistant.message") else None

    def parse_line(self, line: _Line) -> _Events:
        factory, state = self.factory, self.state
        kind, data, agent_id = line["type"], line.get("data") or {}, line.get("agentId")
        if not factory.session_id:  # the header is corrupt
            is_named_by_directory = self.path.name == "events.jsonl"
            factory.session_id = self.path.parent.name if is_named_by_directory else self.path.stem
        state["line_count"] = state.get("line_count", 0) + 1
        id = factory.qualify_id(line.get("id") or state["line_count"])
        factory.occurred_at = line.get("timestamp") or factory.occurred_at
        if kind == "subagent.started" and agent_id:
            state.setdefault("parents", {})[agent_id] = data["toolCallId"]
        parent_id = data.get("parentToolCallId") or state.get("parents", {}).get(agent_id)
        factory.parent_call_id = factory.qualify_id(parent_id) if parent_id else None
        factory.context = {"subagent": agent_id or parent_id} if agent_id or parent_id else {}
        match kind:
            case "session.start" | "session.resume" | "session.context_changed":
                factory.cwd = (data.get("context") or data).get("cwd") or factory.cwd
                return self.interrupt_calls() if kind == "session.resume" else ()
            case "user.message":
                return [self._parse_user_message(id, data)]
            case "assistant.message" | "assistant.reasoning":
                return self._parse_response(id, kind, data)
            case "tool.execution_start" | "tool.user_requested":
                return self._start_call(data)
            case "tool.execution_complete":
                return self._end_call(data)
            case "permission.completed":
                call = self.open_calls.get(factory.qualify_id(data.get("toolCallId")))
                outcome = (data.get("result") or {}).get("kind", "")
                if call and outcome.startswith("denied"):
                    return self.make_result(call, "denied", {"error": outcome})
            case "session.usage_record":
                state["has_usage_records"], usage = True, data["usage"]
                return [self._count_usage(usage.get("apiCallId") or id, usage.get("model"), usage)]
            case "session.shutdown":
                return [*self.interrupt_calls(), *self._parse_totals(id, data)]
            case _ if kind in _NOTIFICATION_TYPES:
                return [factory.make_notification(id, kind, data)]
            case _ if status := _LIFECYCLE_STATUSES.get(kind):
                event = factory.make_lifecycle(id, kind, data, status=status)
                return [*(self.interrupt_calls() if kind == "abort" else ()), event]
            case _ if kind != "subagent.started" and not kind.startswith(_IGNORED_PREFIXES):
                raise UnknownLine(kind)
        return ()

    def _parse_user_message(self, id: str, data: _Line) -> CapturedEvent:
        factory, text = self.factory, data["content"]
        if factory.context:
            return factory.make_notification(id, "SubagentPrompt", {"prompt": text})
        if data.get("source") not in (None, "user") or data.get("isAutopilotContinuation"):
            input = {"text": text, "source": data.get("source")}
            return factory.make_notification(id, "user.message", input)
        return factory.make_prompt(id, text, identity=ANONYMOUS)

    def _parse_response(self, id: str, kind: str, data: _Line) -> Iterator[CapturedEvent]:
        if kind == "assistant.reasoning":
            self.state["has_reasoning_lines"] = True
            yield self.factory.make_reasoning(id, data["content"])
            return
        if data.get("reasoningText") and not self.state.pop("has_reasoning_lines", False):
            yield self.factory.make_reasoning(id, data["reasoningText"])
        if (data.get("content") or "").strip():
            yield self.factory.make_message(id, data["content"])
        self.state["model"] = data.get("model") or self.state.get("model")
        if data.get("outputTokens") and not self.state.get("has_usage_records"):
            yield self._count_usage(id, self.state["model"], data)

    def _start_call(self, data: _Line) -> _Events:
        id = self.factory.qualify_id(data["toolCallId"])
        tool = normalize_tool_name(data.get("toolName", "unknown"))
        input = decode_embedded_json(data.get("arguments"))
        return self.start_call(Call(id, tool, input, is_own_tool(tool), ANONYMOUS))

    def _end_call(self, data: _Line) -> _Events:
        id = self.factory.qualify_id(data["toolCallId"])
        call = self.open_calls.pop(id, None) or Call(id)
        result, error = data.get("result"), data.get("error") or {}
        text = error.get("message") or (
            result.get("content") if isinstance(result, dict) else result
        )
        result_type = "success"
        if data.get("success") is False:
            result_type = "denied" if call.has_result else error.get("code") or "failure"
        return self.make_result(call, *parse_tool_result(call.tool, result_type, text))

    def _count_usage(self, id: str, model: str | None, usage: _Line) -> CapturedEvent:
        """Return the model call `id`, and add its counts to those that `_parse_totals` omits."""
        counts = [int(usage.get(key) or 0) for key in _USAGE_KEYS]
        last_id, last_counts = self.state.get("last_call", (None, None))
        repeated = last_counts if id == last_id else [0] * len(counts)
        self.state["last_call"] = [id, counts]
        sums = self.state.setdefault("counted", {}).setdefault(model or "", [0] * len(counts))
        sums[:] = [sum + new - old for sum, new, old in zip(sums, counts, repeated, strict=True)]
        return self._make_model_call(id, model, counts)

    def _parse_totals(self, id: str, data: _Line) -> Iterator[CapturedEvent]:
        """Yield the tokens that only a shutdown reports. Early versions have no other counts."""
        counted, reported = self.state.pop("counted", {}), self.state.setdefault("reported", {})
        zeros = [0] * len(_USAGE_KEYS)
        for model, metrics in (data.get("modelMetrics") or {}).items():
            totals = [int(metrics["usage"].get(key) or 0) for key in _USAGE_KEYS]
            previous, reported[model] = reported.get(model, zeros), totals
            if any(new < old for new, old in zip(totals, previous, strict=True)):
                previous = zeros  # the counters started again when the session resumed
            sums = counted.get(model) or counted.pop("", zeros)
            rest = [max(0, a - b - c) for a, b, c in zip(totals, previous, sums, strict=True)]
            if any(rest):
                yield self._make_model_call(f"{id}/{model}", model, rest)

    def _make_model_call(self, id: str, model: str | None, counts: list[int]) -> CapturedEvent:
        input_count, output_count, read_count, write_count = counts
        return self.factory.make_model_call(
            self.factory.qualify_id(id),
            model,
            input_tokens=max(0, input_count - read_count - write_count),
            output_tokens=output_count,
            cache_read_tokens=read_count,
            cache_write_tokens=write_count,
        )


READER = CopilotReader
