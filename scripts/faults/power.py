"""A loss of power during each operation, simulated by replaying its traced system calls.

Each write, truncation, creation, rename or removal that was not synced is dropped, or else kept at
random. That covers the database, its WAL, the anchor directory, the spool and the archives.
"""

import asyncio
import os
import random
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import colibri
from colibri.ingest.hook_recording import record_payload
from faults import operations
from faults.disk_model import TRACED_CALLS, Call, DiskModel, parse_trace
from tests.support.hooks import make_call_payload
from tests.support.stores import connect_database

_HOOKS = "run hooks"
_MAX_TRACED_BYTES = 1 << 24


def _run_hook(directory: Path, call_id: str) -> None:
    record_payload(make_call_payload("PreToolUse", call_id).encode(), db=directory / "trail.db")


def run_operation(name: str, directory: str) -> None:
    """Run `name` as `operations.main` does. Of the hooks, the second and third must spool."""
    if name != _HOOKS:
        operations.main(name, directory)
        return
    with connect_database(Path(directory, "trail.db")) as conn:
        for number in range(4):
            if number in (1, 3):
                conn.execute("BEGIN IMMEDIATE" if number == 1 else "ROLLBACK")
            _run_hook(Path(directory), f"call-{number}")
            os.writev(1, [f"call-{number}\n".encode()])


async def _check_hooks(directory: Path, acknowledged: list[str]) -> None:
    await operations.read_verified_contents(directory / "trail.db")
    _run_hook(directory, "later")  # drains the spool
    async with colibri.open_log(directory / "trail.db", read_only=True) as log:
        assert (report := await log.verify()).valid, report.findings
        records = (await log.list_records(kind="action", session_id="s1")).records
    call_ids = [record.call_id for record in records]
    assert set(acknowledged) <= set(call_ids), "an acknowledged record is lost"
    assert len(call_ids) == len(set(call_ids)), "an event was recorded twice"


def _trace_operation(name: str, directory: Path, trace: Path, setup_code: str) -> list[Call]:
    code = f"{setup_code}\nimport sys, faults.power\nfaults.power.run_operation(*sys.argv[1:])"
    options = ["-f", "-qq", "-y", "-xx", "--successful-only", "-s", str(_MAX_TRACED_BYTES)]
    options += ["-o", str(trace), "-e", f"trace={TRACED_CALLS}", "-e", "signal=none"]
    command = ["strace", *options, sys.executable, "-B", "-c", code, name, str(directory)]
    subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=120)
    prefix = os.fsencode(directory)
    return [
        call
        for call in parse_trace(trace)
        if call.name == "writev" or (call.strings and call.strings[0].startswith(prefix))
    ]


def _is_acknowledgement(call: Call) -> bool:
    return call.name == "writev" and call.arguments.startswith("1,")


def _choose_crash_points(calls: list[Call], rng: random.Random, count: int) -> set[int]:
    """Return call counts: the end, and up to `count` next to a sync or an acknowledgement."""
    points = {index + 1 for index, call in enumerate(calls) if _is_acknowledgement(call)}
    syncs = [index for index, call in enumerate(calls) if call.name.endswith("sync")]
    points |= {*syncs, *(index + 1 for index in syncs)}
    return {len(calls), *rng.sample(sorted(points), min(count, len(points)))} - {0}


def run_campaign(
    scratch: Path, rng: random.Random, max_crashes: int, setup_code: str = ""
) -> Counter[str]:
    """`setup_code` runs in each traced process, so that a test can disable syncing."""
    scratch = scratch.resolve()
    template, directory = scratch / "template", scratch / "store"
    asyncio.run(operations.build_template(template, 45))
    before = asyncio.run(operations.read_verified_contents(template / "trail.db"))
    counts: Counter[str] = Counter()
    for name in (*operations.OPERATIONS, _HOOKS):
        operations.copy_template(name, template, directory)
        disk = DiskModel(directory)
        calls = _trace_operation(name, directory, scratch / "trace", setup_code)
        after = asyncio.run(operations.read_verified_contents(directory / "trail.db"))
        points, acknowledged = _choose_crash_points(calls, rng, max_crashes), list[str]()
        for call_count, call in enumerate(calls, 1):
            if _is_acknowledgement(call):
                acknowledged.append(call.strings[-1].decode().strip())
            else:
                disk.apply_call(call)
            for probability in (0, 0.5, 0.9)[:max_crashes] if call_count in points else ():
                shutil.rmtree(directory)
                disk.root.write_survivors(directory, rng, probability)
                try:
                    if call_count == len(calls):
                        now = asyncio.run(operations.read_verified_contents(directory / "trail.db"))
                        assert now == after, "a completed operation is lost"
                    asyncio.run(
                        _check_hooks(directory, acknowledged)
                        if name == _HOOKS
                        else operations.check_recovery(name, directory, before, [*acknowledged])
                    )
                except Exception as error:
                    error.add_note(
                        f"after a loss of power at call {call_count} of {name}, which kept "
                        f"{probability:.0%} of the unsynced changes"
                    )
                    raise
                counts[f"losses of power in {name}"] += 1
    return counts
