"""Send SIGKILL at a random time during each operation."""

import asyncio
import itertools
import multiprocessing
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from faults import operations

_PROCESSES = multiprocessing.get_context("forkserver")


def _run_child(name: str, directory: Path, parent: Connection) -> None:
    parent.send("started")
    asyncio.run(operations.run_operation(name, directory, parent.send))
    parent.send("finished")


def _run_and_kill(name: str, directory: Path, delay: float | None) -> tuple[list[str], float]:
    """Return the acknowledgements that the process sent, and its run time in seconds."""
    reader, writer = _PROCESSES.Pipe(duplex=False)
    process = _PROCESSES.Process(target=_run_child, args=(name, directory, writer))
    process.start()
    writer.close()
    with reader:
        reader.recv()
        started, messages = time.monotonic(), []
        if delay is not None:
            time.sleep(delay)
            process.kill()
        with suppress(EOFError):
            while "finished" not in messages:
                messages.append(reader.recv())
    seconds = time.monotonic() - started
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL), f"{name} failed by itself"
    return messages, seconds


def run_campaign(scratch: Path, rng: random.Random, kills: int) -> Counter[str]:
    _PROCESSES.set_forkserver_preload(
        [__name__, "cryptography.hazmat.primitives.asymmetric.ed25519"]
    )
    template, directory = scratch / "template", scratch / "store"
    asyncio.run(operations.build_template(template, 1500 if kills > 100 else 300))
    before = asyncio.run(operations.read_verified_contents(template / "trail.db"))
    counts: Counter[str] = Counter()
    durations: dict[str, float] = {}
    for name in itertools.islice(itertools.cycle(operations.OPERATIONS), kills):
        acknowledged = ["finished"]
        while "finished" in acknowledged:  # only a kill that interrupts it counts
            operations.copy_template(name, template, directory)
            delay = rng.random() * durations[name] if name in durations else None
            acknowledged, seconds = _run_and_kill(name, directory, delay)
            durations.setdefault(name, seconds)
        counts[f"kills in {name}"] += 1
        counts["acknowledged records, all kept"] += len(acknowledged)
        try:
            asyncio.run(operations.check_recovery(name, directory, before, acknowledged))
        except Exception as error:
            error.add_note(f"after a kill {delay:.4f} s into {name}")
            raise
    return counts
