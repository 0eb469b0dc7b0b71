"""Writers, followers and verifiers in three processes: memory, files and the WAL stay bounded."""

import asyncio
import multiprocessing
import os
import random
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import colibri

MAX_GROWTH_MB = 25
"""From the peak of the first third of the run to the peak of the whole."""
MAX_OPEN_FILES = 64
MAX_WAL_MB = 128
_AGENTS = 8


def _measure_usage(db: Path) -> tuple[float, int, float]:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    wal = Path(f"{db}-wal")
    memory = pages * os.sysconf("SC_PAGE_SIZE") / 2**20
    return memory, len(os.listdir("/proc/self/fd")), wal.exists() and wal.stat().st_size / 2**20


async def _run_workload(db: Path, seed: int, seconds: int, verifies: bool) -> Counter[str]:
    rng, counts, samples = random.Random(seed), Counter[str](), []
    deadline = time.monotonic() + seconds

    async def write_sessions(agent_id: str) -> None:
        while time.monotonic() < deadline:
            task_id = f"t{rng.randrange(200)}"
            async with log.session("soak", task_id=task_id, agent_id=agent_id) as session:
                for _ in range(rng.randint(1, 40)):
                    await session.record_thought(type="plan", content=rng.randbytes(180).hex())
                    await session.record_action(tool="shell", input=rng.random())
                    counts["records acknowledged"] += 2
                    await asyncio.sleep(rng.random() / 8)

    async def follow_log() -> None:
        seq = 0
        async for event in log.follow():
            assert event.seq == seq, "a follower skipped an event"
            seq += 1
            counts["events followed"] += 1

    async def verify_repeatedly() -> None:
        while time.monotonic() < deadline:
            report = await log.verify(None if verifies else f"t{rng.randrange(200)}")
            assert report.valid, report.findings
            counts["verifications, all valid"] += 1
            await asyncio.sleep(min(1 + report.duration_ms / 250, deadline - time.monotonic()))

    async def sample_usage() -> None:
        while time.monotonic() < deadline:
            samples.append(_measure_usage(db))
            await asyncio.sleep(0.25)

    async with asyncio.TaskGroup() as followers, colibri.open_log(db) as log:
        followers.create_task(follow_log())
        await asyncio.gather(
            verify_repeatedly(), sample_usage(), *(write_sessions(f"a{i}") for i in range(_AGENTS))
        )
    memory, files, wal = map(max, zip(*samples, strict=True))
    growth = memory - max(sample[0] for sample in samples[: len(samples) // 3 + 1])
    peaks = {"MB resident": memory, "MB of growth": growth, "open files": files, "MB of WAL": wal}
    assert growth <= MAX_GROWTH_MB, peaks
    assert files <= MAX_OPEN_FILES, peaks
    assert wal <= MAX_WAL_MB, peaks
    return counts + Counter({f"peak {name}": round(value) for name, value in peaks.items()})


def _run_process(*args: object) -> Counter[str]:
    return asyncio.run(_run_workload(*args))


def run_campaign(scratch: Path, rng: random.Random, seconds: int) -> Counter[str]:
    db, counts = scratch / "trail.db", Counter[str]()
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        members = [pool.submit(_run_process, db, rng.random(), seconds, i == 0) for i in range(3)]
        for member in members:
            for name, value in member.result().items():
                counts[name] = max(counts[name], value) if "peak" in name else counts[name] + value
    with colibri.open_log_sync(db, read_only=True) as log:
        health = log.health()
        assert log.verify().valid
        assert health.thought_count + health.action_count == counts["records acknowledged"]
    return counts
