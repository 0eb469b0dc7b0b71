"""Shared benchmark support: seeded input, cached stores, interleaved timing and figures."""

import asyncio
import itertools
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import colibri
from colibri.projections.reader import open_reader
from colibri.projections.search_index import clear_index, update_index
from colibri.store.location import locate_store

BENCHMARKS: dict[str, Callable[["Bench"], Iterable["Figure"]]] = {}
_ENGLISH = " ".join(
    word for word in " ".join(topics.values()).split() if any(map(str.isalpha, word))
)


def benchmark(function: Callable[["Bench"], Iterable["Figure"]]) -> Callable[..., object]:
    """Register the generator `measure_NAME` of figures as the benchmark `module.NAME`."""
    module_name = function.__module__.rpartition(".")[2]
    BENCHMARKS[f"{module_name}.{function.__name__.removeprefix('measure_')}"] = function
    return function


@dataclass
class Figure:
    """One row. With `against`, the targets bound value / reference; without, the value itself.

    A unit that ends in "/s" is a rate, where more is better. For any other, less is.
    """

    work: str
    value: float
    unit: str
    against: str = ""
    reference: float | None = None
    must: float | None = None
    goal: float | None = None

    @property
    def score(self) -> float:
        return self.value / self.reference if self.reference else self.value

    def meets_target(self, target: float) -> bool:
        return self.score >= target if self.unit.endswith("/s") else self.score <= target


class Bench:
    def __init__(self, scratch: Path, seed: int, quick: bool, stores: Path | None = None) -> None:
        self.scratch, self.seed, self.quick = scratch, seed, quick
        self._stores = (stores or scratch / "stores").resolve()
        self.rounds = 2 if quick else 5
        self.usual_size, self.large_size = (20_000, 100_000) if quick else (100_000, 1_000_000)
        self.random = random.Random(seed)
        self._names = itertools.count()

    def make_path(self, name: str = "trail.db") -> Path:
        """Return a path in a new directory, which is removed when the benchmark ends."""
        directory = self.scratch / "work" / str(next(self._names))
        directory.mkdir(parents=True)
        return directory / name

    def make_text(self, size: int = 360) -> str:
        """Return about `size` characters of English from Python's manual."""
        size = min(self.random.randint(size // 2, size * 3 // 2), len(_ENGLISH))
        start = self.random.randint(0, len(_ENGLISH) - size)
        return _ENGLISH[start : start + size]

    def make_thoughts(
        self, count: int, tasks: int = 64, size: int = 360
    ) -> Iterator[colibri.NewThought]:
        """Yield `count` thoughts distributed at random over `tasks` tasks named `task-N`."""
        pick = self.random
        for _ in range(count):
            kind, task = pick.choice(colibri.THOUGHT_TYPES), pick.randrange(tasks)
            yield colibri.NewThought(
                kind, f"task-{task}", f"agent-{task % 64}", self.make_text(size)
            )

    def get_store(self, events: int, tasks: int | None = None, size: int = 360) -> Path:
        """Return a closed, cached store (150 to 250 tasks by default). Copy it before writing."""
        tasks = tasks or random.Random(self.seed).randint(150, 250)

        def record_thoughts(path: Path) -> None:
            thoughts = self.make_thoughts(events - 1, tasks, size)
            with colibri.open_log_sync(path) as log:
                while batch := list(itertools.islice(thoughts, min(2000, 2**23 // size))):
                    log.record_thoughts(batch)

        return self.get_cached_store(f"{events}-{tasks}-{size}", record_thoughts)

    def get_cached_store(self, name: str, build_store: Callable[[Path], None]) -> Path:
        """Return the store `name` with a current search index, building it if it is absent."""
        directory = self._stores / f"{name}-seed-{self.seed}"
        if not (marker := directory / "complete").exists():
            shutil.rmtree(directory, ignore_errors=True)
            build_store(directory / "trail.db")
            asyncio.run(build_index(directory / "trail.db"))
            marker.touch()
        return directory / "trail.db"

    def copy_store(self, store: Path) -> Path:
        target = self.make_path()
        shutil.copytree(store.parent, target.parent, dirs_exist_ok=True)
        return target

    def copy_without_index(self, store: Path) -> Path:
        target = self.copy_store(store)
        reader = open_reader(locate_store(target), write=True)
        with closing(reader), reader.conn.transaction():
            clear_index(reader)
        return target

    def measure_interleaved(self, *runs: Callable[[], float]) -> list[float]:
        """Call `runs` in rotation for `rounds` rounds and return the median result of each."""
        results = [[run() for run in runs] for _ in range(self.rounds)]
        return [statistics.median(column) for column in zip(*results, strict=True)]


async def build_index(db: Path) -> None:
    async with colibri.open_log(db) as log:
        async for _ in log.runtime.run_job(update_index, write=True):
            pass


def measure_seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


async def measure_median_ms(work: Callable[[], Awaitable[object]], times: int = 21) -> float:
    samples = []
    for _ in range(times):
        started = time.perf_counter()
        await work()
        samples.append(time.perf_counter() - started)
    return 1000 * statistics.median(samples)


async def measure_loop_lag_ms(work: Awaitable[object]) -> float:
    """Return the 99th percentile delay of a 1 ms timer while `work` runs."""
    task, lags = asyncio.ensure_future(work), []
    while not task.done():
        started = time.perf_counter()
        await asyncio.sleep(0.001)
        lags.append(time.perf_counter() - started - 0.001)
    await task
    return 1000 * sorted(lags)[len(lags) * 99 // 100]


def measure_peak_memory_mb(source: str, *args: object) -> float:
    """Return the peak resident size of the script `source` or its largest child process."""
    report = """
import re, resource
own = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) / 1024)
"""
    command = [sys.executable, "-c", source + report, *map(str, args)]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()[-1])
