"""Sessions, bundles, imports and backups."""

import asyncio
import itertools
import time
from collections.abc import Awaitable
from pathlib import Path

import msgspec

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
from bench.verification import measure_job_rate
from colibri.api.evidence import import_bundle, verify_bundle

_PRELUDE = """
import asyncio, sys, colibri
from colibri.api.evidence import import_bundle, verify_bundle
db, bundle, key, new, thoughts = sys.argv[1:]
"""
_JOBS = {
    "export": "with colibri.open_log_sync(db) as log: log.export(new)",
    "bundle checking": "assert asyncio.run(verify_bundle(bundle, key=key)).valid",
    "import of a bundle": "asyncio.run(import_bundle(bundle, new, key=key))",
    "import of thoughts": "with colibri.open_log_sync(new) as log: log.import_records(thoughts)",
}


async def _measure_ms(work: Awaitable[object]) -> float:
    started = time.perf_counter()
    await work
    return 1000 * (time.perf_counter() - started)


def _export_bundle(db: Path, file: Path, **scope: object) -> str:
    with colibri.open_log_sync(db) as log:
        return log.export(file, **scope).verifier_key


def _write_thoughts_file(bench: Bench, count: int) -> Path:
    with open(file := bench.make_path("thoughts.jsonl"), "wb") as lines:
        lines.writelines(msgspec.json.encode(t) + b"\n" for t in bench.make_thoughts(count))
    return file


@benchmark
def measure_session(bench: Bench):
    size, unsealed = bench.usual_size, bench.make_path()
    with colibri.open_log_sync(unsealed) as log:
        log.start_session("A long session", session_id="s")
        members = (msgspec.structs.replace(t, session_id="s") for t in bench.make_thoughts(size))
        ids = []
        while batch := list(itertools.islice(members, 2000)):
            ids += [record.id for record in log.record_thoughts(batch)]

    async def run(measure, job: str, db: Path) -> float:
        async with colibri.open_log(db) as log:
            return await measure(getattr(log, job)(*([] if job == "verify" else ["s"])))

    def measure_jobs(measure) -> list[float]:
        return bench.measure_interleaved(
            lambda: asyncio.run(run(measure, "merkle_finalize", bench.copy_store(unsealed))),
            lambda: asyncio.run(run(measure, "merkle_audit", sealed)),
            lambda: asyncio.run(run(measure, "verify", unsealed)),
        )

    async def measure_proofs() -> tuple[float, float]:
        async with colibri.open_log(sealed) as log:
            first = await _measure_ms(log.merkle_proof("s", ids[0]))
            return first, await measure_median_ms(
                lambda: log.merkle_proof("s", bench.random.choice(ids))
            )

    asyncio.run(run(_measure_ms, "merkle_finalize", sealed := bench.copy_store(unsealed)))
    *times, verify = measure_jobs(_measure_ms)
    for job, ms, measure_lag in zip(
        ("Finalize", "Audit"), times, measure_jobs(measure_loop_lag_ms), strict=False
    ):
        yield Figure(f"{job} {size:,} members", ms, "ms", "verifying as many", verify, must=2)
        yield Figure(
            f"Event-loop lag during {job.lower()}, p99", measure_lag, "ms", must=10, goal=2
        )
    first, later = asyncio.run(measure_proofs())
    yield Figure(f"A member's proof, {size:,} members", later, "ms", must=5)
    yield Figure("A process's first proof in that session", first, "ms")


@benchmark
def measure_bundles(bench: Bench):
    size, db, file = (
        bench.usual_size,
        bench.get_store(bench.usual_size),
        bench.make_path("bundle.jsonl"),
    )
    key = _export_bundle(db, file)

    def check_bundle() -> None:
        if not asyncio.run(verify_bundle(file, key=key)).valid:
            raise RuntimeError(f"{file} is not valid")

    def create_backup() -> None:
        with colibri.open_log_sync(db) as log:
            log.backup(bench.make_path("backup"))

    jobs = {
        "Export": lambda: _export_bundle(db, file),
        "Bundle checking": check_bundle,
        "Export of one task, by the store's size": lambda: _export_bundle(
            db, bench.make_path(), tasks="task-7"
        ),
        "Backup": create_backup,
    }
    verify, *rates = bench.measure_interleaved(
        lambda: measure_job_rate(db, "verify"),
        *(lambda j=j: size / measure_seconds(j) for j in jobs.values()),
    )
    for name, rate, must in zip(jobs, rates, (1 / 3, 1 / 3, None, None), strict=True):
        yield Figure(name, rate, "/s", "full verification", verify, must)

    async def measure_lag() -> float:
        async with colibri.open_log(bench.get_store(bench.large_size)) as log:
            return await measure_loop_lag_ms(log.export(file))

    yield Figure(
        "Event-loop lag during export, p99", asyncio.run(measure_lag()), "ms", must=10, goal=2
    )


@benchmark
def measure_imports(bench: Bench):
    size, bundle = bench.usual_size, bench.make_path("bundle.jsonl")
    key, lines = _export_bundle(bench.get_store(size), bundle), _write_thoughts_file(bench, size)
    thoughts = list(bench.make_thoughts(size))

    def append_batches() -> None:
        with colibri.open_log_sync(bench.make_path()) as log:
            for start in range(0, size, 500):
                log.record_thoughts(thoughts[start : start + 500])

    def import_jsonl() -> None:
        with colibri.open_log_sync(bench.make_path()) as log:
            log.import_records(lines)

    jobs = (
        append_batches,
        import_jsonl,
        lambda: asyncio.run(import_bundle(bundle, bench.make_path(), key=key)),
    )
    batches, *rates = bench.measure_interleaved(
        *(lambda job=job: size / measure_seconds(job) for job in jobs)
    )
    for name, rate in zip(("thoughts", "a bundle"), rates, strict=True):
        yield Figure(f"Import of {name}", rate, "/s", "appending in batches", batches, 1 / 3)


@benchmark
def measure_memory(bench: Bench):
    def measure_peaks_mb(size: int) -> list[float]:
        db, bundle, lines = (
            bench.get_store(size),
            bench.make_path(),
            _write_thoughts_file(bench, size),
        )
        key = _export_bundle(db, bundle)
        return [
            measure_peak_memory_mb(_PRELUDE + source, db, bundle, key, bench.make_path(), lines)
            for source in _JOBS.values()
        ]

    for job, big, small in zip(
        _JOBS, measure_peaks_mb(bench.large_size), measure_peaks_mb(bench.usual_size), strict=True
    ):
        yield Figure(f"Memory of {job}, large store", big, "MB", "usual store", small, 1.5, 1)
