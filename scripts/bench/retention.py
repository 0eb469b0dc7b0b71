"""Retention: sizes, rates, reads in each state, and erasure."""

import asyncio
import itertools
from contextlib import closing
from functools import partial
from pathlib import Path

import colibri
from bench.harness import (
    Bench,
    Figure,
    benchmark,
    build_index,
    measure_loop_lag_ms,
    measure_median_ms,
    measure_peak_memory_mb,
    measure_seconds,
)
from bench.verification import measure_job_rate
from bench.workload import generate_events, record_events
from colibri.store.backends import connect
from colibri.store.location import locate_store

_RETAIN = """
import sys, colibri
with colibri.open_log_sync(sys.argv[1]) as log:
    assert log.retain().compressed_count
"""


def copy_zoned_store(bench: Bench, events: int) -> Path:
    """Return a copy of a store that has records in all three zones."""
    tasks = None if events > 500_000 else events // 4000
    return bench.copy_store(bench.get_store(events, tasks))


def delete_database(db: Path) -> None:
    db.unlink()  # copies of the large store would fill a small disk


@benchmark
def measure_retain(bench: Bench):
    plain, retained = copy_zoned_store(bench, bench.large_size), []

    def measure_rate() -> float:
        if retained:
            delete_database(retained.pop())
        retained.append(bench.copy_store(plain))
        with colibri.open_log_sync(retained[0]) as log:
            return log.size() / measure_seconds(log.retain)

    ours, verifying = bench.measure_interleaved(
        measure_rate, lambda: measure_job_rate(plain, "verify")
    )
    yield Figure("Retain, large store", ours, "/s", "verification", verifying, 0.25, 0.5)
    (db,) = retained
    yield from _measure_sizes(plain, db, bench.large_size)
    yield Figure(
        "Verification after retain", measure_job_rate(db, "verify"), "/s", "before", verifying
    )
    yield from asyncio.run(_measure_reads(bench, db))


def _measure_sizes(plain: Path, db: Path, events: int):
    with closing(connect(locate_store(db))) as conn:
        ((content, compressed),) = conn.query(
            "SELECT sum(size), sum(length + length(members)) FROM placements WHERE file IS NULL"
        )
    yield Figure("Compressed content", compressed / 1e6, "MB", "plain", content / 1e6, 0.45)
    before, after = (path.stat().st_size / events for path in (plain, db))
    yield Figure("Database per record, after retain", after, "B", "before", before)
    files = sum(path.stat().st_size for path in Path(f"{db}.archive").iterdir())
    yield Figure("Database and archives per record", after + files / events, "B", "before", before)


async def _measure_reads(bench: Bench, db: Path) -> list[Figure]:
    async with colibri.open_log(db) as log:
        by_state: dict[str, list[str]] = {}
        for seq in bench.random.sample(range(1, bench.large_size), 1000):
            record = await log.get_record(await log.resolve_id(f"#{seq}"))
            by_state.setdefault(record.content_state, []).append(record.id)
        figures = []
        for state, must in ("compressed", 2), ("archived", 10):
            ids = by_state[state][:101]
            ms = await measure_median_ms(lambda ids=ids: log.get_record(ids.pop()), times=len(ids))
            figures.append(Figure(f"Reading one {state} record", ms, "ms", must=must))
        figures.append(
            Figure("Health, large store", await measure_median_ms(log.health), "ms", must=100)
        )
        return figures


@benchmark
def measure_store_size(bench: Bench):
    async def record_sessions(db: Path) -> int:
        events = itertools.islice(generate_events(bench.seed), bench.usual_size // 4)
        async with colibri.open_log(db) as log:
            return await record_events(log, events)

    payload_mb = asyncio.run(record_sessions(db := bench.make_path())) / 1e6
    work = "Store size on coding sessions"
    yield Figure(work, db.stat().st_size / 1e6, "MB", "payloads", payload_mb, 0.35, 0.12)
    asyncio.run(build_index(db))
    yield Figure(
        f"{work}, with search index", db.stat().st_size / 1e6, "MB", "payloads", payload_mb
    )


@benchmark
def measure_erasure(bench: Bench):
    def measure_ms(db: Path, size: int) -> float:
        with colibri.open_log_sync(db) as log:
            id = log.resolve_id(f"#{bench.random.randrange(1, size)}")
            return 1000 * measure_seconds(lambda: log.erase(id, reason="benchmark"))

    sizes = bench.large_size, bench.usual_size
    large_ms, usual_ms = bench.measure_interleaved(
        *(partial(measure_ms, bench.copy_store(bench.get_store(size)), size) for size in sizes)
    )
    yield Figure("Erase one record, large store", large_ms, "ms", "usual store", usual_ms, 2)
    yield Figure("Erase one record, large store, time", large_ms, "ms", goal=100)


@benchmark
def measure_lag_and_memory(bench: Bench):
    async def measure_lag(db: Path) -> float:
        async with colibri.open_log(db) as log:
            return await measure_loop_lag_ms(log.retain())

    usual, large = (
        copy_zoned_store(bench, bench.usual_size),
        copy_zoned_store(bench, bench.large_size),
    )
    ms = asyncio.run(measure_lag(copy := bench.copy_store(large)))
    delete_database(copy)
    yield Figure("Event-loop lag during retain, p99", ms, "ms", must=10, goal=2)
    big, small = (measure_peak_memory_mb(_RETAIN, db) for db in (large, usual))
    yield Figure("Memory of retain, large store", big, "MB", "usual store", small, 1.5, 1)
