"""Recording of events captured by hooks, the proxy, Python and the server, live or spooled."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import count

import msgspec

from colibri.append.actions import AppendAction
from colibri.append.batch import Request, WriteBatch
from colibri.append.captured_event import AMBIGUOUS as AMBIGUOUS
from colibri.append.captured_event import ANONYMOUS as ANONYMOUS
from colibri.append.captured_event import REASONING as REASONING
from colibri.append.captured_event import CapturedEvent as CapturedEvent
from colibri.append.deduplication import Deduplicator
from colibri.append.details import DETAIL_FIELDS
from colibri.append.sessions import StartSession
from colibri.content.store import prepare_content
from colibri.core.entries import Seal
from colibri.core.errors import (
    ColibriError,
    DamagedStore,
    InvalidParams,
    SessionNotOwned,
    StorageError,
)
from colibri.core.limits import MAX_NAME_CHARS, MAX_THOUGHT_BYTES, check_depth, check_name
from colibri.core.logs import get_logger
from colibri.core.sanitize import encode_salted_fields, truncate_json
from colibri.projections.lookup import find_last_successor
from colibri.store import spool

_MAX_BATCH_EVENTS = 256
_MAX_BATCH_BYTES = 4 << 20

logger = get_logger("append")


class CaptureResult(msgspec.Struct, omit_defaults=True):
    """The location of a recorded event, or the reason for its permanent rejection."""

    session_id: str | None = None
    id: str | None = None
    seq: int | None = None
    session_context: str | None = msgspec.field(default=None, name="greeting")
    rejection_reason: str | None = msgspec.field(default=None, name="refusal")
    is_duplicate: bool = False


class RecordEvents(Request[list[CaptureResult]]):
    """Append events in order. Reject only the malformed events; any other error fails all."""

    def __init__(self, events: list[CapturedEvent]) -> None:
        """`events` must already be masked and truncated to the size limits."""
        self.events = events
        self.bodies = [encode_event_content(event) for event in events]
        self.size_bytes = sum(map(len, self.bodies))

    def stage_events(self, batch: WriteBatch) -> list[CaptureResult]:
        results = []
        deduplicators: dict[tuple[str, str | None], Deduplicator] = {}
        keys = defaultdict(list)
        for event in self.events:
            keys[event.session_id, event.agent_id].append(event.key)
        for event, body in zip(self.events, self.bodies, strict=True):
            seq, scope = batch.seq, (event.session_id, event.agent_id)
            try:
                check_name("session_id", event.session_id)
                if scope not in deduplicators:
                    deduplicators[scope] = Deduplicator(batch, event, keys[scope])
                results.append(_stage_event(batch, deduplicators[scope], event, body))
            except (InvalidParams, SessionNotOwned) as error:
                batch.roll_back_to(seq)
                results.append(CaptureResult(rejection_reason=str(error)))
        return results


def encode_event_content(event: CapturedEvent) -> bytes:
    """Return the content to store, hashed and compressed, which needs no write lock."""
    if event.action_type != REASONING:
        parts = {"input": event.input, "output": event.output, "context": event.context}
        return prepare_content(encode_salted_fields(parts), parts)
    # Staging rejects reasoning that is not text.
    text = event.output if isinstance(event.output, str) else ""
    return prepare_content(text.encode(errors="replace"))


def _stage_event(
    batch: WriteBatch, deduplicator: Deduplicator, event: CapturedEvent, body: bytes
) -> CaptureResult:
    # Detect a duplicate before selecting the session, which the original may have sealed.
    resolved = deduplicator.resolve_event(event)
    if resolved is None:
        return CaptureResult(is_duplicate=True)
    if not isinstance(resolved, CapturedEvent):
        return CaptureResult(resolved.session_id, resolved.id, resolved.seq, is_duplicate=True)
    if resolved.input is not event.input:
        body = encode_event_content(resolved)
    event, agent_id = resolved, deduplicator.agent_id
    session_id = _open_session(batch, event, agent_id)
    deduplicator.on_append(session_id)
    return append_event(batch, event, body, session_id, agent_id, key_scope=agent_id)


def append_event(
    batch: WriteBatch,
    event: CapturedEvent,
    body: bytes,
    session_id: str,
    agent_id: str,
    key_scope: str,
) -> CaptureResult:
    """Stage `event`, whose key is new in `key_scope`, in the open session `session_id`."""
    if event.action_type == REASONING:
        return _stage_reasoning(batch, event, body, session_id, agent_id, key_scope)
    recorded = AppendAction(
        body,
        session_id=session_id,
        agent_id=agent_id,
        tool=event.tool,
        status=event.status,
        call_id=event.call_id,
        idempotency_key=event.key,
        details={name: getattr(event, name) for name in DETAIL_FIELDS},
        imported=event.imported,
        key_scope=key_scope,
    ).stage_events(batch)
    if event.seals:
        from colibri.append.sealing import SealSession

        try:
            SealSession(session_id).stage_events(batch)
        except DamagedStore as error:  # corrupt earlier members must not fail this event
            logger.warning("Session %r was not sealed: %s", session_id, error)
    return CaptureResult(session_id, recorded.id, recorded.seq)


def _stage_reasoning(
    batch: WriteBatch,
    event: CapturedEvent,
    body: bytes,
    session_id: str,
    agent_id: str,
    key_scope: str,
) -> CaptureResult:
    """Stage a thought in the session's task, or in a task named after the conversation."""
    from colibri.append.thoughts import AppendThought, NewThought

    thought = NewThought(
        type=event.thought_type,
        task_id=batch.get_session_task(session_id) or event.session_id,
        agent_id=agent_id,
        content=truncate_json(event.output, MAX_THOUGHT_BYTES),
        session_id=session_id,
        idempotency_key=event.key,
        source=event.source,
        occurred_at=event.occurred_at,
    )
    request = AppendThought(thought, imported=event.imported, key_scope=key_scope)
    if request.body == body:  # it is already compressed, unless the text was truncated
        request.body = body
    record = request.stage_events(batch)
    return CaptureResult(session_id, record.id, record.seq)


def _open_session(batch: WriteBatch, event: CapturedEvent, agent_id: str) -> str:
    """Return the id of the event's session or its open successor, starting it if necessary."""
    session_id, sealed = event.session_id, None
    if isinstance(batch.get_session_head(session_id), Seal):
        session_id = find_last_successor(batch.reader, session_id, batch.entries)
    if isinstance(batch.get_session_head(session_id), Seal):
        names = (f"{event.session_id[: MAX_NAME_CHARS - 12]}.{n}" for n in count(2))
        free_names = (name for name in names if not batch.unrestricted.get_session_head(name))
        sealed, session_id = session_id, next(free_names)
    if not batch.get_session_head(session_id):
        StartSession(
            event.intent,
            session_id=session_id,
            task_id=event.task_id,
            continues=sealed,
            project=event.project,
            agent_id=agent_id or None,
            source=event.source,
            occurred_at=event.occurred_at,
        ).stage_events(batch)
    return session_id


def deliver_spooled_events(
    files: list[spool.SpoolFile],
    send: Callable[[list[CapturedEvent]], list[CaptureResult] | None],
    timeout: float = math.inf,
    live_keys: frozenset[str] = frozenset(),
) -> dict[str, CaptureResult]:
    """Send `files` in batches until one fails or `timeout` elapses; return the results by key.

    Events not in `live_keys` are marked as spooled. Other processes may deliver the same files.
    """
    deadline, delivered = time.monotonic() + timeout, {}
    for batch in _read_batches(files):
        for event in batch.values():
            if event.key not in live_keys:
                event.context["spooled"], event.include_context = True, False
        if not (results := send(list(batch.values()))):
            break
        for (file, event), result in zip(batch.items(), results, strict=True):
            delivered[event.key] = result
            _dequeue_file(file, result.rejection_reason)
        if time.monotonic() >= deadline:
            break
    return delivered


def _dequeue_file(file: spool.SpoolFile, rejection_reason: str | None) -> None:
    """Remove `file` from the spool, or quarantine it if its event was rejected."""
    try:
        if rejection_reason:
            logger.info("Quarantining the spool file %s: %s", file.path, rejection_reason)
            file.quarantine_file()
        else:
            file.remove()
    except StorageError as error:  # its idempotency key makes a redelivery harmless
        logger.debug("The spool file %s was not removed: %s", file.path, error)


def _read_batches(files: list[spool.SpoolFile]) -> Iterator[dict[spool.SpoolFile, CapturedEvent]]:
    batch: dict[spool.SpoolFile, CapturedEvent] = {}
    size_bytes = 0
    for file in files:
        try:
            if (data := file.read()) is None:
                continue
            event = msgspec.json.decode(data, type=CapturedEvent)
            for part in event.input, event.output, event.context:
                check_depth("event", part)  # otherwise it would block all later events
            batch[file] = event
        except (ColibriError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
            _dequeue_file(file, type(error).__name__)
            continue
        size_bytes += len(data)
        if size_bytes >= _MAX_BATCH_BYTES or len(batch) >= _MAX_BATCH_EVENTS:
            yield batch
            batch, size_bytes = {}, 0
    if batch:
        yield batch
