"""Search and the thought tree."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import colibri
from bench.harness import Bench, Figure, benchmark, measure_median_ms, measure_seconds
from colibri.projections.reader import open_reader
from colibri.store.backends import open_search_index
from colibri.store.location import locate_store


@benchmark
def measure_search(bench: Bench) -> Iterator[Figure]:
    yield from _measure_indexing(bench.copy_without_index(bench.get_store(bench.usual_size)))
    yield from asyncio.run(
        _measure_searches(bench, bench.copy_store(bench.get_store(bench.large_size)))
    )


def _measure_indexing(db: Path) -> Iterator[Figure]:
    with colibri.open_log_sync(db) as log:
        rate = log.size() / measure_seconds(lambda: log.search("exception"))
    yield Figure("First search of the usual store, which indexes it", rate, "events/s")
    with closing(open_reader(locate_store(db))) as reader, reader.snapshot():
        segments = open_search_index(reader.conn).list_segments()
        size_bytes = sum(segment.get_size_bytes() for segment, _, _ in segments)
        yield Figure("Search index, for each record", size_bytes / reader.size, "bytes")


async def _measure_searches(bench: Bench, path: Path) -> list[Figure]:
    async with colibri.open_log(path) as log:
        rare = f"rare{bench.random.randrange(10**6)}"
        await log.record_thought(type="plan", task_id="rare", agent_id="a", content=f"A {rare}.")
        (hit,) = (await log.search(rare)).records
        figures = []
        await log.retain()
        cases = [
            ("a rare word", rare, {}, 20),
            ("a common word", "the", {}, 200),
            ("a phrase of common words", '"of the"', {}, 200),
            ("a word of middling frequency", "exception", {}, 200),
            ("a common word in one task", "the", {"task_id": "task-1"}, 200),
        ]
        for name, query, filters, must in cases:
            ms = await measure_median_ms(lambda q=query, f=filters: log.search(q, **f), 7)
            figures.append(Figure(f"Search for {name}, after `retain`", ms, "ms", must=must))
        tree = await log.thought_tree("task-1")
        ms = await measure_median_ms(lambda: log.thought_tree("task-1"), 7)
        figures.append(Figure(f"Tree of a task of {tree.thought_count:,} thoughts", ms, "ms"))
        started = time.perf_counter()
        await log.erase([hit.id], reason="benchmark")
        figures.append(Figure("Erasing one indexed record", time.perf_counter() - started, "s"))
    return figures
