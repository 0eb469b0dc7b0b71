"""Each page of the viewer over HTTP, and the report, on the large store."""

import asyncio
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import colibri
from bench.harness import Bench, Figure, benchmark, measure_peak_memory_mb, measure_seconds
from bench.sessions import get_session_store
from tests.support.viewer import Site, run_viewer

_REPORT = """
import sys
from colibri.cli.viewer import create_report
create_report.main(sys.argv[1:], standalone_mode=False)
"""


async def _extend_store(bench: Bench, db: Path) -> tuple[int, int]:
    """Add a long task, a long session and an 8 MiB action. Return two `seq` values to view."""
    count = bench.large_size // 10
    async with colibri.open_log(db) as log:
        await log.start_session("A long session", session_id="long")
        await log.start_session("A large output", session_id="large")

        async def record_call(number: int) -> None:
            fields = {"session_id": "long", "agent_id": "a", "tool": "Bash", "call_id": str(number)}
            await log.record_action(
                status="started", input={"command": bench.make_text(80)}, **fields
            )
            if number % 20:
                await log.record_action(output=bench.make_text(), **fields)

        start = await log.size()
        for first in range(0, count // 2, 10):
            await asyncio.gather(
                *map(record_call, range(first, first + 10)),
                log.record_thoughts(
                    colibri.NewThought("plan", "long", "a", bench.make_text()) for _ in range(20)
                ),
            )
        output = ("all work and no play " * 400_000)[: 8 * 2**20 - 1000]
        large = await log.record_action(session_id="large", agent_id="a", tool="cat", output=output)
        await log.search("index")
    return (start + large.seq) // 2, large.seq


def _measure_page_ms(site: Site, link: str) -> float:
    return 1000 * statistics.median(measure_seconds(lambda: site.get(link)) for _ in range(11))


@benchmark
def measure_question_pages(bench: Bench) -> Iterator[Figure]:
    """A year of coding sessions, each requested for the first time."""
    db = get_session_store(bench, bench.large_size)
    with colibri.open_log_sync(db) as log:
        log.usage()  # saves its attestation, as a server does
        last_day = log.summary(limit=1).sessions[0].ended_at[:10]
    links = {
        "overview with costs": "",
        "sessions with titles": "sessions",
        "summary of a day": f"summary?day={last_day}",
        "why a file changed": f"why?q={db.parent}/project-3/module_7.py",
    }
    with run_viewer(db) as site:
        for name, link in links.items():
            yield _make_page_figure(name, _measure_page_ms(site, link))
        links_of_sessions = (f"session?id=session-{number}" for number in range(11))
        seconds = [measure_seconds(partial(site.get, link)) for link in links_of_sessions]
        yield _make_page_figure(
            "a coding session, first request", 1000 * statistics.median(seconds)
        )


def _make_page_figure(name: str, elapsed_ms: float) -> Figure:
    return Figure(f"Viewer page: {name}", elapsed_ms, "ms", must=300, goal=50)


@benchmark
def measure_pages(bench: Bench) -> Iterator[Figure]:
    db = bench.copy_store(bench.get_store(bench.large_size))
    middle, large = asyncio.run(_extend_store(bench, db))
    links = {
        "overview": "",
        "tasks": "tasks",
        "sessions": "sessions",
        "a task scattered over the log": "task?id=task-1",
        "the middle of a long task": f"task?id=long&from={middle}",
        "the middle of a long session": f"session?id=long&from={middle}",
        "a session with an 8 MiB action": "session?id=large",
        "a record with its Merkle path": f"event?seq={bench.large_size // 3}",
        "an 8 MiB record": f"event?seq={large}",
        "search for a rare word": "search?q=mutability",
        "search for a common word": "search?q=object",
        "verification": "verification",
    }
    with run_viewer(db) as site:
        elapsed = 1000 * measure_seconds(lambda: site.get("session?id=long"))
        name = f"Viewer page: first request for a session of {bench.large_size // 10:,} events"
        yield Figure(name, elapsed, "ms")
        for name, link in links.items():
            yield _make_page_figure(name, _measure_page_ms(site, link))
        with colibri.open_log_sync(db) as log:
            log.retain(older_than="0s")
        elapsed = _measure_page_ms(site, "task?id=task-1&from=0")
        yield _make_page_figure("a scattered task, archived", elapsed)

    def measure_report_mb(*subject: str) -> float:
        return measure_peak_memory_mb(
            _REPORT, "--db", db, *subject, "-o", bench.make_path("report.html")
        )

    short, peaks_mb = measure_report_mb("--task", "task-1"), []
    elapsed = measure_seconds(lambda: peaks_mb.append(measure_report_mb("--task", "long")))
    yield Figure("Report of a long, archived task", bench.large_size // 10 / elapsed, "records/s")
    yield Figure("Memory of that report", peaks_mb[0], "MB", "a short task's", short, must=1.5)
