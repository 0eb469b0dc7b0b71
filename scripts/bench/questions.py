"""`summary` of a day, `usage` of a year and `why`, on a large store of coding sessions."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import colibri
from bench.harness import Bench, Figure, benchmark, measure_seconds
from bench.sessions import get_session_store


@benchmark
def measure_summary_and_usage(bench: Bench) -> Iterator[Figure]:
    db = get_session_store(bench, bench.large_size)
    with colibri.open_log_sync(db) as log:  # also imports the prices, which counts as start-up
        day = log.summary(limit=50).sessions[-1].ended_at[:10]
        if not log.usage().verified:
            raise RuntimeError(f"The usage of {db} is not verified.")

    def measure_ms(query: Callable[[Any], object]) -> float:
        """Time `query` in a newly opened log, which has cached nothing."""
        with colibri.open_log_sync(db, read_only=True) as log:
            return 1000 * measure_seconds(partial(query, log))

    queries = {
        "`summary` of a day": lambda log: log.summary(since=day, until=day),
        "`usage` of a year": lambda log: log.usage(since="1y"),
        "`usage` of a year, by project": lambda log: log.usage(by="project", since="1y"),
    }
    results = bench.measure_interleaved(*(partial(measure_ms, q) for q in queries.values()))
    for name, elapsed_ms in zip(queries, results, strict=True):
        yield Figure(f"{name}, large store", elapsed_ms, "ms", must=300, goal=50)


@benchmark
def measure_why(bench: Bench) -> Iterator[Figure]:
    db = get_session_store(bench, bench.large_size)
    targets = [
        (path, number, line)
        for path in sorted(db.parent.glob("project-*/*.py"))
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if line.startswith("value")
    ]

    def measure_ms(has_line: bool) -> float:
        with colibri.open_log_sync(db) as log:
            path, number, line = bench.random.choice(targets)
            seconds = measure_seconds(partial(log.file_history, path, number if has_line else None))
            if f"+{line}" not in log.file_history(path, number).changes[0].diff:
                raise RuntimeError(f"`why` found another edit for {path}:{number}.")
        return 1000 * seconds

    line_ms, file_ms = bench.measure_interleaved(*(partial(measure_ms, v) for v in (True, False)))
    yield Figure("`why PATH:LINE`, large store", line_ms, "ms", must=300, goal=50)
    yield Figure("`why PATH`, large store", file_ms, "ms")
