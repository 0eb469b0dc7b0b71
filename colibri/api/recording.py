"""Log methods that append thoughts and actions."""

import asyncio
from collections.abc import Iterable
from typing import Any, Unpack

from colibri.api.runtime import FacadeBase
from colibri.append.actions import (
    AppendAction,
    RecordedAction,
    encode_action_content,
    try_encode_inline,
)
from colibri.append.details import ActionDetails
from colibri.append.thoughts import AppendThought, AppendThoughts, NewThought
from colibri.core.chain import ThoughtRecord


class RecordingMethods(FacadeBase):
    async def record_thought(
        self,
        *,
        type: str,
        task_id: str,
        agent_id: str,
        content: str,
        session_id: str | None = None,
        parent_id: str | None = None,
        idempotency_key: str | None = None,
        expected_prev_hash: str | None = None,
        source: str | None = None,
        occurred_at: str | None = None,
    ) -> ThoughtRecord:
        """Append a thought to its task's chain.

        On return, the thought is durable and visible to every read. A cancelled call is atomic, and
        a retry with the same `idempotency_key` is safe. The result has the stored content, in which
        tokens, private keys and passwords in URLs are masked.
        """
        thought = NewThought(
            type,
            task_id,
            agent_id,
            content,
            session_id,
            parent_id,
            idempotency_key,
            expected_prev_hash,
            source,
            occurred_at,
        )
        request = AppendThought(thought, mask=self.runtime.mask_thoughts)
        return await self.runtime.writer.submit_request(request)

    async def record_thoughts(self, thoughts: Iterable[NewThought]) -> list[ThoughtRecord]:
        """Append `thoughts` in order, atomically."""
        request = AppendThoughts(thoughts, mask=self.runtime.mask_thoughts)
        return await self.runtime.writer.submit_request(request)

    async def record_action(
        self,
        *,
        session_id: str,
        agent_id: str,
        tool: str,
        status: str = "ok",
        input: Any = None,
        output: Any = None,
        context: dict[str, Any] | None = None,
        call_id: str | None = None,
        idempotency_key: str | None = None,
        **details: Unpack[ActionDetails],
    ) -> RecordedAction:
        """Append an action to a session, masking secrets in `input`, `output` and `context`."""
        # Masking a large value would block the event loop; a thread doubles a small one's cost.
        body = try_encode_inline(input, output, context)
        request = AppendAction(
            body or await asyncio.to_thread(encode_action_content, input, output, context),
            session_id=session_id,
            agent_id=agent_id,
            tool=tool,
            status=status,
            call_id=call_id,
            idempotency_key=idempotency_key,
            details=details,
        )
        return await self.runtime.writer.submit_request(request)
