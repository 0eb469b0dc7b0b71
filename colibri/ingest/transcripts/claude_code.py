"""Claude Code's transcripts: one JSON object per line, and one line per content block."""

import mmap
import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from colibri.append.captured import AMBIGUOUS, CapturedEvent
from colibri.core.logs import get_logger
from colibri.core.sanitize import parse_json
from colibri.ingest.hosts import claude_code as host
from colibri.ingest.transcripts import TranscriptReader, UnknownLine

_IGNORED_LINE_TYPES = frozenset(
    """agent-color agent-name agent-setting ai-title api-request api-request-blob api-request-route
    api-request-shape atis-latch attribution-snapshot call-started content-replacement cost-state
    custom-title derived-from file-history-delta file-history-snapshot frame-link last-prompt mode
    permission-mode pr-link progress queue-operation summary tag tools-used
    worktree-state""".split()  # noqa: SIM905
)
"""The host's own state, and copies of what other lines contain."""
_IGNORED_ATTACHMENT_TYPES = frozenset(
    """agent_listing_delta compact_file_reference date date_change deferred_tools_delta
    deferred_tools_record environment hook_success mcp_instructions_delta model prompt_snapshot
    remote_session_change session_context silent_turn_reminder skill_listing task_reminder
    todo_reminder""".split()  # noqa: SIM905
)
"""The host's standard context for the model. Any other attachment is recorded."""
_IGNORED_SYSTEM_SUBTYPES = "stop_hook_summary", "turn_duration"
_HOST_TEXT_PATTERN = re.compile(
    r"\s*(?:<(?:ide_\w+|system-reminder|local-command-\w+|teammate-message|user-prompt-submit-hook"
    r"|bash-std(?:out|err))[ >]|Caveat: The messages below)"
)
_DENIAL_PATTERN = re.compile(
    r"The user doesn't want to (?:proceed|take this action)|Claude requested permissions"
    r"|Permission (?:to use|for this (?:action|tool use)) .*?denied|This command requires approval"
    r"|This Bash command contains multiple operations"
    r"|\w+ in '[^\n]*' (?:was blocked|needs approval)",
    re.DOTALL,
)
"""Denials in versions that write no `toolDenialKind`."""
_INTERRUPTION_PREFIX = "[Request interrupted by user"
_USER_COMMAND = "!"
"""The `open_calls` key of a shell command that the user typed."""
_MAX_OUTPUT_FILE_BYTES = 64 << 20

logger = get_logger("ingest")


class ClaudeCodeReader(TranscriptReader):
    source, title = host.ClaudeCode.name, host.TITLE

    @classmethod
    def find_session_id(cls, line: dict[str, Any]) -> str | None:
        if not isinstance(line_type := line.get("type"), str):
            return None
        is_known = line_type in _IGNORED_LINE_TYPES or line_type in ("attachment", "system")
        if is_known or (line_type in ("user", "assistant") and "message" in line):
            if isinstance(session_id := line.get("sessionId"), str):
                return session_id
            if "leafUuid" in line or "messageId" in line or isinstance(line.get("message"), dict):
                return ""
        return None

    def list_related_paths(self) -> Iterable[Path]:
        return sorted((self.path.parent / self.path.stem / "subagents").rglob("agent-*.jsonl"))

    def parse_line(self, line: dict[str, Any]) -> Iterable[CapturedEvent]:
        line_type = line["type"]
        if line_type in _IGNORED_LINE_TYPES:
            return ()
        if line_type not in ("assistant", "user", "attachment", "system"):
            raise UnknownLine(line_type)
        self._update_factory(line)
        if line_type == "assistant":
            return self._parse_assistant_line(line)
        if line_type == "user":
            return self._parse_user_line(line)
        if line_type == "attachment":
            return self._parse_attachment(line)
        return self._parse_system_line(line)

    def _update_factory(self, line: dict[str, Any]) -> None:
        factory, origin = self.factory, line.get("forkedFrom") or line
        factory.session_id = origin.get("sessionId") or factory.session_id or self.path.stem
        factory.cwd = line.get("cwd") or factory.cwd
        factory.occurred_at = line.get("timestamp") or factory.occurred_at
        # A fork keeps `uuid` and `turnPromptId`, but rewrites `sessionId` and `promptId`.
        if line["type"] == "assistant":
            factory.id_scope = line.get("requestSessionId")
        elif line["type"] == "user":
            prompt_id = line.get("promptId")
            if "turnPromptId" in line or prompt_id != self.state.get("prompt_id"):
                self.state.update(prompt_id=prompt_id, has_stable_prompt_id="turnPromptId" in line)
                factory.context.pop("prompt_id", None)
                if turn_id := line.get("turnPromptId") or prompt_id:
                    factory.context["prompt_id"] = turn_id
        if line.get("isSidechain"):
            subagent = factory.context["subagent"] = line.get("agentId") or "sidechain"
            if self.state.get("subagent") != subagent:
                self.state["subagent"] = subagent
                self.state["parent_call_id"] = self._find_parent_call(str(subagent))
            factory.parent_call_id = self.state["parent_call_id"]
        else:
            factory.context.pop("subagent", None)
            factory.parent_call_id = None

    def _get_session_directory(self) -> Path:
        parents = (parent.parent for parent in self.path.parents if parent.name == "subagents")
        return next(parents, self.path.parent / self.path.stem)

    def _find_parent_call(self, subagent: str) -> str | None:
        if call_id := host.read_parent_call_id(self.path):
            return call_id
        # Older versions name the subagent only in the result of the call that ran it.
        if not os.path.isfile(parent_path := f"{self._get_session_directory()}.jsonl"):
            return None
        try:
            with (
                open(parent_path, "rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
            ):
                pattern = b'"agentId": ?"%b"' % re.escape(subagent.encode())
                for match in re.finditer(pattern, data):
                    start, end = data.rfind(b"\n", 0, match.start()), data.find(b"\n", match.end())
                    if (line := parse_json(data[start + 1 : end]))["type"] == "user":
                        return str(line["message"]["content"][0]["tool_use_id"])
        except (OSError, ValueError, LookupError, TypeError) as error:
            logger.debug("Cannot find the call that ran subagent %s: %r", subagent, error)
        return None

    def _get_line_id(self, line: dict[str, Any]) -> str:
        uuid = (line.get("forkedFrom") or {}).get("messageUuid") or line.get("uuid")
        return host.qualify_id(self.factory, uuid or line["timestamp"])

    def _stabilize_key(self, event: CapturedEvent, line_id: str) -> CapturedEvent:
        """Return `event` keyed by `line_id` if a fork could change its key, which hooks use."""
        is_stable = self.state.get("has_stable_prompt_id") or "subagent" in event.context
        if event.identity == AMBIGUOUS and not is_stable:
            event.alias, event.key = event.key, f"{self.source}:{event.action_type}:{line_id}"
        return event

    def _parse_assistant_line(self, line: dict[str, Any]) -> Iterator[CapturedEvent]:
        message, factory = line["message"], self.factory
        blocks = _list_blocks(message["content"])
        if line.get("isApiErrorMessage"):
            text = _join_text(blocks)
            line_id = self._get_line_id(line)
            event = host.make_api_error(factory, line.get("error"), text, line_id)
            yield self._stabilize_key(event, line_id)
            return
        if message.get("model") == "<synthetic>":  # the host wrote it, not the model
            yield factory.make_notification(
                self._get_line_id(line), "HostMessage", {"text": _join_text(blocks)}
            )
            return
        message_id = message.get("id") or self._get_line_id(line)
        response_id = host.qualify_id(factory, message_id)
        if usage := message.get("usage"):
            writes = usage.get("cache_creation")
            one_hour_count = writes.get("ephemeral_1h_input_tokens") if type(writes) is dict else 0
            yield factory.make_model_call(
                response_id,
                message.get("model"),
                call_id=message_id,
                input_tokens=usage.get("input_tokens"),
                output_tokens=usage.get("output_tokens"),
                cache_read_tokens=usage.get("cache_read_input_tokens"),
                cache_write_tokens=usage.get("cache_creation_input_tokens"),
                cache_write_1h_tokens=one_hour_count,
            )
        # A replay can have new line ids, so a block is identified within its response.
        has_index = "apiBlockIndex" in line and len(blocks) == 1
        block_id = f"{response_id}/{line['apiBlockIndex']}" if has_index else response_id
        identity, unknown_type = None if has_index else AMBIGUOUS, None
        for block in blocks:
            block_type = block["type"]
            if block_type == "thinking":
                yield factory.make_reasoning(block_id, block["thinking"], identity=identity)
            elif block_type == "text":
                if not (text := block["text"]).strip():
                    continue
                if message.get("stop_reason") == "end_turn":
                    event = host.make_final_message(factory, text, block_id)
                    yield self._stabilize_key(event, block_id)
                else:
                    yield factory.make_message(block_id, text, identity=identity)
            elif block_type in ("tool_use", "server_tool_use", "mcp_tool_use"):
                self.open_calls[block["id"]] = block["name"], block.get("input")
                yield from host.make_call_events(
                    factory, block["id"], block["name"], block.get("input"), "started"
                )
            elif block_type.endswith("_tool_result"):
                yield from self._parse_result(block, {})
            elif block_type != "redacted_thinking":
                unknown_type = block_type
        if unknown_type:
            raise UnknownLine(f"assistant/{unknown_type}")

    def _parse_user_line(self, line: dict[str, Any]) -> Iterator[CapturedEvent]:
        blocks = _list_blocks(line["message"]["content"])
        if results := [block for block in blocks if block["type"] == "tool_result"]:
            for block in results:
                yield from self._parse_result(block, line if len(results) == 1 else {})
            if len(results) == len(blocks):
                return
        texts = [block["text"] for block in blocks if block["type"] == "text"]
        factory, line_id, text = self.factory, self._get_line_id(line), "\n".join(texts)
        if text.startswith(_INTERRUPTION_PREFIX):
            yield factory.make_notification(
                line_id, "Interruption", {"text": text}, status="interrupted"
            )
        elif text.startswith(host.TASK_NOTIFICATION):
            yield from host.make_task_events(factory, text)
        elif text.startswith("<bash-input>"):
            input = {"command": host.find_element(text, "bash-input")}
            self.open_calls[_USER_COMMAND] = line_id, input
            yield factory.make_call_start(line_id, "Bash", input, context={"initiator": "user"})
        elif text.startswith("<bash-std") and _USER_COMMAND in self.open_calls:
            call_id, input = self.open_calls.pop(_USER_COMMAND)
            output = {
                name: host.find_element(text, f"bash-{name}") for name in ("stdout", "stderr")
            }
            yield factory.make_call_result(
                call_id, "Bash", input, "ok", output, context={"initiator": "user"}
            )
        elif name := _classify_host_text(line, bool(results)):
            yield factory.make_notification(line_id, name, {"text": text})
        else:
            self.open_calls.clear()  # calls that a kill left without a result
            factory.id_scope = None
            yield from self._parse_prompt(blocks, self._get_line_id(line))

    def _parse_prompt(self, blocks: list[dict[str, Any]], line_id: str) -> Iterator[CapturedEvent]:
        texts = [block["text"] for block in blocks if block["type"] == "text"]
        if host_texts := [text for text in texts if _HOST_TEXT_PATTERN.match(text)]:
            yield self.factory.make_notification(
                line_id, "HostMessage", {"text": "\n".join(host_texts)}
            )
        text = "\n".join(text for text in texts if text not in host_texts)
        if text.startswith("<command-") and (name := host.find_element(text, "command-name")):
            text = f"{name} {host.find_element(text, 'command-args')}".strip()
        attached_types = [block["type"] for block in blocks if block["type"] != "text"]
        if text or attached_types:
            context = {"attachments": attached_types} if attached_types else {}
            event = host.make_prompt(self.factory, text, line_id, context=context)
            yield self._stabilize_key(event, line_id)

    def _parse_result(self, block: dict[str, Any], line: dict[str, Any]) -> Iterator[CapturedEvent]:
        call_id = block["tool_use_id"]
        tool, input = self.open_calls.pop(call_id, ("unknown", None))
        output, status, fields = line.get("toolUseResult"), "ok", {}
        if block.get("is_error"):
            text = _join_text(_list_blocks(block.get("content") or ""))
            text = text.removeprefix("<tool_use_error>").removesuffix("</tool_use_error>")
            output, status = {"error": text}, _classify_failure(line, text)
        elif output is None:
            output = block.get("content")
        elif isinstance(output, dict) and (full_text := self._read_full_output(output)):
            output = {k: v for k, v in output.items() if k != "persistedOutputSize"}
            output["stdout"], fields = full_text, {"revision": "full-output"}
        yield from host.make_call_events(
            self.factory, call_id, tool, input, status, output, **fields
        )

    def _read_full_output(self, output: dict[str, Any]) -> str | None:
        """Return the output that the host moved to a file, only from the session's directory."""
        if not isinstance(saved_path := output.get("persistedOutputPath"), str):
            return None
        path = self._get_session_directory() / "tool-results" / re.split(r"[\\/]", saved_path)[-1]
        try:
            info = path.lstat()
            if stat.S_ISREG(info.st_mode) and info.st_size <= _MAX_OUTPUT_FILE_BYTES:
                return path.read_text(encoding="utf-8", errors="replace")
        except OSError as error:
            logger.debug("Cannot read the output file %s: %s", path, error)
        return None

    def _parse_attachment(self, line: dict[str, Any]) -> Iterator[CapturedEvent]:
        attachment = line["attachment"]
        if attachment["type"] == "queued_command":
            blocks = _list_blocks(attachment["prompt"])
            if (text := _join_text(blocks)).startswith(host.TASK_NOTIFICATION):
                yield from host.make_task_events(self.factory, text)
                return
            is_typed = attachment.get("commandMode", "prompt") == "prompt"
            if is_typed and not (attachment.get("isMeta") or line.get("isSidechain")):
                yield from self._parse_prompt(blocks, self._get_line_id(line))
                return
        if attachment["type"] not in _IGNORED_ATTACHMENT_TYPES:
            yield self.factory.make_notification(self._get_line_id(line), "Attachment", attachment)

    def _parse_system_line(self, line: dict[str, Any]) -> Iterator[CapturedEvent]:
        if (subtype := line.get("subtype")) in _IGNORED_SYSTEM_SUBTYPES:
            return
        line_id = self._get_line_id(line)
        if subtype == "compact_boundary":
            metadata = line.get("compactMetadata") or {}
            input = {name: metadata.get(name) for name in ("trigger", "preTokens")}
            yield self.factory.make_lifecycle(line_id, "Compaction", input)
        else:
            input = {name: line[name] for name in ("subtype", "content", "error") if name in line}
            status = "error" if line.get("level") == "error" else "ok"
            yield self.factory.make_notification(line_id, "HostMessage", input, status=status)


def _list_blocks(content: Any) -> list[dict[str, Any]]:
    blocks = [content] if isinstance(content, str) else content
    return [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks]


def _join_text(blocks: list[dict[str, Any]]) -> str:
    return "\n".join(block["text"] for block in blocks if block.get("type") == "text")


def _classify_host_text(line: dict[str, Any], has_results: bool) -> str | None:
    """Return a notification's name if the user did not type this `user` line, else None."""
    if line.get("isCompactSummary"):
        return "CompactionSummary"
    if line.get("isMeta") or line.get("repeatsCompactSummary") or has_results:
        return "HostMessage"
    return "SubagentPrompt" if line.get("isSidechain") else None


def _classify_failure(line: dict[str, Any], text: str) -> str:
    kind = str(line.get("toolDenialKind") or "")
    if "interrupt" in kind or text.startswith(_INTERRUPTION_PREFIX):
        return "interrupted"
    decision = (line.get("permissionDecision") or {}).get("decision")
    if kind or decision == "reject" or _DENIAL_PATTERN.match(text):
        return "interrupted" if decision == "accept" else "denied"  # an accepted call had started
    return "interrupted" if _INTERRUPTION_PREFIX in text[:80] else "error"


READER = ClaudeCodeReader
