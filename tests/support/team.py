"""A store that several agents share, with a marker in everything that is not Ada's."""

import re
from contextlib import asynccontextmanager
from hashlib import sha256
from types import SimpleNamespace

import msgspec

import colibri
from colibri.access.principals import Principal
from colibri.api.access import bind_log
from colibri.store.location import locate_store
from colibri.store.tokens import Token, TokenFile

MARKER = "zorblax"
SHARED_TASK = "shared-task"
PROJECT = "/projects/shop"
EDITED_FILE = f"{PROJECT}/main.py"
COMMIT_ID = "c0ffee" + "0" * 34
ADA = Principal("ada", "agent", "ada-token")
OTHER_AGENT = f"ada{MARKER}"
"""It starts with Ada's name, but is not one of her sub-identities."""


@asynccontextmanager
async def open_log_as(db, principal=ADA):
    async with colibri.open_log(db) as log:
        yield bind_log(log, principal)


async def _record_work(log, agent_id, label):
    """Record every kind of event as `agent_id`, with `label` in each name and text."""
    sealed, open_id = f"{label}-sealed-1", f"{label}-open-1"
    work = SimpleNamespace(sealed=sealed, open=open_id, task=f"{label}-task", ids=[])
    for session_id, project in ((sealed, f"{PROJECT}/{label}"), (open_id, PROJECT)):
        await log.start_session(
            f"{label} intent",
            session_id=session_id,
            task_id=work.task,
            project=project,
            agent_id=agent_id,
            continues=sealed if session_id == open_id else None,
        )
        common = {"session_id": session_id, "agent_id": agent_id}
        edit = {"file_path": EDITED_FILE, "old_string": "common", "new_string": f"{label} line"}
        commits = [{"id": COMMIT_ID, "subject": "common", "operation": "commit"}]
        observation = {"root": PROJECT, "period": "turn", "commits": commits}
        actions = [
            {"tool": "prompt", "action_type": "prompt", "input": {"prompt": f"common {label}"}},
            {"tool": "Edit", "status": "started", "call_id": "call-1", "input": edit},
            {"tool": "Edit", "call_id": "call-1", "input": edit, "output": label},
            {"tool": "Bash", "status": "error", "input": {"command": f"rm -rf /{label}"}},
            {"tool": f"{label}-tool", "status": "started", "call_id": f"{label}-call"},
            {"tool": "model", "action_type": "model_call", "model": label, "input_tokens": 7},
            {"tool": "git", "action_type": "file_change", "output": observation},
        ]
        for task_id in (work.task, SHARED_TASK):
            thought = await log.record_thought(
                type="plan",
                task_id=task_id,
                content=f"common {label} thought",
                idempotency_key=f"key {session_id == sealed} {task_id == SHARED_TASK}",
                **common,
            )
            work.ids.append(thought.id)
        for fields in actions:
            work.ids.append((await log.record_action(**common, **fields)).id)
        if session_id == sealed:
            await log.merkle_finalize(sealed)
    return work


async def make_team_store(db):
    """Return Ada's and another agent's ids. The other's thoughts start and end the shared task."""
    async with colibri.open_log(db) as log:
        other = await _record_work(log, OTHER_AGENT, MARKER)
        own = await _record_work(log, "ada/bot", "own")
        await log.start_session("own joined intent", session_id="own-joined-1", agent_id="ada")
        own.joined = "own-joined-1"
        for agent_id, content in (("ada", "own"), (OTHER_AGENT, MARKER)) * 2:
            for session_id in (own.open, own.joined):
                thought = await log.record_thought(
                    type="decision",
                    task_id=SHARED_TASK,
                    agent_id=agent_id,
                    content=f"common {content}",
                    session_id=session_id,
                )
                (own if agent_id == "ada" else other).ids.append(thought.id)
        await log.merkle_finalize(own.joined)
        await log.start_session(
            MARKER, session_id=f"{MARKER}-successor", continues=own.joined, agent_id=OTHER_AGENT
        )
        # Version 0.1 and the role collaborator let Ada join and continue another agent's session.
        own.guest, own.sequel = "joint-1", "own-sequel-1"
        await log.start_session(MARKER, session_id=own.guest, agent_id=OTHER_AGENT, project=PROJECT)
        await log.start_session("own", session_id=own.sequel, agent_id="ada", continues=own.guest)
        for session_id in (own.guest, own.sequel):
            action = await log.record_action(
                session_id=session_id, agent_id="ada", tool="Bash", model="own", output_tokens=1
            )
            own.ids.append(action.id)
        await log.hold(session_id=other.open, reason=f"{MARKER} hold")
        await log.erase([other.ids[5], own.ids[5]], reason=f"{MARKER} erasure")
        await log.acknowledge(f"{MARKER} rotation", new_key=True)
        size = await log.size()
    return SimpleNamespace(db=db, own=own, other=other, size=size)


def find_leaks(team, response, request=""):
    """Return the other agent's names, texts and ids in `response` that `request` did not supply."""
    pattern = "|".join([rf"[\w-]*{MARKER}[\w-]*", *team.other.ids])
    return set(re.findall(pattern, response)) - set(re.findall(pattern, request))


def make_stored_token(secret, **fields):
    digest = sha256(secret.encode()).hexdigest()
    return {digest: Token(id=digest[:12], agent_id="eve", created_at="2026-01-01", **fields)}


def write_format_1_tokens(db, **read_only_by_secret):
    tokens = {}
    for secret, read_only in read_only_by_secret.items():
        tokens |= make_stored_token(secret, read_only=read_only)
    TokenFile(locate_store(db)).path.write_bytes(msgspec.json.encode(tokens))
