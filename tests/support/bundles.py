"""A sample store, and helpers that read bundles and forge them with the signing key."""

import json
from hashlib import sha256

import colibri
from colibri.store.anchor import Anchor
from colibri.store.location import locate_store
from tests.support.stores import record_thought

AWKWARD = 'é 🐦 \u2028 \x00 \x85 \r\n \\ " end'


async def record_work(log):
    """Record tasks t1 and other-task, and sessions s1 (task t1), s2 and other-session."""
    ids = {"first": (await record_thought(log, AWKWARD)).id}
    await record_thought(log, "other-content", "other-task", agent_id="other-agent")
    async with log.session("mend it", session_id="s1", task_id="t1", agent_id="a1") as session:
        ids["action"] = (await session.record_action(tool="Read", input={"path": "a.py"})).id
        await session.record_thought(type="plan", task_id="other-task", content="other-inside")
        ids["member"] = (await session.record_thought(type="decision", content="private")).id
    async with log.session("other-intent", session_id="other-session", agent_id="b") as session:
        await session.record_action(tool="other-tool", output="other-output")
    await log.start_session("go on", session_id="s2", continues="s1")
    await log.record_action(session_id="s2", agent_id="a1", tool="Bash", input="ls")
    ids["last"] = (await record_thought(log, "")).id
    await record_thought(log, "other-last", "other-task")
    return ids


async def get_verifier_key(log):
    return (await log.checkpoint()).verifier_key


def read_bundle_lines(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def read_bundle_entries(file):
    return [json.loads(line["entry"]) for line in read_bundle_lines(file) if "entry" in line]


def resign_bundle(file, db, lines, **changes):
    """Write `lines` to `file` with correct counts, under a statement signed by the log's key."""
    *lines, last = lines
    data = b"".join(json.dumps(line).encode() + b"\n" for line in lines)
    title, claims = last["statement"].split("\n")[:2]
    events = [line for line in lines if "entry" in line]
    kinds = [json.loads(line["entry"])["kind"] for line in events]
    counts = {
        "event_count": len(events),
        "record_count": kinds.count("thought"),
        "action_count": kinds.count("action"),
        "erased_count": sum("erased_by" in line for line in events),
        "withheld_count": sum("withheld" in line for line in events),
    }
    claims = json.loads(claims) | {"scope": lines[0]["scope"], "counts": counts}
    claims |= {"line_count": len(lines), "sha256": sha256(data).hexdigest(), **changes}
    (key,) = Anchor(locate_store(db).anchor_dir).read_keys()
    note = key.sign_note(f"{title}\n{json.dumps(claims)}\n")
    last = json.dumps({"statement": note}, separators=(",", ":"), ensure_ascii=False)
    file.write_bytes(data + last.encode() + b"\n")


async def read_contents(db):
    async with colibri.open_log(db, read_only=True) as log:
        return [(event.entry, event.content) async for event in log.follow(live=False)]
