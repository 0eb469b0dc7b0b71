import asyncio
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest

from colibri.ingest.decorator import CaptureSession
from tests.support.hooks import get_steps, read_sessions_and_actions
from tests.support.processes import start_script


@dataclasses.dataclass
class Login:
    user: str
    password: str


def test_functions_and_blocks_are_recorded_and_sealed(db):
    with CaptureSession("Try tools", agent_id="a1", db=db, task_id="t1") as session:

        @session.record
        def log_in(user, password):
            return Login(user, password)

        @session.record(tool="count")
        def yield_numbers():
            yield (yield 1)

        assert log_in("ada", "two words") == Login("ada", "two words")
        generator = yield_numbers()
        assert [next(generator), generator.send(5), *generator] == [1, 5]
        circular_list = [{1}]
        circular_list.append(circular_list)
        with pytest.raises(KeyError), session.call("look", circular_list):
            raise KeyError("gone")
    actions, sessions = read_sessions_and_actions(db)
    assert actions[0]["input"] == actions[1]["output"] == {"user": "ada", "password": "[masked]"}
    assert (actions[3]["tool"], actions[3]["output"]) == ("count", [1, 5])
    assert actions[4]["input"] == [[1], "[circular]"]
    assert (actions[5]["status"], actions[5]["output"]) == ("error", {"error": "KeyError: 'gone'"})
    summary = sessions[session.session_id]
    assert (summary.sealed, summary.task_id, summary.intent) == (True, "t1", "Try tools")


def test_generator_items_are_copied_when_yielded(db):
    def yield_state(state):
        for state["n"] in range(2):
            yield state

    with CaptureSession("count", agent_id="a", db=db) as session:
        state = {}
        assert all(item is state for item in session.record(yield_state)(state))
    assert [{"n": 0}, {"n": 1}] in [
        action.get("output") for action in read_sessions_and_actions(db)[0]
    ]


def test_threads_share_a_session(db):
    with CaptureSession("Many", agent_id="a1", db=db) as session, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(session.record(abs), range(-50, 0))) == list(range(50, 0, -1))
    actions, _ = read_sessions_and_actions(db)
    assert sorted(a["output"] for a in actions if "output" in a) == list(range(1, 51))


async def test_coroutines_are_recorded_including_cancellation(db, unblocked):
    session = await asyncio.to_thread(CaptureSession, "Async", agent_id="a1", db=db)
    running = asyncio.Event()

    @session.record
    async def yield_letters():
        yield "a"

    @session.record
    async def wait_forever():
        running.set()
        await asyncio.Event().wait()

    async with session:
        assert [letter async for letter in yield_letters()] == ["a"]
        task = asyncio.create_task(wait_forever())
        await running.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    actions, _ = await asyncio.to_thread(read_sessions_and_actions, db)
    assert [a.get("output") for a in actions[:4]] == [
        None,
        ["a"],
        None,
        {"error": "CancelledError"},
    ]


def test_unclosed_session_is_sealed_at_exit(db):
    source = """
        import sys
        from colibri.ingest.decorator import CaptureSession
        CaptureSession("Script", agent_id="a1", db=sys.argv[1]).record(len)("abc")
    """
    with start_script(source, db) as child:
        assert child.wait() == 0
    assert get_steps(read_sessions_and_actions(db)[0]) == [
        ("len", "started"),
        ("len", "ok"),
        ("SessionEnd", "ok"),
    ]


async def test_thoughts_and_model_calls_are_recorded_and_totals_survive_erasure(db, log):
    async def count_tokens():
        calls = [e.fields async for e in log.follow(live=False) if e.kind == "action"]
        return sum((call.input_tokens or 0) + (call.output_tokens or 0) for call in calls)

    for person, input_tokens in (("Ada", 7000), ("Grace", 2000)):
        with CaptureSession("Answer", agent_id="a1", db=db, session_id=person) as session:
            session.record_thought(f"Greet {person}; DB_PASSWORD=hunter2hunter2", type="plan")
            session.record_model_call(
                "m1", input=f"I am {person}", input_tokens=input_tokens, output_tokens=375
            )
    thought, call, _ = (await log.list_records(session_id="Ada", kind="all")).records
    assert (thought.type, thought.task_id) == ("plan", "Ada")
    assert thought.content == "Greet Ada; DB_PASSWORD=[masked]"
    assert (call.action_type, call.model, call.source) == ("model_call", "m1", "python")
    usage = await log.usage(by="model")
    assert await count_tokens() == usage.total.input_tokens + usage.total.output_tokens == 9750

    assert (await log.erase(matching="Grace", reason="requested")).erased_count == 2
    await log.replay()
    assert await count_tokens() == 9750
    assert await log.usage(by="model") == usage
    assert await log.verify()


def test_invalid_thought_or_model_call_is_rejected_before_anything_is_recorded(sqlite_db):
    with CaptureSession("Answer", agent_id="a1", db=sqlite_db) as session:
        with pytest.raises(ValueError, match="type must be one of"):
            session.record_thought("text", type="idea")
        with pytest.raises(ValueError, match="input_tokens must be a whole number"):
            session.record_model_call("m1", input_tokens="12")
    assert not sqlite_db.exists()


async def test_async_generator_receives_sent_values_and_exceptions(db):
    async with CaptureSession("count", agent_id="a1", db=db) as session:

        @session.record
        async def double_values():
            try:
                yield 2 * (yield 0)
            except ValueError:
                yield "caught"

        values = double_values()
        results = [await anext(values), await values.asend(4), await values.athrow(ValueError())]
        await values.aclose()
    assert results == [0, 8, "caught"]
