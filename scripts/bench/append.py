"""Appending through the Python API. A rate counts until the projections have caught up."""

import asyncio
import itertools
import multiprocessing
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import colibri
from bench.harness import Bench, Figure, benchmark, measure_loop_lag_ms
from bench.peers import EventSourcing, Vaara, measure_logsiegel_append, run_umadb
from bench.workload import Event, generate_events

Thoughts = Sequence[colibri.NewThought]
Work = Callable[[colibri.Log, Any], Awaitable[object]]


async def append_sequentially(log: colibri.Log, thoughts: Thoughts) -> None:
    for t in thoughts:
        await log.record_thought(
            type=t.type, task_id=t.task_id, agent_id=t.agent_id, content=t.content
        )


async def append_concurrently(log: colibri.Log, thoughts: Thoughts) -> None:
    await asyncio.gather(*(append_sequentially(log, thoughts[i::64]) for i in range(64)))


async def append_in_batches(log: colibri.Log, thoughts: Thoughts) -> None:
    for start in range(0, len(thoughts), 500):
        await log.record_thoughts(thoughts[start : start + 500])


async def append_tool_calls(log: colibri.Log, events: Sequence[Event]) -> None:
    async def run_agent(index: int) -> None:
        session = await log.start_session(intent="Benchmark")
        for event in events[index::64]:
            await log.record_action(**event.arguments | {"session_id": session.session_id})

    await asyncio.gather(*map(run_agent, range(64)))


def make_tool_calls(bench: Bench, count: int, min_bytes: int, max_bytes: int) -> list[Event]:
    """Return the workload's first `count` tool results whose payload is within the bounds."""
    events = (
        event
        for event in generate_events(bench.seed)
        if "call_id" in event.arguments and "output" in event.arguments
        if min_bytes <= event.payload_bytes <= max_bytes
    )
    return list(itertools.islice(events, count))


def measure_append_rate(db: Path | str, records: Sequence[Any], work: Work) -> float:
    async def run_appends() -> float:
        async with colibri.open_log(db) as log:
            started = time.perf_counter()
            await work(log, records)
            await log.runtime.writer.save_projections()
            return len(records) / (time.perf_counter() - started)

    return asyncio.run(run_appends())


def add_background_task(other: Callable[[colibri.Log], Awaitable[object]]) -> Work:
    """Return a 64-agent workload during which `other` runs repeatedly on the same loop."""

    async def run_with_background(log: colibri.Log, thoughts: Thoughts) -> None:
        async def repeat_task() -> None:
            while True:
                await other(log)

        task = asyncio.create_task(repeat_task())
        await append_concurrently(log, thoughts)
        task.cancel()

    return run_with_background


@benchmark
def measure_tool_calls(bench: Bench):
    for work, count, min_bytes, max_bytes, targets in (
        ("10 KB tool calls", 4000, 5000, 16_000, (2, 4)),
        ("tool calls of every size", 3000, 0, 8 << 20, ()),
    ):
        events = make_tool_calls(bench, count, min_bytes, max_bytes)
        ours, peer = bench.measure_interleaved(
            lambda e=events: measure_append_rate(bench.make_path(), e, append_tool_calls),
            lambda e=events: EventSourcing.open_sqlite(bench.make_path()).append_tool_calls(e),
        )
        yield Figure(f"Append {work}, 64 agents", ours, "/s", "eventsourcing", peer, *targets)


@benchmark
def measure_lag(bench: Bench):
    async def measure_work(work: Callable[[colibri.Log], Awaitable[object]]) -> float:
        async with colibri.open_log(bench.make_path()) as log:
            return await measure_loop_lag_ms(work(log))

    async def append_large_actions(log: colibri.Log) -> None:
        session = await log.start_session(intent="Benchmark")
        for event in large_calls:
            await log.record_action(**event.arguments | {"session_id": session.session_id})

    large_calls = make_tool_calls(bench, 40, 200_000, 8 << 20)
    large_thoughts = list(bench.make_thoughts(100, size=400_000))
    thoughts = list(bench.make_thoughts(30_000))
    for name, work in (
        ("tool calls over 200 KB", append_large_actions),
        ("400 KB thoughts", lambda log: append_sequentially(log, large_thoughts)),
        ("batches of 500", lambda log: append_in_batches(log, thoughts)),
    ):
        (ms,) = bench.measure_interleaved(lambda work=work: asyncio.run(measure_work(work)))
        yield Figure(f"Event-loop lag while appending {name}, p99", ms, "ms", must=10, goal=2)


@benchmark
def measure_upper_reference(bench: Bench):
    thoughts = list(bench.make_thoughts(50_000))
    with run_umadb(bench.make_path("umadb")) as append:
        ours, peer = bench.measure_interleaved(
            lambda: measure_append_rate(bench.make_path(), thoughts, append_in_batches),
            lambda: append(thoughts, 500),
        )
    yield Figure("Append in batches of 500", ours, "/s", "umadb, in Rust, without hashes", peer)


@benchmark
def measure_concurrent(bench: Bench):
    thoughts = list(bench.make_thoughts(32_000))
    few = thoughts[:3000]
    ours, *peers = bench.measure_interleaved(
        lambda: measure_append_rate(bench.make_path(), thoughts, append_concurrently),
        lambda: measure_logsiegel_append(bench.make_path("log"), few),
        lambda: EventSourcing.open_sqlite(bench.make_path()).append(few),
        lambda: Vaara(bench.make_path()).append(few),
    )
    best, name = max(zip(peers, ("logsiegel", "eventsourcing", "vaara"), strict=True))
    yield Figure("Append, 64 agents", ours, "/s", f"{name}, the fastest peer", best, 6, 10)


@benchmark
def measure_single(bench: Bench):
    thoughts = list(bench.make_thoughts(5000, tasks=1))
    ours, peer = bench.measure_interleaved(
        lambda: measure_append_rate(bench.make_path(), thoughts, append_sequentially),
        lambda: EventSourcing.open_sqlite(bench.make_path()).append(thoughts),
    )
    yield Figure("Append, one agent awaiting each", ours, "/s", "eventsourcing", peer, 0.9, 1.2)


@benchmark
def measure_batches(bench: Bench):
    thoughts, scattered = (list(bench.make_thoughts(50_000, tasks)) for tasks in (64, 100_000))
    ours, many, peer = bench.measure_interleaved(
        lambda: measure_append_rate(bench.make_path(), thoughts, append_in_batches),
        lambda: measure_append_rate(bench.make_path(), scattered, append_in_batches),
        lambda: EventSourcing.open_sqlite(bench.make_path()).append(thoughts, batch=500),
    )
    yield Figure("Append in batches of 500", ours, "/s", "eventsourcing", peer, 1.5, 2.5)
    yield Figure("Append in batches of 500, 100,000 tasks", many, "/s", "eventsourcing", peer)


def _append_thoughts_at(start_time: float, db: Path, thoughts: Thoughts) -> None:
    time.sleep(max(0, start_time - time.time()))
    measure_append_rate(db, thoughts, append_concurrently)


@benchmark
def measure_processes(bench: Bench):
    def measure_rate(count: int) -> float:
        db, start_time = bench.make_path(), time.time() + 0.3
        shares = [thoughts[i::count] for i in range(count)]
        list(pool.map(partial(_append_thoughts_at, start_time, db), shares))
        return len(thoughts) / (time.time() - start_time)

    thoughts = list(bench.make_thoughts(32_000))
    with ProcessPoolExecutor(8, multiprocessing.get_context("spawn")) as pool:
        measure_rate(8)  # starts the processes
        eight, one = bench.measure_interleaved(lambda: measure_rate(8), lambda: measure_rate(1))
    yield Figure("Append, 8 processes of 64 agents", eight, "/s", "one process", one, 0.7, 1)


@benchmark
def measure_contended(bench: Bench):
    async def consume_cpu(log: colibri.Log) -> None:
        sum(range(2000))
        await asyncio.sleep(0)

    thoughts, db = (
        list(bench.make_thoughts(16_000)),
        bench.copy_store(bench.get_store(bench.usual_size)),
    )
    alone, busy, verifying = bench.measure_interleaved(
        lambda: measure_append_rate(db, thoughts, append_concurrently),
        lambda: measure_append_rate(db, thoughts, add_background_task(consume_cpu)),
        lambda: measure_append_rate(db, thoughts, add_background_task(colibri.Log.verify)),
    )
    yield Figure("Append, 64 agents beside a busy task", busy, "/s", "alone", alone)
    yield Figure("Append, 64 agents beside a verification", verifying, "/s", "alone", alone)
