"""The PostgreSQL store, on a cluster of its own on this machine, with durable commits."""

import asyncio
import multiprocessing
import os
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from threading import Barrier
from unittest.mock import patch

import colibri
from bench.append import (
    Thoughts,
    append_concurrently,
    append_in_batches,
    append_sequentially,
    measure_append_rate,
)
from bench.harness import Bench, Figure, benchmark, measure_median_ms, measure_seconds
from bench.peers import EventSourcing
from tests.support.postgres import Cluster, get_schema, run_cluster


@contextmanager
def _run_cluster(bench: Bench) -> Iterator[Cluster]:
    """Start a durable cluster, with the store directories under the scratch directory."""
    with (
        patch.dict(os.environ, XDG_DATA_HOME=str(bench.make_path("data"))),
        run_cluster(fsync="on") as cluster,
    ):
        yield cluster


def _measure_peer_rate(cluster: Cluster, thoughts: Thoughts) -> float:
    cluster.execute(f"CREATE SCHEMA {(schema := get_schema(cluster.make_address()))}")
    settings = {"DBNAME": "postgres", "HOST": "127.0.0.1", "PORT": str(cluster.port)}
    settings |= {"USER": "colibri", "PASSWORD": "unused", "SCHEMA": schema}
    environment = {f"POSTGRES_{name}": value for name, value in settings.items()}
    peer = EventSourcing({"PERSISTENCE_MODULE": "eventsourcing.postgres", **environment})
    try:
        return peer.append(thoughts)
    finally:
        peer.app.close()


def _run_writer(db: str, thoughts: Thoughts, agents: int, ready: Barrier) -> tuple[float, float]:
    async def run() -> tuple[float, float]:
        async with colibri.open_log(db) as log:
            await asyncio.to_thread(ready.wait)
            started = time.time()
            await asyncio.gather(
                *(append_sequentially(log, thoughts[i::agents]) for i in range(agents))
            )
            await log.runtime.writer.save_projections()
            return started, time.time()

    return asyncio.run(run())


def _measure_fleet_rate(cluster: Cluster, thoughts: Thoughts, servers: int) -> float:
    """Return the append rate of 64 agents on shared tasks, divided among `servers` processes."""
    db, context = cluster.make_address(), multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(servers, context) as pool:
        ready = manager.Barrier(servers)
        runs = [
            pool.submit(_run_writer, db, thoughts[i::servers], 64 // servers, ready)
            for i in range(servers)
        ]
        starts, ends = zip(*(run.result() for run in runs), strict=True)
    return len(thoughts) / (max(ends) - min(starts))


@benchmark
def measure_appending(bench: Bench) -> Iterator[Figure]:
    thoughts = list(bench.make_thoughts(6_400 if bench.quick else 12_800))
    with _run_cluster(bench) as cluster:
        concurrent_rate, sequential_rate, batched, peer, *fleets = bench.measure_interleaved(
            lambda: measure_append_rate(cluster.make_address(), thoughts, append_concurrently),
            lambda: measure_append_rate(
                cluster.make_address(), thoughts[:1000], append_sequentially
            ),
            lambda: measure_append_rate(cluster.make_address(), thoughts, append_in_batches),
            lambda: _measure_peer_rate(cluster, thoughts[:1000]),
            *(partial(_measure_fleet_rate, cluster, thoughts, servers) for servers in (2, 4)),
        )
    against = "eventsourcing on the same cluster"
    yield Figure(
        "PostgreSQL: append, 64 agents, 1 server", concurrent_rate, "records/s", against, peer, 3
    )
    for servers, rate in zip((2, 4), fleets, strict=True):
        work = f"PostgreSQL: append, 64 agents, {servers} servers"
        yield Figure(work, rate, "records/s", against, peer)
    yield Figure("PostgreSQL: append, one agent", sequential_rate, "records/s", against, peer)
    yield Figure("PostgreSQL: append in batches of 500", batched, "records/s")


def _measure_verify_rate(db: Path | str) -> float:
    with colibri.open_log_sync(db, read_only=True) as log:
        started, report = time.perf_counter(), log.verify()
        assert report.valid, report.findings
        return report.event_count / (time.perf_counter() - started)


@benchmark
def measure_reading(bench: Bench) -> Iterator[Figure]:
    """Measure reads of the usual store after importing it into PostgreSQL."""
    original, bundle = (
        bench.copy_store(bench.get_store(bench.usual_size)),
        bench.make_path("bundle.jsonl"),
    )
    with colibri.open_log_sync(original) as log:
        key = log.export(bundle).verifier_key
    with _run_cluster(bench) as cluster:
        db = cluster.make_address()
        elapsed = measure_seconds(lambda: asyncio.run(colibri.import_bundle(bundle, db, key=key)))
        yield Figure("PostgreSQL: moving a store in", bench.usual_size / elapsed, "events/s")
        ours, sqlite = bench.measure_interleaved(
            lambda: _measure_verify_rate(db), lambda: _measure_verify_rate(original)
        )
        yield Figure("PostgreSQL: verification", ours, "events/s", "SQLite", sqlite, must=0.5)
        yield from asyncio.run(_measure_searches(db))


async def _measure_searches(db: str) -> list[Figure]:
    async with colibri.open_log(db) as log:
        await log.acknowledge("moved", new_key=True)
        await log.record_thought(type="plan", task_id="rare", agent_id="a", content="zanzibar")
        await log.search("zanzibar")
        return [
            Figure(f"PostgreSQL: search for a {kind} word", ms, "ms", must=must)
            for kind, word, must in (("rare", "zanzibar", 20), ("common", "the", 200))
            if (ms := await measure_median_ms(partial(log.search, word), 7))
        ]
