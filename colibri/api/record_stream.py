"""The records that match filters, in pages, optionally followed by those appended later."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from functools import partial
from typing import Unpack, cast

from colibri.api.forwarding import forward_if_remote
from colibri.api.runtime import FacadeBase
from colibri.core.errors import Conflict
from colibri.core.limits import check_count
from colibri.core.times import resolve_period
from colibri.projections.reader import LogReader
from colibri.query.calls import find_calls
from colibri.query.filters import Filters, RecordSelection
from colibri.query.records import StoredRecord, load_records

_MAX_PAGE_CHARS = 4 << 20


async def stream_records(
    log: FacadeBase,
    filters: Filters,
    *,
    last: int | None = None,
    newest_first: bool = False,
    live: bool = False,
    counts_calls: bool = False,
) -> AsyncGenerator[list[StoredRecord], None]:
    """Yield pages of the records that match `filters`, or only of the newest `last` records.

    With `live`, continue with the records that any process appends later. With
    `counts_calls`, the records of a call count as one.
    """
    # Resolve relative ages to fixed timestamps once.
    filters = filters | cast(Filters, resolve_period(filters.get("since"), filters.get("until")))
    start, end = await find_record_range(log, last, counts_calls, **filters)
    pages = stream_record_range(log, start, end, newest_first, live, **filters)
    async with aclosing(pages):
        async for page in pages:
            yield page


@forward_if_remote
async def find_record_range(
    log: FacadeBase, last: int | None, counts_calls: bool, **filters: Unpack[Filters]
) -> tuple[int, int]:
    """Return the `seq` range `[start, end)` of the newest `last` matches, or of the whole log."""
    if last is not None:
        check_count("limit", last, 0)

    def find_range(reader: LogReader) -> tuple[int, int]:
        selection = RecordSelection(reader, filters)
        start = 0 if last is None else _find_tail_start(reader, selection, last, counts_calls)
        return start, reader.size

    return await log.runtime.run_in_snapshot(find_range)


@forward_if_remote
async def stream_record_range(
    log: FacadeBase,
    start: int,
    end: int,
    newest_first: bool,
    live: bool,
    **filters: Unpack[Filters],
) -> AsyncGenerator[list[StoredRecord], None]:
    check_count("start", start, 0)
    check_count("end", end, start)
    job = partial(_scan_records, filters, start, end, newest_first, live)
    async with aclosing(log.runtime.run_job(job)) as pages:
        async for page in pages:
            if page:
                yield page
            else:
                await log.runtime.wait_for_events()


def _scan_records(
    filters: Filters, start: int, end: int, newest_first: bool, live: bool, reader: LogReader
) -> Iterator[list[StoredRecord]]:
    """Yield pages. With `live`, an empty page signals that the scan has reached the head."""
    with reader.snapshot():
        selection = RecordSelection(reader, filters)
    yield from _read_pages(reader, selection, start, end, newest_first)
    while live:
        with reader.snapshot():
            start, end = end, reader.size
            if end > start:
                selection = RecordSelection(reader, filters)  # a project may have new sessions
        if end < start:
            raise Conflict(f"The log size decreased from {start} to {end}; run `colibri verify`.")
        if end == start:
            yield []
        else:
            yield from _read_pages(reader, selection, start, end, newest_first)


def _find_tail_start(
    reader: LogReader, selection: RecordSelection, last: int, counts_calls: bool
) -> int:
    start, counted_seqs = reader.size, set[int]()
    for batch in selection.iterate_batches(newest_first=True, batch_size=min(max(last, 64), 1024)):
        calls = find_calls(reader, batch) if counts_calls else {}
        for entry in batch:
            if len(counted_seqs) == last:
                return start
            start = entry.seq
            counted_seqs.add(calls[start].first.seq if start in calls else start)
    return start


def _read_pages(
    reader: LogReader, selection: RecordSelection, start: int, end: int, newest_first: bool
) -> Iterator[list[StoredRecord]]:
    """Yield pages of `[start, end)`. Hold no snapshot across a yield: the consumer may block."""
    batches, entries = selection.iterate_batches(start, end, newest_first=newest_first), None
    while True:
        page, char_count = [], 0
        with reader.snapshot():
            if not (entries := entries or next(batches, None)):
                return
            for record in load_records(reader, entries, with_flags=selection.is_flagged):
                page.append(record)
                if (char_count := char_count + len(record.content or "")) >= _MAX_PAGE_CHARS:
                    break
        entries = entries[len(page) :]
        yield page
