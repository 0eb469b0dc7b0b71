"""JSON Lines of thoughts, and databases of the TypeScript Colibri."""

import gzip
import json
from base64 import b64encode
from contextlib import suppress
from pathlib import Path
from typing import Any

import colibri
from faults.mutations import Mutator, encode_with_surrogates
from faults.parsers.samples import Samples, encode_compact, register_parser
from tests.support.stores import connect_database

_FIELDS = ("type", "task_id", "agent_id", "content")


async def _import_thoughts(log: colibri.Log, file: Path) -> list[colibri.Event]:
    """Return the imported thoughts. Assert that a rejection or a second run adds none."""
    size = await log.size()
    try:
        await log.import_records(file)
    except colibri.ColibriError:
        assert await log.size() == size, "a rejected file left records"
        raise
    assert (await log.import_records(file)).imported_count == 0
    events = log.follow(after=size - 1, live=False)
    return [event async for event in events if event.kind == "thought"]


@register_parser(10)
async def fuzz_thought_files(fixtures: Samples, mutator: Mutator) -> str:
    name = mutator.rng.randbytes(8).hex()
    thought = dict(zip(_FIELDS, ("plan", name, "a1", "é\n😀"), strict=True))
    lines = [encode_compact(thought)] * 2 + [
        mutator.mutate_json(thought),
        encode_compact(thought | {"content": "end"}),
    ]
    file = fixtures.write_file(data := b"\n".join(lines))
    events = await _import_thoughts(fixtures.log, file)
    lines = [text for line in data.splitlines() if (text := line.decode(errors="replace").strip())]
    assert len(events) == len(lines)
    for event, line in zip(events, lines, strict=True):
        with suppress(RecursionError):  # in a field that is left out
            assert event.content == json.loads(line, parse_int=str)["content"]
    return "imported completely and in order"


def _to_column_value(value: Any) -> Any:
    if isinstance(value, str):
        return encode_with_surrogates(value)
    return value if value is None or (type(value) is int and abs(value) < 2**63) else str(value)


def _make_rows(mutator: Mutator) -> list[dict[str, Any]]:
    """Return four source rows, one of them mutated before or after hashing."""
    rows, name, head = [], mutator.rng.randbytes(8).hex(), colibri.ZERO_HASH
    target, early = mutator.rng.randrange(4), mutator.rng.random() < 0.6
    for number, zone in enumerate(["cold", "warm", "hot", None]):
        row: dict[str, Any] = dict(zip(_FIELDS, ("plan", name, "a1", f"é {number}"), strict=True))
        row |= {"id": f"{name}-{number}", "timestamp": "2026-04-17T00:00:00Z", "session_id": name}
        field = mutator.rng.choice(sorted(row))
        if number == target and early:
            row[field] = mutator.rng.choice([mutator.mutate_text(row[field]), "", "5m"])
        row |= {"prev_hash": head, "zone": zone, "content_compressed": None}
        with suppress(TypeError, UnicodeError):
            head = colibri.compute_hash(row)
        body = encode_with_surrogates(row["content"])
        row |= {"hash": head, "content_hash": colibri.hash_content(body)}
        row["content"] = None if zone in ("cold", "warm") else row["content"]
        if zone == "warm":
            row["content_compressed"] = b64encode(gzip.compress(body, 1)).decode()
        if number == target and not early:
            row[field] = mutator.mutate_value(row[field := mutator.rng.choice(sorted(row))])
        rows.append(row)
    mutator.last = rows = mutator.mutate_items(rows, rows) if mutator.rng.random() < 0.1 else rows
    return rows


@register_parser(5)
async def fuzz_typescript_databases(fixtures: Samples, mutator: Mutator) -> str:
    file, rows = fixtures.make_empty_directory() / "old.db", _make_rows(mutator)
    with connect_database(file) as conn:
        conn.execute("PRAGMA synchronous=OFF")
        conn.execute(f"CREATE TABLE thought_records ({', '.join(*map(list, rows[:1] or ['x']))})")
        for row in rows:
            marks = ", ".join("?" * len(row))
            conn.execute(
                f"INSERT INTO thought_records VALUES ({marks})",
                [*map(_to_column_value, row.values())],
            )
    if corrupted := mutator.rng.random() < 0.1:
        file.write_bytes(mutator.mutate_bytes(file.read_bytes()))
    events = await _import_thoughts(fixtures.log, file)
    records = [await fixtures.log.get_record(json.loads(event.entry)["id"]) for event in events]
    assert all(record.verified for record in records)
    assert corrupted or [record.hash for record in records] == [row["hash"] for row in rows]
    return "imported completely and in order"
