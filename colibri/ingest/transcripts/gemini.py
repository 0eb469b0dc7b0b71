"""Gemini CLI's chat files: one JSON object, or JSON Lines that repeat a message to update it."""

import glob
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from colibri.append.captured import AMBIGUOUS, ANONYMOUS, CapturedEvent
from colibri.core.logs import get_logger
from colibri.core.sanitize import parse_json
from colibri.ingest.factory import is_colibri_tool
from colibri.ingest.hosts.gemini import TITLE, extract_prompt, join_parts, parse_tool_response
from colibri.ingest.payloads import search_lines
from colibri.ingest.transcripts import UnknownLine
from colibri.ingest.transcripts.calls import Call, CallReader

_Line = dict[str, Any]

_FINAL_STATUSES = ("success", "error", "cancelled")
_SETUP_REPLIES = ("Got it. Thanks for the context!", "Got it. Thanks for the additional context!")

logger = get_logger("ingest")


class GeminiReader(CallReader):
    source, title = "gemini", TITLE

    @classmethod
    def find_session_id(cls, line: _Line) -> str | None:
        is_header = "projectHash" in line or "startTime" in line or "messages" in line
        if is_header and line.get("sessionId"):
            return str(line["sessionId"])
        return "" if line.get("type") == "gemini" else None

    @classmethod
    def split_document(cls, document: _Line) -> Iterable[_Line]:
        header = {key: value for key, value in document.items() if key != "messages"}
        return [{"projectHash": None, **header}, *document.get("messages", ())]

    def list_related_paths(self) -> Iterable[Path]:
        """Return the files in the directory that is named after this session."""
        id_prefix = self.path.stem.rpartition("-")[2]
        if not (self.path.name.startswith("session-") and id_prefix.isalnum()):
            return ()
        return sorted(self.path.parent.glob(f"{id_prefix}*/*.json*"))

    def parse_line(self, line: _Line) -> Iterator[CapturedEvent]:
        self.factory.session_id = self.factory.session_id or self.path.stem  # a corrupt header
        self.link_subagent(self._find_spawning_call)
        if "type" in line:
            yield from self._parse_message(line)
        elif "$rewindTo" in line:
            count = self.state["rewind_count"] = self.state.get("rewind_count", 0) + 1
            id, input = self.factory.make_scoped_id(f"rewind/{count}"), {"to": line["$rewindTo"]}
            yield self.factory.make_lifecycle(id, "Rewind", input, identity=AMBIGUOUS)
        elif "$set" in line or "sessionId" in line:
            yield from self._parse_metadata(line.get("$set", line))
        elif "$patch" not in line:  # it shortens the model's history, and changes no past event
            raise UnknownLine(next(iter(line), "{}"))

    def _parse_metadata(self, fields: _Line) -> Iterator[CapturedEvent]:
        factory = self.factory
        if "sessionId" in fields and "thread_id" not in self.state:
            factory.session_id = self.state["thread_id"] = str(fields["sessionId"])
            factory.occurred_at = fields.get("startTime")
            factory.cwd = self._find_cwd(fields.get("projectHash"))
            if fields.get("kind") == "subagent":
                factory.context["subagent"] = factory.session_id
                self.state["started_at"] = fields.get("startTime", "")
                if self.path.parent.parent.name == "chats":
                    factory.session_id = self.path.parent.name
        if subagent := fields.get("subagentMetadata"):
            factory.session_id = subagent.get("parentSessionId") or factory.session_id
            if call_id := subagent.get("parentCallId"):
                factory.parent_call_id = factory.qualify_id(call_id)
        for message in fields.get("messages", ()):
            yield from self._parse_message(message)

    def _find_spawning_call(self) -> str | None:
        """Return the id of the call that ran this subagent, from the session's own file."""
        directory = self.path.parent
        candidates: list[str] = []
        for path in directory.parent.glob(f"session-*-{glob.escape(directory.name[:8])}.jsonl"):
            for line in search_lines(path, '"toolCalls"'):
                calls = line.get("toolCalls") or ()
                for call in calls:
                    if call.get("agentId") == self.state["thread_id"]:
                        return self.factory.qualify_id(call["id"])
                if calls and line.get("timestamp", "") <= self.state["started_at"]:
                    candidates = [
                        call["id"] for call in calls if call["name"] == "invoke_agent"
                    ] or candidates
        # A call names its subagent only when it returns. Before that, it is the latest one.
        return self.factory.qualify_id(candidates[0]) if len(candidates) == 1 else None

    def _find_cwd(self, project_hash: str | None) -> str | None:
        """Return the project's directory. A chat holds only its hash, so read the registries."""
        chats = next((path for path in self.path.parents[:2] if path.name == "chats"), None)
        if chats is None:
            return None
        try:
            if (marker := chats.parent / ".project_root").is_file():
                return marker.read_text(encoding="utf-8").strip()
            registry = chats.parent.parent.parent / "projects.json"
            for path, name in parse_json(registry.read_bytes())["projects"].items():
                path_hash = hashlib.sha256(path.encode()).hexdigest()
                if name == chats.parent.name or path_hash == project_hash:
                    return str(path)
        except (OSError, ValueError, KeyError) as error:
            logger.debug("The project of %s is unknown: %r", self.path, error)
        return None

    def _parse_message(self, message: _Line) -> Iterator[CapturedEvent]:
        factory, kind = self.factory, message["type"]
        factory.occurred_at = message.get("timestamp") or factory.occurred_at
        count = self.state["message_count"] = self.state.get("message_count", 0) + 1
        id, text = factory.qualify_id(message.get("id", count)), join_parts(message.get("content"))
        if kind == "gemini":
            yield from self._parse_response(id, text, message)
        elif kind in ("info", "warning", "error"):
            status = "error" if kind == "error" else "ok"
            yield factory.make_notification(id, kind, {"text": text}, status=status)
        elif kind != "user":
            raise UnknownLine(kind)
        elif not (prompt := extract_prompt(text)):
            return  # the session's context, or tool results, which their calls hold too
        elif prompt.startswith("<state_snapshot>"):
            yield factory.make_notification(id, "Compression", {"text": prompt})
        elif "subagent" in factory.context:
            yield factory.make_notification(id, "SubagentPrompt", {"prompt": prompt})
        else:
            yield from self.interrupt_calls()
            yield factory.make_prompt(id, prompt, identity=ANONYMOUS)

    def _parse_response(self, id: str, text: str, message: _Line) -> Iterator[CapturedEvent]:
        factory = self.factory
        for index, thought in enumerate(message.get("thoughts") or ()):
            subject, description = thought.get("subject"), thought.get("description") or ""
            reasoning = f"**{subject}** {description}" if subject else description
            yield factory.make_reasoning(f"{id}/{index}", reasoning)
        if text.strip() and text not in _SETUP_REPLIES:
            yield factory.make_message(id, text)
        if tokens := message.get("tokens"):
            counts = {key: count or 0 for key, count in tokens.items()}
            cached_count = counts.get("cached", 0)
            yield factory.make_model_call(
                id,
                message.get("model"),
                input_tokens=max(0, counts.get("input", 0) - cached_count) + counts.get("tool", 0),
                output_tokens=counts.get("output", 0) + counts.get("thoughts", 0),
                cache_read_tokens=cached_count,
            )
        for index, call in enumerate(message.get("toolCalls") or ()):
            call_id = call.get("id") if "subagent" not in factory.context else None
            yield from self._parse_call(factory.qualify_id(call_id or f"{id}/{index}"), call)

    def _parse_call(self, id: str, record: _Line) -> Iterator[CapturedEvent]:
        name, _, server = (
            str(record.get("displayName")).removesuffix(" MCP Server)").partition(" (")
        )
        call = Call(
            id, record["name"], record.get("args"), is_colibri_tool(server, name), ANONYMOUS
        )
        yield from self.start_call(call)
        if record.get("status") not in _FINAL_STATUSES:
            return
        del self.open_calls[id]
        parts: Any = record.get("result") or []
        responses = (
            part["functionResponse"].get("response") or {}
            for part in (parts if isinstance(parts, list) else [parts])
            if "functionResponse" in part
        )
        response: _Line = next(responses, {})
        content, error = response.get("output") or join_parts(parts), response.get("error")
        if record["status"] != "success" and not error:
            error = content or record.get("resultDisplay") or record["status"]
        status, output, exit_code = parse_tool_response(call.tool, content, error)
        status = "interrupted" if (record["status"], status) == ("cancelled", "error") else status
        occurred_at = record.get("timestamp") or self.factory.occurred_at
        yield from self.make_result(call, status, output, exit_code, occurred_at=occurred_at)


READER = GeminiReader
