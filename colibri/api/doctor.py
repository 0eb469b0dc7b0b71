"""Diagnose the store or server, the anchor, the spool and the hosts' settings for `doctor`."""

import logging
import os
import shlex
import shutil
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Literal

import msgspec

from colibri.api.health import find_signing_problem
from colibri.checkpoints.status import SigningStatus, read_signing_status
from colibri.core.entries import Action
from colibri.core.errors import Busy, ColibriError, NotFound, SharedFilesystem
from colibri.core.findings import Finding
from colibri.core.sanitize import decode_salted_fields
from colibri.ingest.hosts import list_host_names, load_host
from colibri.ingest.install import Installation
from colibri.ingest.recorder import Recorder, open_sink
from colibri.ingest.remote_sink import parse_server_url
from colibri.projections.reader import LogReader, open_reader
from colibri.query.filters import RecordSelection
from colibri.query.monitor import IntegrityMonitor
from colibri.query.verified import ALTERED, load_verified_contents
from colibri.store import spool
from colibri.store.connection import Timeouts
from colibri.store.location import Store, locate_store
from colibri.verify.verifier import check_missing_database

_LOCK_TIMEOUT_SECONDS = 2.0
_MIN_FREE_BYTES = 64 << 20
_MAX_RECENT_BATCHES = 20
_INSTALL_REMEDY = "Run `colibri install HOST` and restart the host, or use `colibri proxy`."

logger = logging.getLogger("colibri.api")


class Check(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    status: Literal["ok", "note", "problem"]
    detail: str
    remedy: str | None = None


class Diagnosis(msgspec.Struct, frozen=True):
    healthy: bool
    checks: list[Check]
    spooled_count: int
    flushed_count: int


def run_diagnostics(db: str | None, url: str | None, *, flush: bool, everything: bool) -> Diagnosis:
    """Run every check on `db` or `url`, which default to the hosts' configured destination.

    Only `flush` modifies anything: it first delivers this destination's spooled events, or all
    spooled events if `everything` is set.
    """
    store, installed_url = _find_installed_destination(db)
    url = url or os.environ.get("COLIBRI_URL") or installed_url
    with closing(Recorder(store, open_sink(store, url))) as recorder:
        files = spool.list_files(store) if everything else recorder.list_backlog()
        results = recorder.drain_spool(files) if flush else {}
        is_local = recorder.sink.name == spool.LOCAL
        recorder.sink.run_maintenance()
        checks = [*(_check_store(store) if is_local else [_check_server(recorder)])]
        rejection_reasons = [
            result.rejection_reason for result in results.values() if result.rejection_reason
        ]
        checks += [_check_spool(recorder, rejection_reasons), *_check_hosts(store, url)]
    healthy = all(check.status != "problem" for check in checks)
    return Diagnosis(
        healthy, checks, len(spool.list_files(store)), len(results) - len(rejection_reasons)
    )


def _check_server(recorder: Recorder) -> Check:
    try:
        recorder.sink.send_events([])
    except ColibriError as error:
        return Check(
            "server", "problem", str(error), "Events are spooled until the server accepts them."
        )
    if recorder.sink.is_signing_stopped:
        detail = "The server records events, but cannot sign its log."
        return Check("server", "problem", detail, "Run `colibri verify` on the server.")
    return Check("server", "ok", "The server responds, and the token has write access.")


def _check_store(store: Store) -> Iterator[Check]:
    if finding := check_missing_database(store):
        yield _make_problem("store", finding.message)
        return
    if not store.postgres and not os.path.lexists(store.address):
        yield _check_filesystem(
            store, f"No store exists yet at {store}; the first write creates it.", "note"
        )
        return
    try:
        with closing(open_reader(store, timeouts=Timeouts(lock=_LOCK_TIMEOUT_SECONDS))) as reader:
            signing_status = read_signing_status(reader)
            with reader.snapshot():
                detail = f"{store} has {reader.size:,} events."
                checks = [
                    _check_database(reader),
                    _check_anchor(store, signing_status),
                    _check_capture(reader),
                ]
        check = _check_filesystem(store, detail, "ok")
        if check.status == "ok":
            writer = open_reader(store, write=True, timeouts=Timeouts(lock=_LOCK_TIMEOUT_SECONDS))
            with closing(writer), writer.conn.transaction():
                pass
        yield from (check, *checks)
    except Busy as error:
        yield Check("store", "problem", str(error), "Stop the process that holds the write lock.")
    except NotFound as error:
        yield Check("store", "note", str(error), "The first write creates or migrates it.")
    except ColibriError as error:
        remedy = "Grant this user write access to the store, restore it, or pass another --db."
        yield Check("store", "problem", str(error), remedy)


def _check_filesystem(store: Store, detail: str, status: Literal["ok", "note"]) -> Check:
    if store.postgres:
        return Check("store", status, detail)
    try:
        store.check_filesystem()
    except SharedFilesystem as error:
        return _make_problem("store", str(error))
    path = Path(store.address)
    directory = next(parent for parent in path.parents if os.path.lexists(parent))
    if not os.path.isdir(directory):
        return Check(
            "store", "problem", f"{directory} is not a directory.", "Move it, or pass another --db."
        )
    for target in (directory, path):
        if os.path.exists(target) and not os.access(target, os.W_OK):
            remedy = "Grant this user write access to it, or pass another --db."
            return Check("store", "problem", f"{target} is not writable.", remedy)
    if shutil.disk_usage(directory).free < _MIN_FREE_BYTES:
        remedy = "Free disk space; `colibri retain` shrinks the store."
        return Check("store", "problem", f"The disk of {directory} is nearly full.", remedy)
    return Check("store", status, detail)


def _check_database(reader: LogReader) -> Check:
    description = reader.conn.describe_backend()
    if "rollback journal" not in description:
        return Check("database", "ok", f"{description}.")
    return Check(
        "database",
        "note",
        f"{description}: safe, but slower. WAL is not used where it can lose commits.",
        "For WAL, use a Python with SQLite 3.51.3 or later, or install pysqlite3.",
    )


def _check_anchor(store: Store, status: SigningStatus) -> Check:
    if problem := find_signing_problem(status):
        return _make_problem("anchor", problem)
    assert not isinstance(status.checkpoint, Finding)
    signed_size = status.checkpoint.head.size
    coverage = f"{signed_size:,} of {status.log_size:,} events"
    if status.remote_signer:
        return Check("anchor", "ok", f"Another machine has signed {coverage}.")
    if not status.is_anchor_writable:
        detail = f"{store.anchor_dir} is not writable, so new events are not signed."
        return Check("anchor", "problem", detail, "Grant this user write access to it.")
    detail = f"The checkpoint in {store.anchor_dir} covers {coverage}."
    if signed_size < status.log_size:
        remedy = "The next write signs the log, as does `colibri checkpoint`."
        return Check("anchor", "note", detail, remedy)
    return Check("anchor", "ok", detail)


def _make_problem(name: str, message: str) -> Check:
    """Return a failed check whose remedy is the last sentence of `message`."""
    detail, _, remedy = message.rpartition(". ")
    if not detail:
        return Check(name, "problem", remedy)
    return Check(name, "problem", f"{detail}.", remedy)


def _check_capture(reader: LogReader) -> Check:
    batches = RecordSelection(reader, {"kind": "action"}).iterate_batches(newest_first=True)
    for batch in islice(batches, _MAX_RECENT_BATCHES):
        actions = [entry for entry in batch if type(entry) is Action and entry.idempotency_hash]
        for action, state, body, _ in load_verified_contents(reader, actions):
            if state == ALTERED and reader.get_shared(IntegrityMonitor).first_finding:
                detail = f"Event {action.seq} failed its integrity check."
                return Check("last capture", "problem", detail, "Run `colibri verify`.")
            context = decode_salted_fields(body).get("context")
            if isinstance(context, dict) and {"source", "observed_at"} <= context.keys():
                detail = (
                    f"{context['observed_at']}, by {context['source']}: {action.tool} in session "
                    f"{action.session_id}."
                )
                return Check("last capture", "ok", detail)
    return Check("last capture", "note", "No recent action was captured.", _INSTALL_REMEDY)


def _check_spool(recorder: Recorder, rejection_reasons: list[str]) -> Check:
    if not (backlog := spool.describe_backlog(recorder.store)):
        return Check("spool", "ok", "The spool is empty.")
    detail = " ".join(
        [f"{backlog.rpartition(';')[0]}.", *rejection_reasons[:1], str(recorder.last_error or "")]
    )
    destinations = {file.destination for file in spool.list_files(recorder.store)}
    remedy = "Fix any problem above. The next capture or `colibri doctor --flush` records them."
    if spool.REJECTED in destinations:
        remedy = (
            f"Files that end in .{spool.REJECTED} could not be read or recorded: "
            "`colibri doctor --flush --all` retries them; otherwise inspect and remove them."
        )
    elif destinations != {recorder.sink.name}:
        remedy = (
            "Some events have another destination or token: run `colibri doctor --flush` with "
            "that COLIBRI_URL and COLIBRI_TOKEN, or add --all to record them here."
        )
    return Check("spool", "problem", detail.strip(), remedy)


def _find_installed_destination(db: str | None) -> tuple[Store, str | None]:
    """Return the store and server URL that a host uses for `db`, or the first host's if None."""
    store, configured_db = locate_store(db), db or os.environ.get("COLIBRI_DB")
    for name in list_host_names():
        try:
            if (installation := Installation(load_host(name)())) and not configured_db:
                return installation.store, installation.url
            if installation and installation.store.address == store.address:
                return locate_store(db, anchor_dir=installation.anchor_dir), installation.url
        except ColibriError as error:  # `_check_hosts` reports it
            logger.debug("Skipping the settings of %s: %s", name, error)
    return store, None


def _check_hosts(store: Store, url: str | None) -> Iterator[Check]:
    """Check each host's settings, and that it records to the checked `store` or `url`."""
    for name in list_host_names():
        try:
            if installation := Installation(load_host(name)()):
                yield _check_settings(installation) or _check_destination(installation, store, url)
                if installation.hooks and (gap := installation.find_reasoning_gap()):
                    yield Check(f"{name} reasoning", "note", *gap)
        except ColibriError as error:
            yield Check(name, "note", str(error))


def _check_settings(installation: Installation) -> Check | None:
    name = installation.host.name
    reinstall_remedy = f"Run `colibri install {name}` again."
    for program in [
        installation.entry.get("command"),
        *(argv[0] for _, argv in installation.hooks),
    ]:
        if isinstance(program, str) and os.path.isabs(program) and not shutil.which(program):
            return Check(name, "problem", f"The command {program} is missing.", reinstall_remedy)
    if installation.hooks and (finding := installation.find_disabled_hooks()):
        return Check(name, "problem", *finding)
    if untrusted_events := installation.list_untrusted_events():
        detail = f"The host skips the hooks for {', '.join(untrusted_events)} as untrusted."
        return Check(name, "problem", detail, " ".join(installation.host.manual_steps))
    hooked_events = {json_path[1] for json_path, _ in installation.hooks}
    if missing_events := [
        event for event in installation.host.hook_events if event not in hooked_events
    ]:
        return Check(
            name, "note", f"No hook is installed for {', '.join(missing_events)}.", reinstall_remedy
        )
    if not installation.entry:
        return Check(
            name, "note", "The hooks are installed, but the MCP server is not.", reinstall_remedy
        )
    return None


def _check_destination(installation: Installation, store: Store, url: str | None) -> Check:
    installed_url, checked_url = (
        address and parse_server_url(address).geturl() for address in (installation.url, url)
    )
    detail = f"The host records to {installed_url or installation.store}"
    if (installed_url or str(installation.store)) == (checked_url or str(store)):
        return Check(installation.host.name, "ok", f"{detail}.")
    command = shlex.join(
        ["--db", str(installation.store), *(["--url", installed_url] if installed_url else [])]
    )
    remedy = f"Run `colibri doctor {command}`."
    return Check(installation.host.name, "note", f"{detail}, which was not checked.", remedy)
