"""Record one hook payload: detect its host, parse it, and follow the session's transcripts."""

import os
import re
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from colibri.append.captured import CapturedEvent, CaptureResult
from colibri.core.errors import Forbidden, InvalidParams, NotAnchored
from colibri.core.logs import get_logger
from colibri.core.sanitize import parse_json, truncate_name
from colibri.core.zones import DEFAULT_BOUNDS
from colibri.ingest.detection import detect_host
from colibri.ingest.events import sanitize_event
from colibri.ingest.exclusions import Exclusions
from colibri.ingest.factory import DELIVERY_ID
from colibri.ingest.hosts import Host, Payload, list_host_names, load_host
from colibri.ingest.recorder import Recorder, open_sink
from colibri.store.files import FilePath
from colibri.store.location import locate_store

_HEADER_FIELD_PATTERN = (
    r'"(session_id|hook_event_name|cwd|prompt_id|tool_name|tool_use_id)"\s*:\s*"([^"]*)"'
)
_TRANSCRIPT_TIMEOUT_SECONDS = 0.4
"""Time limit for reading transcripts in one hook. The next turn boundary resumes."""

logger = get_logger("ingest")


class ProcessRequired(Exception):
    """The payload depends on the working directory and environment of the hook's own process."""


def parse_payload(
    data: bytes,
    agent_id: str | None = None,
    host_name: str | None = None,
    delivery_id: str | None = None,
) -> tuple[type[Host], Payload]:
    """Return the host that sent `data`, and the payload with its events sanitized."""
    fields = _parse_fields(data)
    host = load_host(detect_host(fields, host_name))
    token = DELIVERY_ID.set(delivery_id)
    try:
        payload = host.parse_payload(fields)
    finally:
        DELIVERY_ID.reset(token)
    events = [sanitize_event(event) for event in payload.events]
    for event in events:
        event.agent_id = truncate_name(agent_id or host.name)
    return host, payload._replace(events=events)


def _parse_fields(data: bytes) -> dict[str, Any]:
    try:
        fields = parse_json(data)
    except ValueError as error:
        # Record an unparsable payload as text, so that deep nesting cannot bypass the log.
        text = data.decode(errors="replace")
        fields = dict(reversed(re.findall(_HEADER_FIELD_PATTERN, text)))
        if not fields.get("session_id"):
            raise InvalidParams(f"Standard input is not a JSON hook payload: {error}.") from None
        fields["tool_input" if "tool_name" in fields else "unparsed"] = text
    if not isinstance(fields, dict):
        raise InvalidParams(f"A hook payload must be a JSON object, not {type(fields).__name__}.")
    return fields


def record_payload(
    data: bytes,
    *,
    db: FilePath | None = None,
    anchor_dir: FilePath | None = None,
    url: str | None = None,
    agent_id: str | None = None,
    host_name: str | None = None,
    delivery_id: str | None = None,
    is_hook_process: bool = True,
) -> str:
    """Record or spool the payload `data`, and return the hook's standard output.

    A second call with the same `delivery_id` records nothing. Unless `is_hook_process`, raise
    ProcessRequired, before any write, for a payload that runs Git or has a relative path.
    """
    is_valid_host = host_name is None or _has_host(host_name)
    host, payload = parse_payload(data, agent_id, host_name if is_valid_host else None, delivery_id)
    if not is_hook_process and (
        payload.is_turn_boundary or not all(map(os.path.isabs, payload.transcript_paths))
    ):
        raise ProcessRequired
    exclusions = Exclusions()
    events = [event for event in payload.events if not exclusions.contains_event(event)]
    results: dict[str, CaptureResult] = {}
    if events or payload.is_turn_boundary:
        # Writes do not use zone bounds, so invalid zone settings must not lose the event.
        store = locate_store(db, anchor_dir=anchor_dir, bounds=DEFAULT_BOUNDS)
        with closing(Recorder(store, open_sink(store, url))) as recorder:
            # The payload is durable first, unless it seals the session that the rest belongs in.
            if immediate_events := [event for event in events if not event.seals]:
                results |= recorder.record_events(immediate_events)
            if payload.is_turn_boundary:
                agent_id = truncate_name(agent_id or host.name)
                _observe_turn_boundary(recorder, exclusions, host, payload, agent_id)
            if sealing_events := [event for event in events if event.seals]:
                results |= recorder.record_events(sealing_events)
        if isinstance(recorder.last_error, Forbidden | InvalidParams | NotAnchored):  # permanent
            raise InvalidParams(
                f"{recorder.last_error} The event is spooled; run `colibri doctor`."
            )
        if recorder.sink.is_signing_stopped:
            raise NotAnchored(
                "The event is recorded, but not signed; run `colibri verify` where the store is."
            )
    for event in events:
        if (result := results.get(event.key)) and result.rejection_reason:
            raise InvalidParams(
                f"{result.rejection_reason} The event is spooled; run `colibri doctor`."
            )
    if not is_valid_host:
        raise InvalidParams(f"--host must be one of {', '.join(list_host_names())}.")
    return host.format_reply(payload, _get_session_context(events, results))


def _has_host(name: str) -> bool:
    try:
        return name.replace("-", "_").isidentifier() and load_host(name).name == name
    except (ModuleNotFoundError, AttributeError):
        return False


def _observe_turn_boundary(
    recorder: Recorder, exclusions: Exclusions, host: type[Host], payload: Payload, agent_id: str
) -> None:
    """Record what the payload omits. An error here must not lose the event that seals."""
    try:
        from colibri.ingest.git.observer import observe_working_trees

        observe_working_trees(recorder, exclusions, payload)
    except Exception as error:
        logger.warning("Git was not observed in session %r: %r", payload.session_id, error)
    try:
        from colibri.ingest.transcripts.following import FollowedSession, Follower

        has_ended = any(event.seals for event in payload.events)
        paths = list(payload.transcript_paths)
        follower = Follower(recorder, exclusions, _TRANSCRIPT_TIMEOUT_SECONDS)
        follower.follow_session(
            FollowedSession(host.name, payload.session_id, agent_id, paths, has_ended)
        )
        if any(event.include_context for event in payload.events):
            follower.recover_sessions()
    except Exception as error:
        logger.warning("The transcript of session %r was not read: %r", payload.session_id, error)


def _get_session_context(
    events: Sequence[CapturedEvent], results: dict[str, CaptureResult]
) -> str | None:
    for event in events:
        if event.include_context:
            result = results.get(event.key)
            return (result and result.session_context) or (
                f"Colibri is spooling this session (session_id {event.session_id!r}) because "
                "recording is unavailable; tell the user that `colibri doctor` shows why."
            )
    return None
