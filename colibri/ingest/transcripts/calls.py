"""The pairing of a tool call's start and result, which are separate lines of a transcript."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from colibri.append.captured import CapturedEvent
from colibri.ingest.payloads import omit_own_call
from colibri.ingest.transcripts import TranscriptReader


class Call(msgspec.Struct):
    id: str
    tool: str = "unknown"
    input: Any = None
    is_own_tool: bool = False
    identity: str | None = None
    start: CapturedEvent | None = None
    has_result: bool = False
    completed_inputs: list[Any] = []
    """For a script, the inputs of the calls that it has completed."""


class CallReader(TranscriptReader):
    """A reader whose `open_calls` maps each id to a Call."""

    open_calls: dict[str, Call]
    _has_searched_parent = False

    def link_subagent(self, find_spawning_call: Callable[[], str | None]) -> None:
        """Set a subagent's unknown `parent_call_id`. The search is done once for each read."""
        factory = self.factory
        if "subagent" in factory.context and not (
            factory.parent_call_id or self._has_searched_parent
        ):
            self._has_searched_parent = True
            factory.parent_call_id = find_spawning_call()

    def start_call(self, call: Call) -> Sequence[CapturedEvent]:
        self.open_calls[call.id] = call
        make_start = self.factory.make_call_start
        call.start = make_start(call.id, call.tool, call.input, identity=call.identity)
        return omit_own_call(call.start, call.is_own_tool)

    def make_result(
        self, call: Call, status: str, output: Any, exit_code: int | None = None, **fields: Any
    ) -> Sequence[CapturedEvent]:
        call.has_result, fields["identity"] = True, call.identity
        if start := call.start:
            fields |= {"started_at": start.occurred_at, "parent_call_id": start.parent_call_id}
            fields["context"] = start.context | fields.get("context", {})
        result = self.factory.make_call_result(
            call.id, call.tool, call.input, status, output, exit_code, **fields
        )
        return omit_own_call(result, call.is_own_tool)

    def interrupt_calls(self) -> list[CapturedEvent]:
        """Close the open calls, and return a result for each one that has none."""
        calls = [call for call in self.open_calls.values() if not call.has_result]
        self.open_calls.clear()
        output = {"error": "The turn ended before the call returned."}
        return [
            event
            for call in calls
            for event in self.make_result(call, "interrupted", output, context={"inferred": True})
        ]
