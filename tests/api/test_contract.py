"""One contract for a local log and a remote one: the same methods, result types and errors."""

import asyncio
import inspect
import json
import uuid
from contextlib import aclosing
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

import colibri
from colibri.api.record_stream import stream_records
from colibri.api.remote.methods import REMOTE_METHODS
from colibri.core.entries import Thought
from colibri.core.errors import LogClosed, WrongContext
from tests.support.processes import run_cli
from tests.support.repositories import Repository
from tests.support.servers import run_server
from tests.support.stores import execute_tampering

AGENT = "team/a1"
LOCATIONS = ["local", "remote", pytest.param("remote-postgres", marks=pytest.mark.slow)]


class Deployment:
    def __init__(self, db, url=None, token=None):
        self.db, self.address, self.token = db, url or db, token
        self.open_log = partial(colibri.open_log, self.address, token=token)


@pytest.fixture(scope="module", params=LOCATIONS)
def deployment(request, tmp_path_factory):
    """One store for all tests, which therefore use ids of their own."""
    directory = tmp_path_factory.mktemp("contract")
    db = directory / "trail.db"
    if request.param == "local":
        yield Deployment(db)
        return
    if request.param == "remote-postgres":
        db = request.getfixturevalue("cluster").make_address()
    arguments = ("token", "create", "team", "--role", "collaborator", "--db", db)
    token = run_cli(*arguments, env={"HOME": str(directory)}).stdout.strip()
    with run_server(db, directory, "--verify-every", "off") as server:
        yield Deployment(db, server.url, token)


@pytest.fixture
async def log(deployment):
    async with deployment.open_log() as opened:
        yield opened


@pytest.fixture
def name():
    return f"n{uuid.uuid4().hex}"


def make_thought(task_id, content="a thought", **fields):
    return {"type": "plan", "task_id": task_id, "agent_id": AGENT, "content": content} | fields


async def test_thoughts_are_chained_masked_and_read_back(log, name):
    text = "line\u2028separator\n\x00 é😀"
    first = await log.record_thought(**make_thought(name, text, idempotency_key=name))
    assert await log.record_thought(**make_thought(name, text, idempotency_key=name)) == first
    second, third = await log.record_thoughts(
        iter(
            [
                colibri.NewThought(**make_thought(name, expected_prev_hash=first.hash)),
                make_thought(name, "https://me:hunter2hunter2@db.test/", parent_id=first.id),
            ]
        )
    )
    assert isinstance(log, colibri.Log)
    assert type(first) is colibri.ThoughtRecord
    assert (first.content, third.content) == (text, "https://me:[masked]@db.test/")
    assert colibri.verify_chain([first, second, third]).valid
    head = await log.chain_head(name)
    assert (head.hash, head.length) == (third.hash, 3)
    stored = await log.get_record(await log.resolve_id(str(first.seq)))
    assert (type(stored), stored.content, stored.verified) == (colibri.StoredRecord, text, True)
    assert (await log.retrieve_record(first.id), await log.record_position(first.id)) == (stored, 3)
    page = await log.list_records(task_id=name, limit=2, since=datetime.now(UTC) - timedelta(1))
    rest = await log.list_records(task_id=name, cursor=page.next_cursor, until="today")
    assert [r.id for r in page.records + rest.records] == [first.id, second.id, third.id]
    assert (await log.list_tasks(limit=1)).tasks[0].task_id == name
    assert len((await log.thought_tree(name)).nodes) == 3
    assert await log.size() == (await log.health()).event_count == third.seq + 1
    assert await log.list_holds() == await log.list_witnesses() == []


async def test_session_records_python_values_and_is_sealed_with_proofs(log, name):
    occurred_at = datetime(2026, 4, 17, 9, 30, tzinfo=UTC)
    async with log.session("Fix it", task_id=name, agent_id=AGENT, project="/project") as session:
        action = await session.record_action(
            tool="shell",
            input={"bytes": b"ls", "set": {1}, "password": "hunter2hunter2"},
            output=[float("nan"), 2**70],
            occurred_at=occurred_at,
        )
        await session.record_action(
            tool="model", action_type="model_call", model="m1", input_tokens=7, output_tokens=2
        )
        await session.record_thought(type="decision", content="Done.")
    session_id, record = session.session_id, await log.get_record(action.id)
    content = json.loads(record.content)
    assert content["input"] == {"bytes": "ls", "set": [1], "password": "[masked]"}
    assert (content["output"], record.occurred_at) == (["nan", 2**70], "2026-04-17T09:30:00.000Z")
    root_hash = session.seal.root_hash
    assert (await log.merkle_finalize(session_id)).root_hash == root_hash
    assert (await log.merkle_root(session_id)).root_hash == root_hash
    proof = await log.merkle_proof(session_id, action.id)
    assert colibri.verify_proof(action.action_hash, proof.proof_path, root_hash, 3)
    assert (await log.merkle_verify(session_id, action.id)).valid
    assert (await log.merkle_audit(session_id)).integrity == "FULL"
    assert root_hash in (await log.merkle_attest(session_id)).seal.entry
    assert (await log.merkle_diagnostics(session_id)).diagnostics.action_count == 3
    assert (await log.get_session(session_id)).sealed
    assert (await log.list_sessions(project="/project", limit=1)).sessions[
        0
    ].session_id == session_id
    assert (await log.summary(session_id=session_id, until="today")).sessions[0].call_count == 1
    assert (await log.usage(by="model", session_id=session_id)).total.input_tokens == 7


async def test_history_of_a_file_a_commit_and_a_session(log, name, tmp_path):
    repository = Repository.create(tmp_path / "project", {"app.py": f"{name} = 1\n"})
    path = repository.root / "app.py"
    async with log.session("Edit", agent_id=AGENT, project=str(repository.root)) as session:
        await session.record_action(tool="ask", action_type="prompt", input={"prompt": "Add it"})
        input = {"file_path": str(path), "content": path.read_text()}
        output = {"type": "create", "originalFile": None}
        await session.record_action(tool="Write", input=input, output=output)
    (change,) = (await log.file_history(path, 1)).changes
    assert (change.prompt, change.session_id) == ("Add it", session.session_id)
    assert (await log.commit_history("HEAD", repository=repository.root)).added_line_count == 1
    assert f"+{name} = 1" in (await log.session_diff(session.session_id)).diff


async def test_idle_sessions_are_sealed(log, name):
    await log.start_session("Idle", session_id=name, agent_id=AGENT)
    await log.record_action(session_id=name, agent_id=AGENT, tool="shell")
    assert await log.seal_idle(timedelta(hours=1)) == []
    await asyncio.sleep(0.01)  # timestamps have a resolution of 1 ms
    assert name in [seal.session_id for seal in await log.seal_idle("0s")]


async def test_errors_have_the_same_class_and_message(log, name):
    await log.start_session("Open", session_id=name, agent_id=AGENT)
    async with log.session("Sealed", agent_id=AGENT) as sealed:
        await sealed.record_action(tool="shell")
    await log.record_thought(**make_thought(name, idempotency_key=name))
    size, action = await log.size(), {"agent_id": AGENT, "tool": "shell"}

    def record(**fields):
        return log.record_thought(**make_thought(name) | fields)

    for error_class, text, call in [
        (colibri.InvalidParams, "type must be one of", record(type="idea")),
        (colibri.InvalidParams, "content", record(content=b"bytes")),
        (colibri.InvalidParams, "surrogate", record(content="\ud800")),
        (colibri.InvalidParams, "over the limit", record(content="x" * (1 << 20 | 1))),
        (colibri.InvalidParams, "must not be empty", record(idempotency_key="")),
        (colibri.InvalidParams, r"thoughts\[1\]", log.record_thoughts([make_thought(name), {}])),
        (colibri.InvalidParams, "JSON", log.record_action(session_id=name, input=int, **action)),
        (colibri.InvalidParams, "tokens", log.record_action(session_id=name, tokens=1, **action)),
        (colibri.InvalidParams, "limit", log.list_records(limit=0)),
        (colibri.InvalidParams, "tasks", log.list_records(tasks="t1")),
        (colibri.InvalidParams, "since must be", log.search("x", since="soon")),
        (colibri.InvalidParams, "after", anext(log.follow(-2))),
        (colibri.Conflict, "The head of task", record(expected_prev_hash="0" * 64)),
        (colibri.Conflict, "idempotency_key", record(content="other", idempotency_key=name)),
        (colibri.Conflict, "another history", anext(log.follow(0, after_hash="0" * 64))),
        (colibri.NotFound, "absent", log.get_record("absent")),
        (colibri.NotFound, "absent", log.merkle_audit("absent")),
        (colibri.SessionExists, name, log.start_session("Open", session_id=name, agent_id=AGENT)),
        (colibri.SessionSealed, "is sealed", sealed.record_action(tool="shell")),
        (colibri.NoRecords, name, log.merkle_finalize(name)),
        (colibri.NotFinalized, name, log.merkle_root(name)),
    ]:
        with pytest.raises(error_class, match=text):
            await call
    with pytest.raises(TypeError, match="colour"):
        await log.record_thought(colour="red", **make_thought(name))
    assert await log.size() == size


async def test_search_and_record_streams_return_every_page(log, name):
    records = await log.record_thoughts([make_thought(name, f"{name} {n}") for n in range(7)])
    assert len((await log.search(name, limit=3)).records) == 3
    pages = [p async for p in log.search_stream(name, limit=3) if hasattr(p, "records")]
    assert [len(page.records) for page in pages] == [3, 3, 1]
    assert {hit.id for page in pages for hit in page.records} == {r.id for r in records}
    pages = stream_records(log, {"task_id": name}, last=2, newest_first=True)
    assert [r.id async for page in pages for r in page] == [records[6].id, records[5].id]


async def test_follow_catches_up_stays_live_and_ends_when_the_log_closes(deployment, name):
    async with deployment.open_log() as log:
        first = await log.record_thought(**make_thought(name, "first"))
        events = [event async for event in log.follow(live=False)]
        assert [event.seq for event in events] == [*range(first.seq + 1)]
        assert (type(events[-1]), type(events[-1].fields)) == (colibri.Event, Thought)
        assert (events[-1].content, events[-1].fields.hash) == ("first", first.hash)
        follower = log.follow(first.seq, after_hash=events[-1].leaf_hash)
        next_event = asyncio.ensure_future(anext(follower))
        await log.record_thought(**make_thought(name, "second"))
        assert (await next_event).content == "second"
        next_event = asyncio.ensure_future(anext(follower, None))
        await log.size()
    assert await next_event is None
    with pytest.raises(LogClosed):
        await log.size()


async def test_concurrent_writes_form_one_chain_and_complete_before_the_close(deployment, name):
    async with deployment.open_log() as log:
        writes = [asyncio.create_task(log.record_thought(**make_thought(name))) for _ in range(50)]
        await asyncio.sleep(0)
    records = sorted(await asyncio.gather(*writes), key=lambda record: record.seq)
    assert colibri.verify_chain(records).valid


async def test_verification_and_reads_report_tampering(deployment, log, name):
    record = await log.record_thought(**make_thought(name))
    checkpoint, proof = await log.checkpoint(1), await log.prove(record.id)
    assert proof.index == record.seq
    assert checkpoint.consistency_proof
    trust = {"checkpoint": checkpoint.checkpoint, "key": checkpoint.verifier_key}
    *progress, report = [update async for update in log.verify_stream(**trust)]
    assert ({*map(type, progress)}, type(report)) == ({colibri.Progress}, colibri.Report)
    assert report
    with pytest.raises(colibri.InvalidParams, match="PEM"):
        await log.verify(tsa_roots=(__file__,))  # the text of a root, never a path
    sql = "UPDATE contents SET body = ? WHERE seq = ?"
    execute_tampering(deployment.db, sql, [b"forged", record.seq])
    try:
        report, stored = await log.verify(name), await log.get_record(record.id)
        assert not report
        assert [(type(f), f.seq) for f in report.findings] == [(colibri.Finding, record.seq)]
        assert (stored.verified, stored.content) == (False, None)
        async with aclosing(log.follow(record.seq - 1)) as events:
            with pytest.raises(colibri.DamagedStore):
                await anext(events)
    finally:
        execute_tampering(deployment.db, sql, [record.content.encode(), record.seq])
    assert await log.verify()


async def test_read_only_log_and_another_event_loop_are_rejected(deployment, log, name):
    size = await log.size()
    async with deployment.open_log(read_only=True) as reader:
        with pytest.raises(colibri.Forbidden, match="read-only"):
            await reader.record_thought(**make_thought(name))
        with pytest.raises(WrongContext):
            await asyncio.to_thread(asyncio.run, log.record_thought(**make_thought(name)))
        assert await reader.size() == size


def test_synchronous_api_and_capture_session(deployment, name, monkeypatch):
    monkeypatch.setenv("COLIBRI_TOKEN", deployment.token or "")
    with colibri.open_log_sync(deployment.address, token=deployment.token) as log:
        with log.session("Sync", task_id=name, agent_id=AGENT) as session:
            first = session.record_thought(type="plan", content="first")
        assert session.seal.action_count == 1
        options = {"agent_id": AGENT, "db": deployment.address, "task_id": name}
        with colibri.CaptureSession("Capture", **options) as capture:
            capture.record_thought("second", type="decision")
            capture.record_model_call("m1", input_tokens=5)
        thoughts = [e for e in log.follow(first.seq - 1, live=False) if e.kind == "thought"]
        assert [(e.fields.type, e.fields.agent_id, e.content) for e in thoughts] == [
            ("plan", AGENT, "first"),
            ("decision", AGENT, "second"),
        ]
        assert log.usage(session_id=capture.session_id).total.input_tokens == 5
        assert log.verify(name)


def test_contract_calls_every_remote_method():
    source = inspect.getsource(inspect.getmodule(make_thought)).replace("audit(", "audit_stream(")
    names = [method.name for method in REMOTE_METHODS.values() if method.is_log_method]
    assert [name for name in names if f"log.{name}(" not in source] == []
