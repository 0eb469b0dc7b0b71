"""The work on content that precedes the write lock."""

import asyncio
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

import colibri
from colibri.append import thoughts
from colibri.append.actions import encode_action_content, try_encode_inline
from colibri.append.captured import REASONING, CapturedEvent, RecordEvents
from colibri.append.opening import open_appender
from colibri.append.thoughts import AppendThought, AppendThoughts, NewThought
from colibri.content import tables
from colibri.content.encoding import PreparedContent
from colibri.core.limits import MAX_DEPTH
from colibri.core.sanitize import decode_salted_fields
from colibri.store.location import locate_store
from tests.support.hooks import API_KEY

TEXT = "".join(f"line {number} of a file\n" for number in range(500))
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just(API_KEY)
VALUES = st.recursive(
    SCALARS | st.binary(),
    lambda items: (
        st.lists(items)
        | st.tuples(items)
        | st.dictionaries(st.text() | st.integers() | st.just("password"), items)
    ),
    max_leaves=6,
)


def decode_without_salt(body):
    return {**decode_salted_fields(body), "salt": None}


def nest_value(depth):
    return [nest_value(depth - 1)] if depth else 0


@given(VALUES, VALUES)
def test_inline_encoding_equals_the_general_one(input, output):
    if body := try_encode_inline(input, output, None):
        expected = encode_action_content(input, output)
        assert decode_without_salt(body) == decode_without_salt(expected)


def test_usual_call_is_masked_inline():
    body = try_encode_inline({"command": f"echo {API_KEY}"}, {"stdout": TEXT, "code": 0}, None)
    assert decode_salted_fields(body)["input"] == {"command": "echo [masked]"}


@pytest.mark.parametrize(
    "value",
    [
        "password=a\n" * 1000,
        "\x1b[0m" + "password=a\n" * 1000,
        "x" * 40_000,
        [0] * 1000,
        {"x" * 40_000: 0},
        float("nan"),
        "\ud83d",
        nest_value(MAX_DEPTH + 1),
    ],
    ids=["candidates", "ansi", "text", "items", "key", "nan", "surrogate", "depth"],
)
def test_slow_or_invalid_value_is_not_encoded_inline(value):
    assert try_encode_inline(value, None, None) is None


def test_nothing_is_masked_or_compressed_under_the_write_lock(sqlite_db, monkeypatch):
    lock_states, large_body_types = [], []

    def mask_thought(text, encoded):
        lock_states.append(appender.conn._db.in_transaction)
        return text

    def prepare_content(body):
        if len(body) > 1000:
            large_body_types.append(type(body))
        return body

    def prepare_thought(body, prepare=thoughts.prepare_content):
        if type(body) is not PreparedContent:
            lock_states.append(appender.conn._db.in_transaction)
        return prepare(body)

    thought = NewThought("plan", "t1", "a1", TEXT)
    fields = {"session_id": "s1", "agent_id": "a1", "intent": "Test", "output": TEXT}
    events = [
        CapturedEvent(key="k1", tool="Read", **fields),
        CapturedEvent(key="k2", tool="", action_type=REASONING, **fields),
    ]
    with closing(open_appender(locate_store(sqlite_db))) as appender:
        monkeypatch.setattr(thoughts, "mask_thought", mask_thought)
        monkeypatch.setattr(thoughts, "prepare_content", prepare_thought)
        monkeypatch.setattr(tables, "prepare_content", prepare_content)
        requests = [AppendThought(thought, mask=True), AppendThoughts([thought], mask=True)]
        appender.commit([*requests, RecordEvents(events)])
    assert lock_states == [False] * 4
    assert large_body_types == [PreparedContent] * 4
    with colibri.open_log_sync(sqlite_db) as log:
        assert log.verify().valid


async def test_large_batch_is_committed_in_two_halves_in_order(log):
    session_id, event_counts = (await log.start_session(intent="Test")).session_id, []
    log.runtime.writer.observers.append(lambda events, seconds: event_counts.append(events))
    fields = {"session_id": session_id, "agent_id": "a1", "tool": "Read", "output": TEXT}
    actions = await asyncio.gather(*(log.record_action(**fields) for _ in range(64)))
    assert event_counts == [32, 32]
    assert [action.step_index for action in actions] == list(range(64))
