"""Record the events that hooks and proxies send to a server."""

import asyncio

import msgspec

from colibri.access.principals import Principal
from colibri.api.log import Log
from colibri.append.captured import RecordEvents
from colibri.core.errors import InvalidParams
from colibri.core.limits import MAX_BATCH_SIZE
from colibri.ingest.events import CaptureRequest, CaptureResponse, sanitize_event
from colibri.query.projects import build_session_context

_MAX_INLINE_PARSE_BYTES = 2048
"""Larger bodies are parsed on a thread, so that they do not block the event loop."""


async def receive_events(log: Log, body: bytes) -> CaptureResponse:
    """Record the events in `body` in order, as the principal of `log` or its sub-identities.

    On an error the sender retries.
    """
    runtime, writer = log.runtime, log.runtime.writer
    if len(body) < _MAX_INLINE_PARSE_BYTES:
        request = _parse_request(body, runtime.principal)
    else:
        request = await asyncio.to_thread(_parse_request, body, runtime.principal)
    results = await writer.submit_request(request)
    # An operator may have acknowledged the incident since the last attempt.
    if runtime.is_signing_stopped or any(event.seals for event in request.events):
        await runtime.try_sign_log()
    for event, result in zip(request.events, results, strict=True):
        if event.include_context and result.session_id:
            result.session_context = await runtime.run_in_snapshot(
                build_session_context, result.session_id, event.project
            )
    return CaptureResponse(results, runtime.is_signing_stopped)


def _parse_request(body: bytes, principal: Principal) -> RecordEvents:
    try:
        events = msgspec.json.decode(body, type=CaptureRequest).events
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidParams(
            f"The request body is not a batch of captured events: {error}."
        ) from None
    if len(events) > MAX_BATCH_SIZE:
        raise InvalidParams(
            f"The batch has {len(events):,} events, over the limit of {MAX_BATCH_SIZE:,}; split it."
        )
    for event in events:
        event.agent_id = principal.qualify_agent_id(event.agent_id)
    # Sanitize again: the sender is not trusted to have masked the events.
    return RecordEvents([sanitize_event(event) for event in events])
