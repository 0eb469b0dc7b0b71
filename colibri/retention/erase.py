"""Erase content: commit the erasure events, purge the bytes, then issue the receipt.

An erasure also covers the spool: pending events, and leftover copies of recorded ones.
"""

import logging
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial

from colibri.append.appender import Appender
from colibri.append.captured import RecordEvents, deliver_spooled_events
from colibri.checkpoints.signer import require_signing, sign_log
from colibri.content.store import ContentStore
from colibri.core.coverage import Scope
from colibri.core.entries import Erasure
from colibri.core.errors import Busy, ColibriError, Forbidden, InvalidParams, NotFound, StorageError
from colibri.core.findings import Progress
from colibri.core.limits import check_name, check_optional_names
from colibri.core.sanitize import decode_salted_fields
from colibri.projections.definitions import IDEMPOTENCY, LOOKUPS
from colibri.projections.lookup import find_last_successor, find_session_start
from colibri.projections.reader import LogReader
from colibri.query.proofs import Proof, prove_event
from colibri.retention.holds import check_reason, encode_scope, format_scope
from colibri.retention.matching import Matcher, MatchKind
from colibri.retention.moves import AppendSpans
from colibri.retention.observations import clear_observations
from colibri.retention.plan import MAX_RECEIPT_IDS, ErasurePlan, ErasureTarget
from colibri.retention.purge import (
    Purge,
    PurgeFailure,
    check_free_space,
    list_window_starts,
    reset_stale_cursors,
)
from colibri.retention.receipts import NOTE, SERVER_NOTE, Receipt, hash_claims
from colibri.store import spool
from colibri.store.files import sync_path, translate_file_errors
from colibri.store.spool import SpoolFile

logger = logging.getLogger("colibri.retention")

_MAX_LISTED_NAMES = 5


def make_target(
    ids: str | Iterable[str],
    task_id: str | None,
    session_id: str | None,
    matching: str | None,
    ignore_case: bool = False,
    substring: bool = False,
) -> ErasureTarget:
    ids = [*ids] if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]
    for id in ids:
        check_name("id", id)
    check_optional_names(task_id=task_id, session_id=session_id)
    if bool(ids) + sum(name is not None for name in (task_id, session_id, matching)) != 1:
        raise InvalidParams("Specify exactly one of ids, task_id, session_id and matching.")
    for name, value in ("ignore_case", ignore_case), ("substring", substring):
        if type(value) is not bool:
            raise InvalidParams(f"{name} must be True or False; got {value!r:.80}.")
        if value and matching is None:
            raise InvalidParams(f"{name} requires matching; set matching, or omit {name}.")
    return ErasureTarget(
        ids=ids,
        scope=(task_id, session_id) if task_id or session_id else None,
        matcher=None if matching is None else Matcher(matching, ignore_case, substring),
    )


def erase_content(
    reader: LogReader, target: ErasureTarget, reason: str, dry_run: bool
) -> Iterator[Progress | Receipt]:
    if reason or not dry_run:
        check_reason(reason)
    if target.matcher and target.matcher.search_texts([reason]).kind >= MatchKind.SUBSTRING:
        raise InvalidParams("reason is logged, so it must not contain the text in matching.")
    plan = ErasurePlan(reader, target)
    events: list[Erasure] = []
    warnings: list[str] = []
    if dry_run:
        spooled = yield from _scan_target(reader, target, plan)
        if holds := _format_blocking_holds(plan):
            warnings.append(f"A hold on {holds} would block this erasure.")
        if backlog := spool.describe_backlog(reader.store):
            warnings.append(f"{backlog} A real run records them first, so it may erase more.")
    else:
        with ContentStore(reader.conn).lock_content():
            _drain_spool(reader)  # so that they are logged, and holds apply to them
            spooled = yield from _scan_target(reader, target, plan)
            plan.holds.read_new_events(reader.conn)
            _check_not_held(plan)
            clear_spool(reader, spooled)
            clear_observations(reader, target.matcher, plan.scopes)
            yield from plan.run()  # the spool may have been drained into the log meanwhile
            events += plan.earlier_erasures.values()
            events += append_erasure(reader, target, plan, reason)
            warnings += (yield from complete_erasures(reader, events)).warnings
        if plan.unsearched_count:
            raise StorageError(
                f"{plan.count:,} matches were erased, but {plan.unsearched_count:,} records "
                "could not be searched, because their archive is missing or corrupt; "
                "`colibri verify` names it. Restore it, then erase again."
            )
    seqs = sorted(event.seq for event in events)
    proofs = _prove_events(reader, seqs) if seqs else []
    if seqs and not proofs:
        warnings.append(
            "No checkpoint covers the erasure, so it has no proof; run `colibri verify`."
        )
    paired_ids = plan.list_paired_ids()
    yield Receipt(
        dry_run=dry_run,
        erased_count=plan.count,
        already_erased_count=plan.already_erased_count,
        spooled_count=len(spooled),
        held_count=plan.held_count,
        unsearched_count=plan.unsearched_count,
        other_case_count=plan.other_case_count,
        near_match_count=plan.near_match_count,
        matches=plan.matches if dry_run else [],
        near_matches=plan.near_matches if dry_run else [],
        ids=plan.ids,
        other_halves=paired_ids[:MAX_RECEIPT_IDS],
        events=seqs,
        note=NOTE + SERVER_NOTE if reader.store.postgres else NOTE,
        proofs=proofs,
        warnings=[*warnings, *_describe_remaining_content(plan, paired_ids)],
    )


def _describe_remaining_content(plan: ErasurePlan, paired_ids: list[str]) -> Iterator[str]:
    if plan.other_case_count:
        yield (
            f"The text remains in another letter case (events: {plan.other_case_count:,}); add "
            "--ignore-case to erase those too."
        )
    if plan.near_match_count:
        yield (
            f"The text remains inside longer tokens (events: {plan.near_match_count:,}); "
            "--dry-run shows them, and --substring erases those too."
        )
    if paired_ids:
        yield (
            "The paired start or end of a call remains, and may contain the same input; to remove "
            f"it, also erase {_format_names(paired_ids, ' ')}."
        )
    if plan.name_match_count:
        yield (
            f"The text is also in ids or names, which remain in the log (events: "
            f"{plan.name_match_count:,})."
        )


def append_erasure(
    reader: LogReader, target: ErasureTarget, plan: ErasurePlan, reason: str
) -> list[Erasure]:
    """Commit the erasure events atomically. From then on no read returns the content."""

    def check_preconditions() -> None:
        plan.holds.read_new_events(reader.conn)
        _check_not_held(plan)
        reset_stale_cursors(reader.conn)

    def get_receipt_fields(seqs: list[int]) -> dict[str, str]:
        counts = plan.count, plan.already_erased_count
        events = sorted(plan.earlier_erasures) + seqs
        return {} if target.policy else {"receipt_hash": hash_claims(*counts, plan.ids, events)}

    if not plan.range_builder.ranges:
        return []
    _check_free_space(reader, target, plan)
    require_signing(reader)
    content = {"reason": reason, "by": target.name}
    request = AppendSpans(
        Erasure, plan.range_builder.ranges, content, check_preconditions, get_receipt_fields
    )
    seqs = Appender(reader.conn).commit_request(request)
    with reader.snapshot():
        return [entry for entry in reader.read_entries(seqs) if isinstance(entry, Erasure)]


def _check_free_space(reader: LogReader, target: ErasureTarget, plan: ErasurePlan) -> None:
    ranges = plan.range_builder.ranges
    start, end = min(r.first_seq for r in ranges), max(r.last_seq for r in ranges) + 1
    # Discarding removes most archives whole; an erasure writes a new copy of each.
    window_starts = () if target.policy else plan.window_starts
    archive_bytes = sum(map(ContentStore(reader.conn).measure_archive_bytes, window_starts))
    check_free_space(reader, start, end, archive_bytes)


def complete_erasures(reader: LogReader, events: list[Erasure]) -> Generator[Progress, None, Purge]:
    """Purge all erasures.

    Raise if bytes of `events` remain or, if `events` is empty, bytes of any erasure.
    """
    purge = Purge(reader)
    try:
        yield from purge.run()
    except (Busy, StorageError) as error:
        purge.failures.append(PurgeFailure(error))
    own_windows = {None, *list_window_starts(events)}
    for cause, window_start in purge.failures:
        if window_start in own_windows or not events:
            raise (Busy if isinstance(cause, Busy) else StorageError)(
                "The erasure is logged and reads return nothing, but some bytes remain on disk. "
                f"{cause} Then repeat the erasure to remove them."
            ) from cause
    return purge


def _format_blocking_holds(plan: ErasurePlan) -> str:
    holds = (hold for scope, hold in plan.holds.protected.items() if scope in plan.scopes)
    return _format_names([*map(format_scope, dict.fromkeys(holds))])


def _format_names(names: list[str], separator: str = ", ") -> str:
    suffix = f" and {len(names) - _MAX_LISTED_NAMES:,} more" if names[_MAX_LISTED_NAMES:] else ""
    return separator.join(names[:_MAX_LISTED_NAMES]) + suffix


def _check_not_held(plan: ErasurePlan) -> None:
    if holds := _format_blocking_holds(plan):
        raise Forbidden(
            f"A hold on {holds} protects part of the target, so nothing was erased; "
            "release it first."
        )


def _scan_target(
    reader: LogReader, target: ErasureTarget, plan: ErasurePlan
) -> Generator[Progress, None, list[SpoolFile]]:
    yield from plan.run()
    spooled = _find_spooled_files(reader, target)
    plan.scopes.update(*spooled.values())
    return [*spooled]


def _prove_events(reader: LogReader, seqs: list[int]) -> list[Proof]:
    try:
        signed = sign_log(reader)
        with reader.snapshot():
            return [prove_event(reader, seq, signed) for seq in seqs]
    except ColibriError as error:
        logger.info("Cannot prove the erasure events %s: %s", seqs, error)
        return []


def _drain_spool(reader: LogReader) -> None:
    """Record the events that are spooled for this store."""
    appender, files = Appender(reader.conn), spool.list_files(reader.store, spool.LOCAL)
    deliver_spooled_events(files, lambda events: appender.commit_request(RecordEvents(events)))


def _find_spooled_files(reader: LogReader, target: ErasureTarget) -> dict[SpoolFile, list[Scope]]:
    """Return the unrecorded spool files that `target` selects, each with its scopes."""
    matches: dict[SpoolFile, list[Scope]] = {}
    if not (target.scope or target.matcher):
        return matches
    for file in (*spool.list_files(reader.store), *_list_temporary_files(reader)):
        if (data := file.read()) is None or _is_recorded(reader, _get_event_key(file)):
            continue
        scopes = _get_spooled_scopes(reader, data)
        if target.matcher:
            fields = "input", "output", "context", "intent", "project"
            is_match = target.matcher.search_json(data, fields).kind == MatchKind.MATCH
        elif scopes or not target.scope:
            is_match = target.scope in scopes
        else:  # a temporary file that a crash truncated
            is_match = all(field in data for field in encode_scope(target.scope))
        if is_match:
            matches[file] = scopes
    return matches


def clear_spool(reader: LogReader, files: list[SpoolFile]) -> None:
    """Remove `files`, and every copy of a recorded event that a crash left in the spool."""
    spool.remove_recorded_files(reader.store, partial(_is_recorded, reader))
    temporary_files = _list_temporary_files(reader)
    for file in files + [f for f in temporary_files if _is_recorded(reader, _get_event_key(f))]:
        file.remove()
        with translate_file_errors(f"sync {file.directory}"):
            sync_path(file.directory)


def _list_temporary_files(reader: LogReader) -> Iterator[SpoolFile]:
    for directory in spool.list_directories(reader.store):
        try:
            yield from [SpoolFile(path.name, directory) for path in directory.glob(".*.tmp")]
        except OSError as error:
            logger.warning("Cannot list the spool directory %s: %s", directory, error)


def _get_event_key(file: SpoolFile) -> str:
    return file._replace(name=file.name.lstrip(".")).key


def _is_recorded(reader: LogReader, key: str) -> bool:
    with reader.snapshot():
        return bool(reader.get_indexed_entries(LOOKUPS, IDEMPOTENCY + key))


def _get_spooled_scopes(reader: LogReader, data: bytes) -> list[Scope]:
    event = decode_salted_fields(data)
    session_id, task_id = event.get("session_id"), event.get("task_id")
    if not isinstance(session_id, str):
        return []
    successor_id = session_id
    with reader.snapshot(), suppress(NotFound):  # the session is not in the log yet
        successor_id = find_last_successor(reader, session_id)
        task_id = find_session_start(reader, successor_id).task_id
    return [
        (None, session_id),
        (None, successor_id),
        *([(task_id, None)] if isinstance(task_id, str) else []),
    ]
