"""Fictional sample data for the demo: two days of work by four agents on an online shop."""

import random
from typing import Any, TypeVar

from colibri.api.log import Log
from colibri.append.actions import AppendAction, encode_action_content
from colibri.append.batch import Request, WriteBatch
from colibri.append.sealing import SealSession
from colibri.append.sessions import StartSession
from colibri.append.thoughts import AppendThought, NewThought
from colibri.core.times import format_timestamp, get_time_ms

T = TypeVar("T")

TASK = "fix-double-charge"
SESSION = "checkout-incident"
OPEN_SESSION = "release-2.4"
_HOUR_SECONDS = 3600
_TICKETS = (
    ("a coupon is refused at checkout", "The coupon expired; reply with the saved answer."),
    ("an invoice shows the wrong VAT rate", "The billing country changed; pass it to finance."),
    ("the order page is slow", "It matches the known cache issue; link the two tickets."),
    ("a parcel has no tracking number", "The carrier's feed is late; look again in an hour."),
    ("a password reset mail never came", "The address bounced; ask for another one."),
)


class _BackdatedRequest(Request[T]):
    """A request that is staged with the timestamp `unix_ms` instead of the current time."""

    def __init__(self, request: Request[T], unix_ms: int) -> None:
        self._request, self._timestamp = request, format_timestamp(unix_ms)
        self.size_bytes, self.task_ids = request.size_bytes, request.task_ids

    def stage_events(self, batch: WriteBatch) -> T:
        now, batch.timestamp = batch.timestamp, self._timestamp
        try:
            return self._request.stage_events(batch)
        finally:
            batch.timestamp = now


class _SampleRecorder:
    def __init__(self, log: Log) -> None:
        self._log, self._started_ms = log, get_time_ms()
        self._clock_ms = self._call_count = 0
        self.task = ""
        self.session: str | None = None

    def set_clock(self, hours_ago: float) -> None:
        self._clock_ms = self._started_ms - round(hours_ago * _HOUR_SECONDS * 1000)

    async def submit_request(self, request: Request[T], delay: float = 2.0) -> T:
        self._clock_ms += round(delay * 1000)
        return await self._log.runtime.writer.submit_request(
            _BackdatedRequest(request, self._clock_ms)
        )

    async def start_session(self, session: str, task: str, intent: str) -> None:
        self.session, self.task = session, task
        await self.submit_request(StartSession(intent, session_id=session, task_id=task))

    async def record_thought(
        self, agent: str, type: str, text: str, parent: str | None = None
    ) -> str:
        thought = NewThought(type, self.task, agent, text, self.session, parent)
        return (await self.submit_request(AppendThought(thought), delay=11.3)).id

    async def record_call(
        self,
        agent: str,
        tool: str,
        input: Any,
        *result: Any,
        duration: float = 0,
        status: str = "ok",
    ) -> None:
        """Record a call's start and, if `result` is passed, its result `duration` seconds later."""
        self._call_count += 1
        events = [("started", encode_action_content(input), 2.0)]
        events += [(status, encode_action_content(None, output), duration) for output in result]
        for state, body, delay in events:
            request = AppendAction(
                body,
                session_id=self.session or "",
                agent_id=agent,
                tool=tool,
                status=state,
                call_id=f"call-{self._call_count}",
            )
            await self.submit_request(request, delay)


async def record_sample(log: Log) -> None:
    """Record three tasks with branches, and sessions with ok, failed and unresolved calls."""
    recorder = _SampleRecorder(log)
    await _record_triage(recorder)
    await _record_incident(recorder)
    await _record_release(recorder)


async def _record_triage(recorder: _SampleRecorder) -> None:
    rng, ticket = random.Random(7), 4100
    for day, first_hour, tickets_by_hour in (
        ("first", 45, (1, 1, 2, 4, 3, 2, 1, 2, 3, 2, 2, 1, 1)),
        ("second", 21, (1, 2, 2, 3, 5, 4, 2, 3, 6, 4, 3, 2, 1, 1)),
    ):
        recorder.set_clock(first_hour + 0.1)
        await recorder.start_session(
            f"triage-{day}-shift", "support-triage", "Sort the new support tickets"
        )
        for hour, count in enumerate(tickets_by_hour):
            recorder.set_clock(first_hour - hour)
            for problem, response in rng.choices(_TICKETS, k=count):
                ticket += rng.randint(1, 4)
                duration = rng.uniform(0.1, 0.6)
                await recorder.record_call(
                    "triager", "get_ticket", {"id": ticket}, problem, duration=duration
                )
                await recorder.record_thought("triager", "analysis", f"Ticket {ticket}: {problem}.")
                await recorder.record_thought("triager", "decision", response)
        await recorder.submit_request(SealSession(recorder.session or ""))


async def _record_incident(recorder: _SampleRecorder) -> None:
    record_thought, record_call = recorder.record_thought, recorder.record_call
    tests = {"command": "pytest tests/test_charge.py"}
    recorder.set_clock(4)
    await recorder.start_session(
        SESSION, TASK, "Find out why some customers are charged twice, and fix it"
    )
    await record_thought(
        "planner", "plan", "Reproduce the double charge, fix its cause, then have it reviewed."
    )
    await record_call(
        "coder",
        "Grep",
        {"pattern": "retry", "path": "shop/payments"},
        "shop/payments/charge.py:41: @retry(times=3, on=Timeout)",
        duration=0.084,
    )
    cause = await record_thought(
        "coder", "analysis", "The gateway can time out after it took the money, and we then retry."
    )
    await record_thought(
        "coder", "decision", "Try the small fix first: raise the timeout to 30 s.", cause
    )
    await record_call(
        "coder",
        "Bash",
        tests,
        "FAILED test_slow_gateway: expected 1 charge, found 2",
        duration=31.4,
        status="error",
    )
    await record_thought(
        "coder", "reflection", "A longer timeout only makes it rarer. The retry is unsafe."
    )
    await record_thought(
        "coder", "decision", "Send the order id as an idempotency key instead.", cause
    )
    await record_call("coder", "Bash", {"command": "./replay-traffic --env staging"})
    edit = {
        "file_path": "shop/payments/charge.py",
        "old_string": "gateway.charge(card, total)",
        "new_string": "gateway.charge(card, total, idempotency_key=order.id)",
    }
    await record_call("coder", "Edit", edit, "1 line changed", duration=0.031)
    await record_call("coder", "Bash", tests, "14 passed in 3.92s", duration=4.2)
    await record_thought(
        "reviewer",
        "analysis",
        "The key is stable across retries. The staging replay never returned, so the tests are "
        "the only evidence.",
    )
    await record_thought(
        "planner", "decision", "Ship it in 2.4, and refund the 37 affected orders."
    )
    await recorder.submit_request(SealSession(SESSION))


async def _record_release(recorder: _SampleRecorder) -> None:
    recorder.set_clock(0.2)
    await recorder.start_session(
        OPEN_SESSION, "ship-2.4", "Release version 2.4 with the payment fix"
    )
    await recorder.record_thought(
        "planner", "plan", "Tag the release, then deploy to 5% of the traffic."
    )
    tag = {"command": "git tag v2.4.0 && git push --tags"}
    await recorder.record_call("coder", "Bash", tag, " * [new tag]  v2.4.0 -> v2.4.0", duration=1.3)
    await recorder.record_thought(
        "reviewer", "decision", "The build is green. Go ahead with the canary."
    )
    await recorder.record_call("coder", "Bash", {"command": "./deploy --canary 5"})
