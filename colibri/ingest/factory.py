"""Constructors of the events that host adapters produce from hook payloads and transcripts.

An event's key derives from the source's ids, so a hook, a transcript and a repeated import yield
one record. Both channels must pass the same `id` for the same event.

- A key is `(source, kind, id)`. It does not include the session, so a resumed or forked session's
  replay is a duplicate. If an id is unique only within its session, use `make_scoped_id(id)`.
- An id must not derive from content: the key's hash is permanent and would reveal erased text.
- If hooks have no id for an event, the hook passes `id=None` and the transcript passes its own id
  with `identity=ANONYMOUS`. The appender then matches them by session, time and content: the text,
  or `tool` and `input`, which must be equal in both channels. It also pairs a hook's result with
  its start. A hook whose payload may be delivered twice can pass an id that derives from the
  payload's timestamp, with `identity=ANONYMOUS`.
- Yielding a key again is harmless. Within one read of a transcript, the last version is recorded.
  After that, a transcript's result with another status or exit code becomes a correction, and
  higher token counts add the difference. Any other change needs a `revision` label.
"""

import os
import re
from contextvars import ContextVar
from typing import Any

from colibri.append.captured_event import ANONYMOUS, REASONING, CapturedEvent
from colibri.append.captured_event import HOOK as HOOK
from colibri.append.captured_event import TRANSCRIPT as TRANSCRIPT
from colibri.core.times import format_timestamp, get_time_ms
from colibri.store.files import find_main_repository, find_working_tree

DELIVERY_ID: ContextVar[str | None] = ContextVar("delivery_id", default=None)
"""The random id of the hook payload being parsed, and the default id of its events."""

_MAX_PATH_CHARS = 4096
_MIN_UNIQUE_ID_CHARS = 24
_COLIBRI_TOOL_PATTERN = (
    r"thought_(?:record(?:_list|_batch)?|get|search|tree)|audit_(?:session_start|verify_chain)"
    r"|merkle_(?:finalize|root|proof|verify|attest|audit|diagnostics)|log_(?:checkpoint|proof)"
    r"|action_record|(?:task|session)_list|server_health"
)


class EventFactory:
    """Create the unsanitized events of one session. A reader updates the attributes as it reads.

    Each method accepts other CapturedEvent fields as keywords, such as `occurred_at` (ISO 8601;
    by default the attribute), `duration_ms`, `identity` and `revision`. `context` is merged.
    """

    def __init__(
        self, source: str, title: str, channel: str, session_id: str = "", cwd: Any = None
    ) -> None:
        """`source` is the host's name, `title` its display name, `channel` HOOK or TRANSCRIPT."""
        self.source, self.title, self.channel = source, title, channel
        self.session_id, self.cwd = session_id, cwd
        self.occurred_at = format_timestamp(get_time_ms()) if channel == HOOK else None
        self.parent_call_id: str | None = None
        self.id_scope: str | None = None
        """While another session's events are replayed, the id of that session."""
        self.context: dict[str, Any] = {}
        """Added to each event's context: `subagent`, `prompt_id` and so on."""
        self._observed_at = format_timestamp(get_time_ms())
        self._projects: dict[str, tuple[str, str | None]] = {}

    def make_scoped_id(self, id: object) -> str:
        """Return a globally unique form of `id`, which is unique only within the session."""
        return f"{self.id_scope or self.session_id}/{id}"

    def qualify_id(self, id: object) -> str:
        """Return `id`, scoped if it is short: some model providers number their ids from zero."""
        return text if len(text := str(id)) >= _MIN_UNIQUE_ID_CHARS else self.make_scoped_id(id)

    def make_prompt(self, id: str | None, text: str, **fields: Any) -> CapturedEvent:
        """Return a prompt that the user typed."""
        fields = {"tool": "UserPromptSubmit", "input": {"prompt": text}, **fields}
        return self._make_event("prompt", "prompt", id, fields)

    def make_reasoning(self, id: str, text: str, **fields: Any) -> CapturedEvent:
        """Return a reasoning block. The pipeline drops blank text and truncates at 1 MiB."""
        return self._make_event(REASONING, REASONING, id, {"tool": "", "output": text, **fields})

    def make_message(self, id: str | None, text: str, **fields: Any) -> CapturedEvent:
        """Return the assistant's text."""
        fields = {"tool": "message", "output": {"text": text}, **fields}
        return self._make_event("message", "message", id, fields)

    def make_model_call(self, id: str, model: str | None, **fields: Any) -> CapturedEvent:
        """Return the response `id`. Pass its total token counts so far, not a difference.

        `input_tokens` excludes cached tokens, and `output_tokens` includes reasoning tokens.
        """
        fields = {"tool": "model", "call_id": id, "model": model, **fields}
        return self._make_event("model_call", "model", id, fields)

    def make_call_start(
        self, id: str | None, tool: str, input: Any, **fields: Any
    ) -> CapturedEvent:
        """Return the start of a tool call. `call_id` defaults to `id`."""
        fields = {"tool": tool, "status": "started", "call_id": id, "input": input, **fields}
        return self._make_event("tool_call", "start", id, fields)

    def make_call_result(
        self,
        id: str | None,
        tool: str,
        input: Any,
        status: str,
        output: Any,
        exit_code: int | None = None,
        **fields: Any,
    ) -> CapturedEvent:
        """Return the result of a tool call. On failure, `output` has the key `error`.

        With `identity=ANONYMOUS`, a transcript also passes `started_at`.
        """
        fields = {"tool": tool, "status": status, "call_id": id, "input": input, **fields}
        if exit_code is not None:
            fields["context"] = {**fields.get("context", {}), "exit_code": exit_code}
        return self._make_event("tool_call", "result", id, {"output": output, **fields})

    def make_notification(
        self, id: str | None, name: str, input: Any, **fields: Any
    ) -> CapturedEvent:
        """Return a notification event for host-generated text, which is not a user prompt."""
        fields = {"tool": name, "input": input, **fields}
        return self._make_event("notification", "notification", id, fields)

    def make_lifecycle(self, id: str | None, name: str, input: Any, **fields: Any) -> CapturedEvent:
        """Return any other event, under the host's event `name`.

        A hook passes `include_context=True` when a session starts, and `seals=True` when it ends.
        """
        fields = {"tool": name, "input": input or None, **fields}
        return self._make_event("lifecycle", "lifecycle", id, fields)

    def make_file_change(self, output: Any) -> CapturedEvent:
        """Return an observation of a Git working tree."""
        fields = {"tool": "git", "output": output}
        return self._make_event("file_change", "git", os.urandom(16).hex(), fields)

    def _make_event(
        self, action_type: str, kind: str, id: str | None, fields: dict[str, Any]
    ) -> CapturedEvent:
        if not id:
            id = DELIVERY_ID.get() or os.urandom(16).hex()
            fields.setdefault("identity", ANONYMOUS)
        context = {**self.context, **fields.pop("context", {})}
        if self.cwd is not None:
            context["cwd"] = self.cwd
        context["source"], context["observed_at"] = self.channel, self._observed_at
        fields.setdefault("occurred_at", self.occurred_at)
        fields.setdefault("parent_call_id", self.parent_call_id)
        project, worktree = self._find_project()
        if worktree:  # it may be deleted before anyone asks about its files
            context["worktree"], context["project"] = worktree, project
        return CapturedEvent(
            key=f"{self.source}:{kind}:{id}",
            session_id=self.session_id,
            intent=f"{self.title} in {project}" if project else self.title,
            project=project,
            action_type=action_type,
            source=self.source,
            context=context,
            **fields,
        )

    def _find_project(self) -> tuple[str | None, str | None]:
        """Return the project of the cwd, and its linked Git worktree if it is in one."""
        if not is_valid_path(cwd := self.cwd):
            return None, None
        if not os.path.isabs(cwd):  # a path from another platform must not be resolved
            return cwd, None
        if cwd not in self._projects:
            tree = find_working_tree(cwd)
            project = find_main_repository(tree) if tree else os.path.realpath(cwd)
            self._projects[cwd] = project, None if tree == project else tree
        return self._projects[cwd]


def is_valid_path(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= _MAX_PATH_CHARS and value.isprintable()


def is_colibri_tool(server: str, tool: str) -> bool:
    """Return whether `tool` of the MCP server `server` is Colibri's own.

    Adapters omit the start and the successful result of such a call, in hooks and transcripts.
    """
    is_own_server = server.lower() in ("colibri", "colibri-trail", "colibri_trail")
    return is_own_server and bool(re.fullmatch(_COLIBRI_TOOL_PATTERN, tool))
