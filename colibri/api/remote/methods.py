"""The table of what a server runs for a client. Both sides derive their code from it.

No entry may use an argument as a file path, and each must be safe to repeat.
"""

import uuid
from datetime import timedelta
from functools import partial

import msgspec

from colibri.api import history, queries, record_stream
from colibri.api.reading import ReadingMethods
from colibri.api.remote.protocol import Arguments, RemoteMethod
from colibri.api.retention import RetentionMethods
from colibri.api.search import SearchMethods
from colibri.api.sessions import SessionMethods
from colibri.api.verification import VerificationMethods
from colibri.api.witnessing import WitnessMethods
from colibri.append.actions import encode_action_content
from colibri.append.details import DETAIL_FIELDS, validate_details
from colibri.append.thoughts import AppendThought, AppendThoughts, NewThought
from colibri.core.limits import require_text
from colibri.core.masking import mask_secrets
from colibri.core.sanitize import decode_salted_fields
from colibri.core.times import resolve_period
from colibri.query.follow import Event
from colibri.query.records import StoredRecord
from colibri.query.search import SearchPage


def _get_idempotency_key(key: object) -> object:
    return uuid.uuid4().hex if key is None else key


def _prepare_record(arguments: Arguments) -> Arguments:
    details = validate_details({name: arguments.get(name) for name in DETAIL_FIELDS})
    return details | {"idempotency_key": _get_idempotency_key(arguments.get("idempotency_key"))}


def _prepare_thoughts(arguments: Arguments) -> Arguments:
    def add_key(request: AppendThought) -> NewThought:
        key = _get_idempotency_key(request.thought.idempotency_key)
        return msgspec.structs.replace(request.thought, idempotency_key=key)

    return {"thoughts": [*map(add_key, AppendThoughts(arguments["thoughts"]).requests)]}


def _prepare_action(arguments: Arguments) -> Arguments:
    """Mask the content before it leaves this machine."""
    names = ("input", "output", "context")
    content = decode_salted_fields(encode_action_content(*map(arguments.get, names)))
    return _prepare_record(arguments) | {name: content.get(name) for name in names}


def _prepare_session(arguments: Arguments) -> Arguments:
    session_id, intent = arguments.get("session_id"), arguments["intent"]
    if session_id is None and arguments.get("idempotency_key") is None:
        session_id = str(uuid.uuid4())
    intent = mask_secrets(require_text("intent", intent))
    return _prepare_record(arguments) | {"session_id": session_id, "intent": intent}


def _prepare_age(arguments: Arguments) -> Arguments:
    age = arguments["age"]
    return {"age": f"{age.total_seconds():f}s" if isinstance(age, timedelta) else str(age)}


def _prepare_period(arguments: Arguments, *, is_local: bool = False) -> Arguments:
    """Resolve `today` in the client's time zone, and a relative time once for all attempts."""
    return resolve_period(arguments.get("since"), arguments.get("until"), is_local=is_local)


def _resume_events(arguments: Arguments, event: Event) -> Arguments:
    return {"after": event.seq, "after_hash": event.leaf_hash}


def _resume_search(arguments: Arguments, update: object) -> Arguments | None:
    if not isinstance(update, SearchPage):
        return {}
    return {"cursor": update.next_cursor} if update.next_cursor else None


def _resume_records(arguments: Arguments, page: list[StoredRecord]) -> Arguments:
    seq = page[-1].seq
    if arguments["newest_first"]:
        return {"end": seq}
    return {"start": seq + 1, "end": max(arguments["end"], seq + 1)}


_prepare_local_period = partial(_prepare_period, is_local=True)

_METHODS = (
    RemoteMethod(SessionMethods.record_thought, writes=True, prepare=_prepare_record),
    RemoteMethod(SessionMethods.record_thoughts, writes=True, prepare=_prepare_thoughts),
    RemoteMethod(SessionMethods.record_action, writes=True, prepare=_prepare_action),
    RemoteMethod(SessionMethods.start_session, writes=True, prepare=_prepare_session),
    RemoteMethod(SessionMethods.merkle_finalize, writes=True),
    RemoteMethod(SessionMethods.seal_idle, writes=True, prepare=_prepare_age),
    RemoteMethod(SessionMethods.merkle_root),
    RemoteMethod(SessionMethods.merkle_proof),
    RemoteMethod(SessionMethods.merkle_verify),
    RemoteMethod(SessionMethods.merkle_attest),
    RemoteMethod(SessionMethods.merkle_audit_stream),
    RemoteMethod(SessionMethods.merkle_diagnostics),
    RemoteMethod(ReadingMethods.chain_head),
    RemoteMethod(ReadingMethods.get_record),
    RemoteMethod(ReadingMethods.resolve_id),
    RemoteMethod(ReadingMethods.list_records, prepare=_prepare_period),
    RemoteMethod(ReadingMethods.list_tasks),
    RemoteMethod(ReadingMethods.list_sessions),
    RemoteMethod(ReadingMethods.get_session),
    RemoteMethod(ReadingMethods.summary, prepare=_prepare_local_period),
    RemoteMethod(ReadingMethods.usage, prepare=_prepare_local_period),
    RemoteMethod(ReadingMethods.health),
    RemoteMethod(ReadingMethods.size),
    RemoteMethod(ReadingMethods.follow, resume=_resume_events),
    RemoteMethod(
        SearchMethods.search_stream,
        prepare=_prepare_period,
        resume=_resume_search,
        page_type=SearchPage,
    ),
    RemoteMethod(SearchMethods.thought_tree),
    RemoteMethod(VerificationMethods.verify_stream),
    RemoteMethod(VerificationMethods.checkpoint),
    RemoteMethod(VerificationMethods.prove),
    RemoteMethod(WitnessMethods.list_witnesses),
    RemoteMethod(RetentionMethods.list_holds),
    RemoteMethod(RetentionMethods.retrieve_record),
    RemoteMethod(RetentionMethods.record_position),
    RemoteMethod(history.HistoryMethods.session_diff),
    RemoteMethod(history.query_file_history),
    RemoteMethod(history.query_commit_history),
    RemoteMethod(queries.resolve_session_id),
    RemoteMethod(queries.load_page_calls),
    RemoteMethod(queries.count_unread_calls),
    RemoteMethod(record_stream.find_record_range),
    RemoteMethod(record_stream.stream_record_range, resume=_resume_records),
)
REMOTE_METHODS = {method.name: method for method in _METHODS}
