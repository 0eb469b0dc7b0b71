"""Changed input for each parser that we wrote, under a cap on memory and time.

A ColibriError or a finding is the only way for one to fail. What it accepts is checked too.
"""

import asyncio
import faulthandler
import multiprocessing
import os
import random
import resource
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import colibri
from faults.mutations import Mutator
from faults.parsers import (
    anchor,
    capture,
    edits,
    evidence,
    hosts,
    imports,
    otlp,
    remote_calls,
    requests,
    texts,
    witnesses,
)
from faults.parsers.samples import PARSERS, create_samples

__all__ = [
    "anchor",
    "capture",
    "edits",
    "evidence",
    "hosts",
    "imports",
    "otlp",
    "remote_calls",
    "requests",
    "run_campaign",
    "texts",
    "witnesses",
]  # they fill PARSERS

MAX_MEMORY_BYTES = 1 << 30
MAX_CPU_SECONDS = 2
"""For one case. No input is much over a megabyte."""
_HUNG_SECONDS = 120


async def _run_cases(scratch: Path, seed: int, size: int) -> Counter[str]:
    counts: Counter[str] = Counter()
    async with create_samples(scratch) as fixtures:
        for parser, share in PARSERS.items():
            name = parser.__name__.removeprefix("fuzz_").replace("_", " ")
            mutator = Mutator(random.Random(f"{seed} {name}"))
            for number in range(size * share):
                faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True)
                started = time.process_time()
                try:
                    try:
                        result = await parser(fixtures, mutator)
                    except colibri.ColibriError:
                        result = "rejected"
                    elapsed = time.process_time() - started
                    assert elapsed < MAX_CPU_SECONDS, f"it took {elapsed:.1f} s"
                except Exception as error:
                    error.add_note(f"in case {number} of {name}: {mutator.last!r:.3000}")
                    raise
                counts[f"{name}: {result}"] += 1
        report = await fixtures.log.verify()
        assert report.valid, report.findings
    faulthandler.cancel_dump_traceback_later()
    return counts


def _run_with_limits(scratch: Path, seed: int, size: int) -> Counter[str]:
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    os.environ.update(HOME=str(scratch), XDG_STATE_HOME=str(scratch), TMPDIR=str(scratch))
    return asyncio.run(_run_cases(scratch, seed, size))


def run_campaign(scratch: Path, rng: random.Random, size: int) -> Counter[str]:
    """Run `size` times its share of cases against each parser."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(_run_with_limits, scratch, rng.getrandbits(64), size).result()
