"""Record OpenTelemetry exports, and seal their sessions when they are idle."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from importlib.util import find_spec

import msgspec

from colibri.access.principals import Principal
from colibri.api.access import bind_log
from colibri.api.log import Log
from colibri.append.sealing import SealSession
from colibri.core.errors import Busy, Conflict, DamagedStore
from colibri.core.times import parse_timestamp
from colibri.ingest.otlp.idle import find_idle_traces
from colibri.ingest.otlp.mapping import MappedExport, map_export
from colibri.ingest.otlp.recording import RecordTraces, split_into_requests
from colibri.ingest.otlp.spans import BODY_TOO_LARGE_MESSAGE as BODY_TOO_LARGE_MESSAGE
from colibri.ingest.otlp.spans import LOGS as LOGS
from colibri.ingest.otlp.spans import MAX_BODY_BYTES as MAX_BODY_BYTES
from colibri.ingest.otlp.spans import TRACES as TRACES
from colibri.ingest.otlp.spans import BodyTooLarge as BodyTooLarge

MAX_PENDING_REQUESTS = 64
_MAX_PENDING_BYTES = 2 * MAX_BODY_BYTES
_MAX_ACTIVE_REQUESTS = 4
"""The requests that are decoded or await their commit, which bounds decompressed memory."""
_SEAL_BATCH_SIZE = 64

logger = logging.getLogger("colibri.api")


class ExportResult(msgspec.Struct):
    counts: dict[str, int]
    """The number of items by outcome: stored, duplicate, ignored or rejected."""
    rejections: list[str]
    """The reason for each item that was not stored because it is invalid."""


def is_otlp_installed() -> bool:
    return bool(find_spec("opentelemetry") and find_spec("opentelemetry.proto"))


class OtlpReceiver:
    def __init__(self, log: Log, on_items: Callable[[str, str, int], None] | None = None) -> None:
        """`on_items` is called with a signal, an outcome and a number of items."""
        self._log, self._on_items = log, on_items
        self._active_requests = asyncio.Semaphore(_MAX_ACTIVE_REQUESTS)
        self._decoding = asyncio.Lock()
        """More threads would only contend for the GIL with the event loop and the writer."""
        self._pending_count = self._pending_bytes = 0

    async def receive_export(
        self,
        signal: str,
        body: bytes,
        principal: Principal,
        *,
        is_json: bool,
        is_gzip: bool = False,
    ) -> ExportResult:
        """Store the new items of `body` durably, under the name of `principal`.

        Raise InvalidParams if `body` is malformed, and Busy if too many requests are pending.
        """
        writer = bind_log(self._log, principal).runtime.writer
        if (
            self._pending_count >= MAX_PENDING_REQUESTS
            or self._pending_bytes + len(body) > _MAX_PENDING_BYTES
        ):
            raise Busy("Too many exports are waiting for the store; retry shortly.")
        counts = Counter(stored=0, duplicate=0)
        self._pending_count += 1
        self._pending_bytes += len(body)
        try:
            async with self._active_requests:
                async with self._decoding:
                    export, requests = await asyncio.to_thread(
                        _prepare_request, signal, body, principal.agent_id, is_json, is_gzip
                    )
                for request in requests:
                    counts.update(await writer.submit_request(request))
        finally:
            self._pending_count -= 1
            self._pending_bytes -= len(body)
        counts.update(ignored=export.ignored_count, rejected=len(export.rejections))
        if self._on_items:
            for outcome, count in counts.items():
                self._on_items(signal, outcome, count)
        return ExportResult(counts, export.rejections)


def _prepare_request(
    signal: str, body: bytes, token_name: str, is_json: bool, is_gzip: bool
) -> tuple[MappedExport, list[RecordTraces]]:
    from colibri.ingest.otlp.decoding import decode_export

    export = map_export(decode_export(signal, body, is_json=is_json, is_gzip=is_gzip), token_name)
    return export, split_into_requests(export.traces, token_name)


class TraceSealer:
    """Seals the sessions of idle traces, including those that an earlier process left open."""

    def __init__(self, log: Log, idle_seconds: float) -> None:
        self._log, self._idle_time = log, timedelta(seconds=idle_seconds)
        self._start_seq = 0

    async def seal_idle_traces(self) -> None:
        runtime = self._log.runtime
        since = parse_timestamp("since", datetime.now(UTC) - self._idle_time)
        ids, next_seq = await runtime.run_in_snapshot(find_idle_traces, since, self._start_seq)
        for start in range(0, len(ids), _SEAL_BATCH_SIZE):
            requests = [
                SealSession(id, idle_since=since) for id in ids[start : start + _SEAL_BATCH_SIZE]
            ]
            await asyncio.gather(*map(self._submit_seal, requests))
        if ids:
            await runtime.try_sign_log()
        self._start_seq = next_seq

    async def _submit_seal(self, request: SealSession) -> None:
        try:
            await self._log.runtime.run_on_reader(request.prepare_tree)
            await self._log.runtime.writer.submit_request(request)
        except Conflict:
            logger.debug("Session %r has a new span and stays open.", request.session_id)
        except DamagedStore as error:  # it must not prevent the other seals
            logger.warning("Session %r was not sealed: %s", request.session_id, error)
