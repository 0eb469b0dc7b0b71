"""Verification, replay and proofs."""

import asyncio
import statistics
from functools import partial
from pathlib import Path

import colibri
from bench.harness import (
    Bench,
    Figure,
    benchmark,
    measure_loop_lag_ms,
    measure_median_ms,
    measure_peak_memory_mb,
    measure_seconds,
)
from bench.peers import EventSourcing, Vaara
from bench.sessions import get_session_store

_JOB = """
import sys, colibri
with colibri.open_log_sync(sys.argv[1]) as log:
    assert getattr(log, sys.argv[2])().valid
"""


def measure_job_rate(db: Path | str, job: str) -> float:
    """Return the events per second of `job`, which is `verify` or `replay`."""
    with colibri.open_log_sync(db) as log:

        def run_job() -> None:
            if not getattr(log, job)().valid:
                raise RuntimeError(f"{job} failed on {db}")

        return log.size() / measure_seconds(run_job)


@benchmark
def measure_verify(bench: Bench):
    db, vaara = bench.get_store(bench.large_size), Vaara(bench.make_path(), synchronous="OFF")
    vaara.append(list(bench.make_thoughts(bench.usual_size)))
    scattered = bench.get_store(bench.usual_size, tasks=bench.usual_size // 10)
    sessions = get_session_store(bench, bench.usual_size)
    *rates, peer = bench.measure_interleaved(
        *(partial(measure_job_rate, path, "verify") for path in (db, scattered, sessions)),
        vaara.verify,
    )
    yield Figure("Full verification, large store", rates[0], "/s", "vaara", peer, 4, 6)
    yield Figure("Full verification, 10 records a task", rates[1], "/s", "vaara", peer)
    yield Figure("Full verification, coding sessions", rates[2], "/s", "vaara", peer)


@benchmark
def measure_replay(bench: Bench):
    db = bench.copy_without_index(bench.get_store(bench.large_size))
    other = EventSourcing.open_sqlite(bench.make_path())
    other.append(list(bench.make_thoughts(bench.usual_size)), batch=500)
    measure_colibri, peer = bench.measure_interleaved(
        lambda: measure_job_rate(db, "replay"), other.replay
    )
    yield Figure("Replay, large store", measure_colibri, "/s", "eventsourcing", peer, 8, 15)


@benchmark
def measure_proof(bench: Bench):
    from pymerkle import SqliteTree

    size = bench.usual_size * 3
    db, other = bench.get_store(size), str(bench.make_path())
    SqliteTree(other).append_entries([bench.make_text().encode() for _ in range(size)])

    def sample_leaves() -> list[int]:
        return bench.random.sample(range(1, size), 21)

    async def measure_colibri() -> float:
        async with colibri.open_log(db) as log:
            ids = iter([await log.resolve_id(f"#{seq}") for seq in sample_leaves()])
            return 1000 / await measure_median_ms(lambda: log.prove(next(ids)))

    def measure_peer(earlier_proofs: int) -> float:
        """Return proofs per second after `earlier_proofs` have filled its subtree cache."""
        tree = SqliteTree(other)
        for index in bench.random.sample(range(1, size), earlier_proofs):
            tree.prove_inclusion(index)
        return 1 / statistics.median(
            measure_seconds(partial(tree.prove_inclusion, i)) for i in sample_leaves()
        )

    work = f"Inclusion proof, {size:,} events"
    rate, warm, hot = bench.measure_interleaved(
        lambda: asyncio.run(measure_colibri()), lambda: measure_peer(1), lambda: measure_peer(100)
    )
    yield Figure(work, rate, "/s", "pymerkle, warmed by one proof", warm, 30, 100)
    yield Figure(work, rate, "/s", "pymerkle, warmed by 100", hot)


@benchmark
def measure_task_verification(bench: Bench):
    def add_task(size: int) -> Path:
        db = bench.copy_store(bench.get_store(size))
        with colibri.open_log_sync(db) as log:
            log.record_thoughts(
                [colibri.NewThought("plan", "small", "a1", bench.make_text()) for _ in range(100)]
            )
        return db

    def measure_ms(db: Path, task_id: str | None, repeat: bool = False) -> float:
        """Time one verification in a newly opened log, which has verified no prefix."""
        with colibri.open_log_sync(db, read_only=True) as log:
            if repeat and not log.verify(task_id).valid:
                raise RuntimeError(f"verification failed on {db}")
            return 1000 * measure_seconds(partial(log.verify, task_id))

    usual, large = add_task(bench.usual_size), add_task(bench.large_size)
    usual_ms, large_ms, full_ms, repeat_ms = bench.measure_interleaved(
        partial(measure_ms, usual, "small"),
        partial(measure_ms, large, "small"),
        partial(measure_ms, large, None),
        partial(measure_ms, large, "small", repeat=True),
    )
    work = "Verify a 100-record task"
    yield Figure(f"{work}, usual store", usual_ms, "ms", must=500, goal=100)
    yield Figure(f"{work}, large store", large_ms, "ms", "full verification", full_ms, 0.5)
    yield Figure(f"{work} again, large store", repeat_ms, "ms", must=50)


@benchmark
def measure_lag_and_memory(bench: Bench):
    async def measure_lag(job: str) -> float:
        async with colibri.open_log(large) as log:
            return await measure_loop_lag_ms(getattr(log, job)())

    usual, large = bench.get_store(bench.usual_size), bench.get_store(bench.large_size)
    for job in ("verify", "replay"):
        if job == "replay":
            usual, large = map(bench.copy_without_index, (usual, large))
        (ms,) = bench.measure_interleaved(lambda job=job: asyncio.run(measure_lag(job)))
        yield Figure(f"Event-loop lag during {job}, p99", ms, "ms", must=10, goal=2)
        big, small = (measure_peak_memory_mb(_JOB, db, job) for db in (large, usual))
        yield Figure(f"Memory of {job}, large store", big, "MB", "usual store", small, 1.5, 1)


@benchmark
def measure_flat_reads(bench: Bench):
    async def measure_read(db: Path, operation_name: str) -> float:
        async def reopen_log() -> None:
            async with colibri.open_log(db):
                pass

        async with colibri.open_log(db) as log:
            seqs = bench.random.sample(range(1, await log.size()), 51)
            ids = iter([await log.resolve_id(f"#{seq}") for seq in seqs])
            work = {
                "Opening": reopen_log,
                "A head": lambda: log.chain_head("task-7"),
                "A page": lambda: log.list_records(task_id="task-7", limit=25, newest_first=True),
                "A get": lambda: log.get_record(next(ids)),
                "A proof": lambda: log.prove(next(ids)),
            }
            return await measure_median_ms(work[operation_name], times=len(seqs))

    stores = bench.get_store(bench.large_size), bench.get_store(10_000)
    for operation_name in ("Opening", "A head", "A page", "A get", "A proof"):
        big, small = bench.measure_interleaved(
            *(lambda db=db, w=operation_name: asyncio.run(measure_read(db, w)) for db in stores)
        )
        yield Figure(f"{operation_name}, large store", big, "ms", "10,000 events", small, 2, 1)
