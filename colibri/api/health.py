"""Summarize a store and check its latest checkpoint, without verifying its records."""

from collections import Counter

import msgspec

import colibri
from colibri.access.findings import redact_problems
from colibri.checkpoints.cosigners import find_witness_conflicts
from colibri.checkpoints.signer import SignedHead
from colibri.checkpoints.status import SigningStatus, read_signing_status
from colibri.core.errors import ColibriError
from colibri.core.findings import Finding
from colibri.projections.definitions import ACTIVITY, HOUR_PREFIX_CHARS, SESSIONS, TASKS
from colibri.projections.reader import LogReader
from colibri.query.monitor import IntegrityMonitor
from colibri.retention.holds import list_holds
from colibri.retention.purge import list_unfinished_erasures
from colibri.retention.stats import count_action_zones, count_content_states, count_thought_zones
from colibri.store import spool
from colibri.witness.status import WitnessStatus, list_witness_statuses


class LastCheckpoint(msgspec.Struct, frozen=True):
    size: int
    root_hash: str
    verifier_key: str


class Health(msgspec.Struct, frozen=True, kw_only=True):
    status: str
    """`ok`, or `degraded` when there are problems."""
    version: str
    path: str
    database: str
    read_only: bool
    size_bytes: int
    event_count: int
    thought_count: int
    action_count: int
    task_count: int
    session_count: int
    zones: dict[str, int]
    """The number of thoughts and actions in each zone."""
    thought_zones: dict[str, int]
    content_states: dict[str, int]
    """The number of thoughts and actions with plain, compressed, archived or erased content."""
    hold_count: int
    last_checkpoint: LastCheckpoint | None
    projection_lag: int
    spooled_count: int
    problems: list[str]
    witnesses: list[WitnessStatus] = []


class HourlyActivity(msgspec.Struct, frozen=True):
    hour: str
    """`YYYY-MM-DDTHH`, in UTC."""
    kind: str
    count: int


def read_activity(reader: LogReader) -> list[HourlyActivity]:
    """Return the event count for each hour and kind, oldest first."""
    heads = sorted(reader.read_heads_between(ACTIVITY, "", "~").items())
    return [
        HourlyActivity(key[:HOUR_PREFIX_CHARS], key.rpartition(" ")[2], head.length)
        for key, head in heads
    ]


def find_signing_problem(status: SigningStatus) -> str | None:
    """Return a message if the checkpoint is invalid or new events cannot be signed."""
    if isinstance(status.checkpoint, Finding):
        return status.checkpoint.message
    if status.remote_signer and status.is_overdue:
        return (
            f"New events are not signed: the checkpoint covers {status.checkpoint.head.size:,} of "
            f"{status.log_size:,} events. Start the signer, at {status.remote_signer}."
        )
    return status.key_finding.message if status.key_finding else None


def _read_witnesses(reader: LogReader, problems: list[str]) -> list[WitnessStatus]:
    """Return the status of each witness, and add conflicts and long outages to `problems`."""
    try:
        problems += [finding.message for finding in find_witness_conflicts(reader)]
        statuses = list_witness_statuses(reader)
    except ColibriError as error:
        problems.append(f"The status of the witnesses is unknown. {error}")
        return []
    problems += filter(None, (status.describe_outage() for status in statuses))
    return statuses


def read_health(reader: LogReader) -> Health:
    """Return the store's counts and problems. `reader` must not be in a snapshot."""
    health = _compute_health(reader.unrestricted)
    if reader.owner is None:
        return health
    return msgspec.structs.replace(
        health, path="", witnesses=[], problems=redact_problems(reader, health.problems)
    )


def _compute_health(reader: LogReader) -> Health:
    store, status = reader.store, read_signing_status(reader)
    signed, spooled_count = status.checkpoint, len(spool.list_files(store))
    problems = []
    # The signing key is required only when there are events to sign.
    is_fully_signed = isinstance(signed, SignedHead) and signed.head.size >= status.log_size
    if not is_fully_signed and (problem := find_signing_problem(status)):
        problems.append(problem)
    with reader.snapshot():
        if reader.projections_invalid:
            problems.append(
                "The projections do not match the log; run `colibri verify`, then `colibri replay`."
            )
        if spooled_count and (backlog := spool.describe_backlog(store)):
            problems.append(backlog)
        if list_unfinished_erasures(reader):
            problems.append(
                "An erasure has not removed all its bytes yet; if it is no longer running, "
                "run `colibri retain` to complete it."
            )
        witnesses = _read_witnesses(reader, problems)
        kind_counts: Counter[str] = Counter()
        for hour in read_activity(reader):
            kind_counts[hour.kind] += hour.count
        task_lengths = reader.count_heads_by_length(TASKS)
        thought_zones, action_zones = (
            count_thought_zones(reader, task_lengths),
            count_action_zones(reader),
        )
        hold_count = len(list_holds(reader))
        finding = reader.get_shared(IntegrityMonitor).first_finding
        if finding and finding.message not in problems:
            problems.append(finding.message)
        return Health(
            status="degraded" if problems else "ok",
            version=colibri.__version__,
            path=str(store),
            database=reader.conn.describe_backend(),
            read_only=store.read_only,
            size_bytes=reader.conn.get_size_bytes(),
            event_count=reader.size,
            thought_count=kind_counts["thought"],
            action_count=kind_counts["action"],
            task_count=task_lengths.total(),
            session_count=reader.count_heads_by_length(SESSIONS).total(),
            zones={zone: size + action_zones[zone] for zone, size in thought_zones.items()},
            thought_zones=thought_zones,
            content_states=count_content_states(
                reader, kind_counts["thought"] + kind_counts["action"]
            ),
            hold_count=hold_count,
            last_checkpoint=LastCheckpoint(
                signed.head.size, signed.head.root.hex(), str(signed.key)
            )
            if isinstance(signed, SignedHead)
            else None,
            projection_lag=reader.size - reader.cursor,
            spooled_count=spooled_count,
            problems=problems,
            witnesses=witnesses,
        )
