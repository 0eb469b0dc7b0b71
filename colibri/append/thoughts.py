"""The requests that append one thought or a batch of thoughts."""

from collections.abc import Iterable
from hashlib import sha256

import msgspec

from colibri.append.batch import (
    Request,
    WriteBatch,
    hash_idempotency_key,
    make_idempotency_conflict,
)
from colibri.append.details import validate_details
from colibri.append.sessions import get_next_step_index
from colibri.content.store import get_content_hash, prepare_content
from colibri.core.chain import THOUGHT_TYPES, ZERO_HASH, ThoughtRecord, compute_thought_hash
from colibri.core.entries import Thought
from colibri.core.errors import ColibriError, Conflict, InvalidParams
from colibri.core.limits import (
    MAX_THOUGHT_BYTES,
    check_choice,
    check_name,
    check_optional_names,
    encode_text,
)
from colibri.core.masking import mask_thought
from colibri.projections.lookup import find_record

_ESTIMATED_ENTRY_BYTES = 500


class NewThought(
    msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False
):
    type: str
    task_id: str
    agent_id: str
    content: str
    session_id: str | None = None
    parent_id: str | None = None
    idempotency_key: str | None = None
    expected_prev_hash: str | None = None
    source: str | None = None
    occurred_at: str | None = None


class AppendThought(Request[ThoughtRecord]):
    __slots__ = (
        *("body", "imported", "key_scope", "mask"),
        *("size_bytes", "stored_content", "task_ids", "thought"),
    )

    def __init__(
        self,
        thought: NewThought,
        *,
        imported: bool = False,
        mask: bool = False,
        key_scope: str | None = None,
    ) -> None:
        self.imported, self.mask, self.key_scope = imported, mask, key_scope
        if type(thought) is not NewThought:
            try:
                thought = msgspec.convert(thought, NewThought)
            except (msgspec.ValidationError, UnicodeError) as error:
                raise InvalidParams(
                    f"A thought must be a NewThought or a dict of its fields: {error}."
                ) from None
        check_choice("type", thought.type, THOUGHT_TYPES)
        check_name("task_id", thought.task_id)
        check_name("agent_id", thought.agent_id)
        self.body = encode_text("content", thought.content, MAX_THOUGHT_BYTES)
        self.thought = thought
        self.stored_content: str | None = None
        """The content after any masking, of which `body` is then the encoding."""
        self.task_ids = (thought.task_id,)
        self.size_bytes = len(self.body) + _ESTIMATED_ENTRY_BYTES
        if not (
            thought.session_id
            is thought.parent_id
            is thought.idempotency_key
            is thought.expected_prev_hash
            is thought.source
            is thought.occurred_at
            is None
        ):
            _check_options(thought)
            details = {"source": thought.source, "occurred_at": thought.occurred_at}
            self.thought = msgspec.structs.replace(thought, **validate_details(details))

    def prepare_content(self) -> None:
        # Masking on the writer's thread keeps concurrent calls in order.
        if self.stored_content is None:
            content, body = self.thought.content, self.body
            if self.mask and (masked := mask_thought(content, body)) is not content:
                content, body = masked, masked.encode()
            self.stored_content, self.body = content, prepare_content(body)

    def stage_events(self, batch: WriteBatch) -> ThoughtRecord:
        thought, content = self.thought, self.stored_content
        if content is None:
            self.prepare_content()
            return self.stage_events(batch)
        idempotency_hash = thought.idempotency_key and hash_idempotency_key(
            self.key_scope or thought.agent_id, thought.idempotency_key
        )
        if idempotency_hash and (original := batch.find_by_idempotency_hash(idempotency_hash)):
            # The first attempt may have been stored with or without masking.
            for content in (
                thought.content,
                mask_thought(thought.content, thought.content.encode()),
            ):
                content_hash = sha256(content.encode()).hexdigest()
                if isinstance(original, Thought) and _is_retry_of(thought, content_hash, original):
                    return make_thought_record(original, content)
            raise make_idempotency_conflict(original)
        if content is not thought.content:
            encode_text("content after masking", content, MAX_THOUGHT_BYTES)
        head = batch.get_chain_head(thought.task_id)
        prev_hash = head.hash if head else ZERO_HASH
        if thought.expected_prev_hash and thought.expected_prev_hash.lower() != prev_hash:
            raise Conflict(
                f"The head of task {thought.task_id!r} is {prev_hash}, but expected_prev_hash is "
                f"{thought.expected_prev_hash}; read the new thoughts, then retry with that head."
            )
        if thought.parent_id:
            _check_parent(batch, thought.task_id, thought.parent_id)
        id, timestamp = batch.generate_id(), batch.timestamp
        entry = Thought(
            seq=batch.seq,
            timestamp=timestamp,
            content_hash=get_content_hash(self.body),
            id=id,
            type=thought.type,
            task_id=thought.task_id,
            agent_id=thought.agent_id,
            prev_hash=prev_hash,
            hash=compute_thought_hash(
                content, id, prev_hash, thought.task_id, timestamp, thought.type
            ),
            chain_index=head.chain_index + 1 if head else 0,
            session_id=thought.session_id,
            step_index=get_next_step_index(batch, thought.session_id)
            if thought.session_id
            else None,
            parent_id=thought.parent_id,
            idempotency_hash=idempotency_hash,
            imported_at=timestamp if self.imported else None,
            source=thought.source,
            occurred_at=thought.occurred_at,
        )
        batch.add_entry(entry, self.body)
        return make_thought_record(entry, content)


class AppendThoughts(Request[list[ThoughtRecord]]):
    """Append all `thoughts` or none. An error names the index of the thought that caused it."""

    def __init__(self, thoughts: Iterable[NewThought], *, mask: bool = False) -> None:
        self.requests: list[AppendThought] = []
        try:
            for thought in thoughts:
                self.requests.append(AppendThought(thought, mask=mask))
        except InvalidParams as error:
            raise _make_batch_error(len(self.requests), error) from None
        self.task_ids = {request.thought.task_id for request in self.requests}
        self.size_bytes = sum([request.size_bytes for request in self.requests])

    def prepare_content(self) -> None:
        for request in self.requests:
            request.prepare_content()

    def stage_events(self, batch: WriteBatch) -> list[ThoughtRecord]:
        records: list[ThoughtRecord] = []
        try:
            for request in self.requests:
                records.append(request.stage_events(batch))
        except ColibriError as error:
            raise _make_batch_error(len(records), error) from None
        return records


def make_thought_record(entry: Thought, content: str) -> ThoughtRecord:
    return ThoughtRecord(
        entry.id,
        entry.type,
        entry.task_id,
        entry.agent_id,
        content,
        entry.timestamp,
        entry.prev_hash,
        entry.hash,
        entry.seq,
        entry.session_id,
        entry.step_index,
        entry.parent_id,
    )


def _make_batch_error(index: int, error: ColibriError) -> ColibriError:
    return type(error)(f"thoughts[{index}]: {error} No thought in the batch was recorded.")


def _check_options(thought: NewThought) -> None:
    expected = thought.expected_prev_hash
    check_optional_names(
        session_id=thought.session_id,
        parent_id=thought.parent_id,
        idempotency_key=thought.idempotency_key,
        expected_prev_hash=expected,
    )
    if expected and (len(expected) != 64 or expected.strip("0123456789abcdefABCDEF")):
        raise InvalidParams(
            f"expected_prev_hash must be 64 hex digits, got {expected!r:.80}; pass the task's last "
            "hash, or zeros for a new task."
        )


def _check_parent(batch: WriteBatch, task_id: str, parent_id: str) -> None:
    parent = find_record(batch.reader, parent_id, field="parent_id")
    if not (isinstance(parent, Thought) and parent.task_id == task_id):
        raise InvalidParams(
            f"parent_id {parent_id!r} must be the id of an earlier thought of task {task_id!r}."
        )


def _is_retry_of(thought: NewThought, content_hash: str, original: Thought) -> bool:
    return (
        (thought.type, thought.task_id, thought.session_id, thought.parent_id, content_hash)
        == (
            original.type,
            original.task_id,
            original.session_id,
            original.parent_id,
            original.content_hash,
        )
    ) and (thought.expected_prev_hash or original.prev_hash).lower() == original.prev_hash
