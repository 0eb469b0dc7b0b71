"""The operations that faults interrupt, and what must hold afterwards.

Run as a program, this performs one: it prints each id that was acknowledged, and exits with 2 if
Colibri raised one of its own errors.
"""

import asyncio
import json
import os
import re
import shutil
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import colibri
from colibri.store.sqlite.driver import sqlite3

BOUNDS = colibri.ZoneBounds(3, 12)
TEXT_TO_ERASE = "zanzibarquux"
TASKS = 3
Acknowledge = Callable[[str], object]


def make_thoughts(count: int, tag: str) -> list[colibri.NewThought]:
    return [
        colibri.NewThought(
            "plan",
            f"t{i % TASKS}",
            "a1",
            f"{tag} {i} {TEXT_TO_ERASE if i % 7 == 0 else 'stays'} " * 8,
        )
        for i in range(count)
    ]


async def build_template(directory: Path, size: int) -> None:
    """Create a store with content in three states, an open session, and files to import."""
    async with colibri.open_log(directory / "trail.db", bounds=BOUNDS) as log:
        await log.record_thoughts(make_thoughts(size, "old"))
        await log.retain()
        await log.record_thoughts(make_thoughts(size, "new"))
        await log.start_session("work", session_id="open")
        for step in range(5):
            await log.record_action(session_id="open", agent_id="a1", tool="ls", input=step)
        await log.search("stays")
        await log.export(directory / "bundle.jsonl")
        (directory / "key.txt").write_text((await log.checkpoint()).verifier_key)
    fields = "type", "task_id", "agent_id", "content"
    lines = [
        json.dumps({f: getattr(t, f) for f in fields}) for t in make_thoughts(size, "imported")
    ]
    (directory / "thoughts.jsonl").write_text("\n".join(lines))


async def append_thoughts(log: colibri.Log, directory: Path, acknowledge: Acknowledge) -> None:
    async def run_agent(name: int) -> None:
        for i, t in enumerate(make_thoughts(4, "appended")):
            record = await log.record_thought(
                type=t.type,
                task_id=t.task_id,
                agent_id=f"a{name}",
                content=t.content,
                idempotency_key=str(i),
            )
            acknowledge(record.id)

    for result in await asyncio.gather(*map(run_agent, range(8)), return_exceptions=True):
        if result:
            raise result


async def seal_session(log: colibri.Log, directory: Path, acknowledge: Acknowledge) -> None:
    acknowledge("seal:" + (await log.merkle_finalize("open")).root_hash)


async def restore_bundle(log: colibri.Log, directory: Path, acknowledge: Acknowledge) -> None:
    key = (directory / "key.txt").read_text()
    await colibri.import_bundle(directory / "bundle.jsonl", directory / "restored.db", key=key)


async def create_store(log: colibri.Log, directory: Path, acknowledge: Acknowledge) -> None:
    async with colibri.open_log(directory / "created.db"):
        pass


OPERATIONS = {
    "append": append_thoughts,
    "seal": seal_session,
    "retain": lambda log, *_: log.retain(),
    "erase": lambda log, *_: log.erase(matching=TEXT_TO_ERASE, reason="asked to"),
    "replay": lambda log, *_: log.replay(),
    "import": lambda log, directory, _: log.import_records(directory / "thoughts.jsonl"),
    "import a bundle": restore_bundle,
    "change the key": lambda log, *_: log.acknowledge("routine", new_key=True),
    "create": create_store,
    "migrate": lambda log, *_: log.size(),
}


async def run_operation(name: str, directory: Path, acknowledge: Acknowledge) -> None:
    async with colibri.open_log(directory / "trail.db", bounds=BOUNDS) as log:
        await OPERATIONS[name](log, directory, acknowledge)


def list_downgrade_statements(is_postgres: bool) -> list[str]:
    """Return the SQL that removes format 2's tables, indexes, columns and constraints."""
    directory = Path(__file__).parents[2] / "migrations" / ("postgres" if is_postgres else "")
    sql = (directory / "0004_format_2.sql").read_text("utf-8")
    replacements = {
        r"^CREATE (TABLE|INDEX) (\w+)": "DROP {0} IF EXISTS {1}",
        r"^ALTER TABLE (\w+) ADD COLUMN (\w+)": "ALTER TABLE {0} DROP COLUMN {1}",
        r"^ALTER TABLE (\w+) ADD (PRIMARY) KEY": "ALTER TABLE {0} DROP CONSTRAINT {0}_pkey",
    }
    return [
        template.format(*groups)
        for pattern, template in replacements.items()
        for groups in re.findall(pattern, sql, re.M)
    ]


def copy_template(name: str, template: Path, directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    shutil.copytree(template, directory)
    if name == "migrate":  # the schema of format 1, before the migration that adds search
        (directory / "trail.db.anchor" / "commit-key").unlink()
        with closing(sqlite3.connect(directory / "trail.db")) as conn:
            for statement in list_downgrade_statements(is_postgres=False):
                conn.execute(statement)
            conn.executescript(
                "DROP TABLE search_postings; DROP TABLE search; PRAGMA user_version = 2;"
                "DELETE FROM cursors WHERE name != 'projections'"
            )


async def read_verified_contents(db: Path) -> dict[str, str | None]:
    """Verify the store and return the content of each record by id."""
    async with colibri.open_log(db, read_only=True) as log:
        report = await log.verify()
        assert report.valid, report.findings
        events = [event async for event in log.follow(live=False)]
    return {
        getattr(event.fields, "id", None) or f"seal:{event.fields.root_hash}": event.content
        for event in events
        if event.kind in ("thought", "action", "seal")
    }


async def check_recovery(
    name: str, directory: Path, before: dict[str, str | None], acknowledged: list[str]
) -> None:
    """Assert no loss and no false alarm, then that a rerun completes without duplicates."""

    async def check_nothing_lost() -> dict[str, str | None]:
        now = await read_verified_contents(directory / "trail.db")
        assert not set(acknowledged) - now.keys(), "an acknowledged record is lost"
        for id, content in before.items():
            erasable = name == "erase" and TEXT_TO_ERASE in content
            assert now[id] == content or (erasable and now[id] is None), f"{id} has changed"
        return now

    if name != "migrate":
        await check_nothing_lost()
    await run_operation(name, directory, acknowledged.append)
    now = await check_nothing_lost()
    added = {"append": 32, "seal": 1, "import": sum(c.startswith("old") for c in before.values())}
    assert len(now) == len(before) + added.get(name, 0)
    async with colibri.open_log(directory / "trail.db", bounds=BOUNDS) as log:
        assert (await log.replay(check=True)).valid
        assert (await log.health()).last_checkpoint.size == await log.size()
        if name == "retain":
            left = await log.retain(dry_run=True)
            assert left.compressed_count == left.archived_count == 0
    if name == "erase":
        assert not any(TEXT_TO_ERASE in (content or "") for content in now.values())
        assert not any(
            TEXT_TO_ERASE.encode() in path.read_bytes() for path in directory.glob("trail.db")
        )
    elif name == "import a bundle":
        assert await read_verified_contents(directory / "restored.db") == before
    elif name == "create":
        assert await read_verified_contents(directory / "created.db") == {}


def main(name: str, directory: str) -> None:
    try:
        # writev, since faults are injected into write.
        asyncio.run(
            run_operation(name, Path(directory), lambda id: os.writev(1, [f"{id}\n".encode()]))
        )
    except colibri.ColibriError:
        sys.exit(2)


if __name__ == "__main__":
    main(*sys.argv[1:])
