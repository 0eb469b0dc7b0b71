"""A full disk or an I/O error at each write and sync of each operation, injected by strace."""

import asyncio
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

from faults import operations
from tests.support.processes import UNPRIVILEGED

# The calls, their error, and whether it lasts from then on.
FAULTS = {
    "a full disk": ("pwrite64,write", "ENOSPC", "+"),
    "a failed write": ("pwrite64,write", "EIO", ""),
    "a failed sync": ("fsync,fdatasync", "EIO", ""),
    "a failed rename or truncation": ("?rename,?renameat,renameat2,ftruncate", "EIO", ""),
}


def _run_subprocess(wrapper: list[str], name: str, directory: Path) -> tuple[int, list[str]]:
    command = [*wrapper, sys.executable, "-B", "-m", operations.__name__, name, str(directory)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode in (0, 2), done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, done.stdout.split()


def _build_strace_command(trace: Path, calls: str, *more: str) -> list[str]:
    return [
        "strace",
        "-f",
        "-qq",
        "-o",
        str(trace),
        "-e",
        f"trace={calls}",
        "-e",
        "signal=none",
        *more,
    ]


def _count_calls(trace: Path) -> Counter[tuple[str, str]]:
    """Count the traced calls by thread and system call, as strace injects per thread."""
    words = (line.replace("(", " ").split() for line in trace.read_text().splitlines())
    return Counter((thread, call) for thread, call, *_ in words)


def run_campaign(scratch: Path, rng: random.Random, max_faults: int) -> Counter[str]:
    template, directory, trace = scratch / "template", scratch / "store", scratch / "trace"
    asyncio.run(operations.build_template(template, 45))
    before = asyncio.run(operations.read_verified_contents(template / "trail.db"))
    counts: Counter[str] = Counter()

    def run_with_fault(wrapper: list[str], name: str, fault: str) -> None:
        try:
            status, acknowledged = _run_subprocess(wrapper, name, directory)
            subprocess.run(["chmod", "-R", "u+w", directory], check=True)
            asyncio.run(operations.check_recovery(name, directory, before, acknowledged))
        except Exception as error:
            error.add_note(f"after {fault} in {name}: {' '.join(wrapper)}")
            raise
        counts[f"{fault}, {'reported' if status else 'recovered'}"] += 1

    for name in operations.OPERATIONS:
        operations.copy_template(name, template, directory)
        _run_subprocess(
            _build_strace_command(trace, ",".join(calls for calls, _, _ in FAULTS.values())),
            name,
            directory,
        )
        made = _count_calls(trace)
        for fault in FAULTS if max_faults > 1 else [rng.choice([*FAULTS][:3])]:
            calls, errno, repeat_suffix = FAULTS[fault]
            names = calls.replace("?", "").split(",")
            count = max((n for (_, call), n in made.items() if call in names), default=0)
            for nth in rng.sample(range(1, count + 1), min(max_faults, count)):
                operations.copy_template(name, template, directory)
                inject = f"inject={calls}:error={errno}:when={nth}{repeat_suffix}"
                run_with_fault(_build_strace_command(trace, calls, "-e", inject), name, fault)
        if max_faults > 1 or name == "append":
            operations.copy_template(name, template, directory)
            subprocess.run(["chmod", "-R", "a-w", directory], check=True)
            run_with_fault(UNPRIVILEGED, name, "a read-only directory")
    return counts
