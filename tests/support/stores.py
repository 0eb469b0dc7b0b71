"""Helpers that populate stores and tamper with them through SQL."""

import json
import os
import random
import shutil
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

import colibri
from colibri.core import tree
from colibri.store.sqlite import driver
from tests.support import postgres

_SENTENCE = "the plan needs a test before we merge this cache retry parser fails under load"

WORDS = _SENTENCE.split()


def require_program(program, description):
    """Skip the test if `program` is falsy, or fail it under COLIBRI_TEST_EVERYTHING."""
    if not program:
        (pytest.fail if os.environ.get("COLIBRI_TEST_EVERYTHING") else pytest.skip)(
            f"needs {description}"
        )
    return program


async def record_thought(log, content="a thought", task_id="t1", **fields):
    fields = {"type": "plan", "agent_id": "a1", **fields}
    return await log.record_thought(content=content, task_id=task_id, **fields)


async def append_thoughts(log, count, tasks=("t1",), seed=0):
    """Record `count` thoughts, round-robin over `tasks`."""
    rng = random.Random(seed)
    return await log.record_thoughts(
        colibri.NewThought(
            type=rng.choice(colibri.THOUGHT_TYPES),
            task_id=tasks[i % len(tasks)],
            agent_id=f"a{i % 3}",
            content=f"{i}: {' '.join(rng.choices(WORDS, k=12))}",
        )
        for i in range(count)
    )


async def make_store(db, count, tasks=("t1",)):
    async with colibri.open_log(db) as log:
        return await append_thoughts(log, count, tasks)


async def make_varied_store(db):
    """Create a small store with a row in every table, and return its record ids."""
    async with colibri.open_log(db) as log:
        records = await append_thoughts(log, 4, tasks=("t1", "t2"))
        await log.start_session("mend the parser", session_id="s1", task_id="t1")
        records.append(await record_thought(log, session_id="s1", idempotency_key="once"))
        records.append(
            await log.record_action(session_id="s1", agent_id="a1", tool="ls", call_id="c")
        )
        await log.merkle_finalize("s1")
        await log.start_session("go on", session_id="s2", continues="s1")
        await log.acknowledge("routine", new_key=True)
        records.append(await record_thought(log, parent_id=records[0].id))
    return [record.id for record in records]


async def verify_store(db, task_id=None, **options):
    async with colibri.open_log(db, read_only=True) as log:
        return await log.verify(task_id, **options)


def get_finding_kinds(report):
    return {finding.kind for finding in report.findings}


@contextmanager
def connect_database(db):
    """Open a driver connection. Two SQLite builds in one process share no locks, so use ours."""
    if postgres.is_postgres(db):
        with postgres.connect(db) as conn:
            yield conn
        return
    with closing(driver.sqlite3.connect(db, isolation_level=None, timeout=30)) as conn:
        yield conn


def execute_tampering(db, sql, parameters=(), *, may_fail=False):
    """Run one statement with the triggers out of the way, and put them back.

    With `may_fail`, returns False if the schema's constraints reject it.
    """
    if postgres.is_postgres(db):
        return postgres.execute_tampering(db, sql, parameters)
    with connect_database(db) as conn:
        conn.execute("PRAGMA synchronous=OFF")
        conn.execute("BEGIN IMMEDIATE")
        triggers = conn.execute("SELECT name, sql FROM sqlite_master WHERE type = 'trigger'")
        triggers = triggers.fetchall()
        for name, _ in triggers:
            conn.execute(f"DROP TRIGGER {name}")
        try:
            changed = conn.execute(sql, parameters).rowcount
        except conn.IntegrityError:
            if may_fail:
                return False
            raise
        for _, definition in triggers:
            conn.execute(definition)
        conn.execute("COMMIT")
    assert changed, f"{sql} changed nothing"
    return True


def insert_forged_event(db, content=None, **fields):
    """Append a well-hashed row with SQL alone, so without a valid MAC, and return its `seq`."""
    with connect_database(db) as conn:
        rows = conn.execute("SELECT entry FROM events ORDER BY seq").fetchall()
    entries = [entry.encode() if isinstance(entry, str) else entry for (entry,) in rows]
    seq = len(entries)
    entry = colibri.canonicalize({"timestamp": "2026-01-01T00:00:00.000Z", **fields, "seq": seq})
    hashes = tree.append_leaves([], 0, [*entries, entry.encode()])[-1]
    execute_tampering(db, "INSERT INTO events VALUES (?, ?, ?, ?)", (seq, entry, hashes, bytes(32)))
    if content is not None:
        execute_tampering(db, "INSERT INTO contents VALUES (?, ?)", (seq, content))
    return seq


def copy_commit_key(signer_anchor_dir, anchor_dir):
    """Let the machine with `anchor_dir` write to a PostgreSQL store."""
    anchor_dir.mkdir(parents=True, exist_ok=True)
    shutil.copy(signer_anchor_dir / "commit-key", anchor_dir)


def copy_store(db, target):
    """Copy a closed store and its sibling directories to `target`, and return that path."""
    target.parent.mkdir(parents=True, exist_ok=True)
    for path in db.parent.glob(f"{db.name}*"):
        copy = target.with_name(target.name + path.name.removeprefix(db.name))
        if path.is_dir():
            shutil.copytree(path, copy, dirs_exist_ok=True)
        else:
            shutil.copy(path, copy)
    return target


async def make_complete_store(db):
    """Create a store with every event kind and content state, and return its record ids."""
    await make_varied_store(db)
    source = db.with_name("thoughts.jsonl")
    line = {"type": "analysis", "task_id": "t1", "agent_id": "a2", "content": "café 😀 \x00 \u2028"}
    source.write_text(json.dumps(line))
    Path(f"{db}.anchor", "checkpoint").unlink()
    async with colibri.open_log(db, bounds=colibri.ZoneBounds(2, 4)) as log:
        await log.acknowledge("the checkpoint was deleted")
        await log.import_records(source)
        record_to_erase = await record_thought(log, "personal data", "t2")
        await log.hold(task_id="t2", reason="an audit")
        await log.release(task_id="t2", reason="the audit ended")
        await log.retain()
        await log.erase(record_to_erase.id, reason="asked to")
        await record_thought(log, "the last thought", "t2")
        records = (await log.list_records(kind="all")).records
    source.unlink()
    for evidence in Path(f"{db}.anchor").glob("*.replaced-*"):
        evidence.unlink()
    states = {record.content_state for record in records}
    assert states == {"plain", "compressed", "archived", "erased"}
    return [record.id for record in records]
