"""Single modifications of a store or bundle. Each must be detected or change no result."""

import asyncio
import random
import shutil
from collections import Counter
from pathlib import Path

import msgspec

import colibri
from tests.support.snapshots import collect_query_results, generate_cell_changes
from tests.support.stores import execute_tampering, make_complete_store


def _flip_bit(data: bytes, at: int, rng: random.Random) -> bytes:
    return data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]


def _corrupt_file(path: Path, rng: random.Random) -> str:
    data = path.read_bytes()
    at = rng.randrange(len(data))
    strategy = rng.choices(["flip", "cut", "insert", "remove"], [90, 4, 4, 2])[0]
    if strategy == "remove":
        path.unlink()
    elif strategy == "flip":
        # Most of a small database is unused zeros, so aim at the bytes in use.
        while not data[at] and rng.random() < 0.99:
            at = rng.randrange(len(data))
        path.write_bytes(_flip_bit(data, at, rng))
    else:
        path.write_bytes(
            data[:at] if strategy == "cut" else data[:at] + rng.randbytes(1) + data[at:]
        )
    return f"{strategy} at {at} of {path.name}"


def _corrupt_lines(path: Path, rng: random.Random) -> str:
    lines = path.read_bytes().splitlines(keepends=True)
    one, other = rng.sample(range(len(lines)), 2)
    strategy = rng.choice(["drop", "repeat", "swap"])
    if strategy == "swap":
        lines[one], lines[other] = lines[other], lines[one]
    else:
        lines[one] *= 0 if strategy == "drop" else 2
    path.write_bytes(b"".join(lines))
    return f"{strategy} line {one + 1} (with {other + 1})"


async def _classify_store(db: Path, ids: list[str], expected: object) -> str:
    try:
        async with colibri.open_log(db, read_only=True) as log:
            if not (await log.verify()).valid:
                return "found by verify"
            if not (await log.replay(check=True)).valid:
                return "found by replay --check (the search index)"
    except colibri.ColibriError:
        return "rejected with an error"
    async with colibri.open_log(db, read_only=True) as log:
        # A lowered mark in `purges` is what a kill leaves too: work to repeat, not a finding.
        if any("erasure" in problem for problem in (await log.health()).problems):
            return "shown by status, as an erasure to finish"
    assert await _collect_results(db, ids) == expected, "a query result changed without a finding"
    return "changed no result"


async def _collect_results(db: Path, ids: list[str]) -> object:
    async with colibri.open_log(db, read_only=True) as log:
        hits = [await log.search(word, kind="all") for word in ("the", "parser", "thought")]
        return await collect_query_results(log, ids), msgspec.to_builtins(hits)


async def _classify_bundle(path: Path, key: str, clean: bytes) -> str:
    try:
        if not (await colibri.verify_bundle(path, key=key)).valid:
            return "found by verify-bundle"
    except colibri.ColibriError:
        return "rejected with an error"
    lines = [
        [line.strip() for line in data.splitlines() if line.strip()]
        for data in (path.read_bytes(), clean)
    ]
    assert lines[0] == lines[1], "a changed bundle passed"
    return "changed only a line's end"


async def _run_cases(scratch: Path, rng: random.Random, count: int) -> Counter[str]:
    directory, clean = scratch / "store", scratch / "clean"
    db = directory / "trail.db"
    ids = await make_complete_store(db)
    async with colibri.open_log(db) as log:
        key = (await log.checkpoint()).verifier_key
        await log.export(directory / "whole.jsonl")
        await log.export(directory / "part.jsonl", tasks=["t1"], sessions=["s1"])
    shutil.copytree(directory, clean)
    expected, edits = await _collect_results(db, ids), list(generate_cell_changes(db))
    counts: Counter[str] = Counter()
    while counts.total() < count:
        shutil.rmtree(directory)
        shutil.copytree(clean, directory)
        target = rng.choices(["database", "archive", "anchor", "bundle"], [5, 1.5, 1, 2.5])[0]
        if target == "bundle":
            path = directory / rng.choice(["whole.jsonl", "part.jsonl"])
            description = rng.choice([_corrupt_file, _corrupt_lines])(path, rng)
            result = _classify_bundle(path, key, (clean / path.name).read_bytes())
        else:
            if target != "database":
                files = sorted(p for p in Path(f"{db}.{target}").iterdir() if p.stat().st_size)
                description = _corrupt_file(rng.choice(files), rng)
            elif rng.random() < 0.85:
                description = _corrupt_file(db, rng)
            else:
                description = str(edit := rng.choice(edits))
                if not execute_tampering(db, *edit[1:], may_fail=True):
                    continue
            result = _classify_store(db, ids, expected)
        try:
            counts[f"{target}: {await result}"] += 1
        except Exception as error:
            error.add_note(f"after this change to the {target}: {description}")
            raise
    return counts


def run_campaign(scratch: Path, rng: random.Random, count: int) -> Counter[str]:
    return asyncio.run(_run_cases(scratch, rng, count))
