import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import colibri
from colibri.projections.search_tokens import fold_text, split_words
from colibri.query.query_parser import SNIPPET_CHARS, Query
from colibri.query.search import CANDIDATE_WINDOW
from tests.support.processes import hold_write_lock
from tests.support.search import build_index, get_indexed_size, record_texts, search_contents
from tests.support.stores import WORDS, append_thoughts, record_thought

TEXTS = [
    "Ticket POL-358 is open",
    "POL-3580 and pol 358 are others",
    "I don't think so",
    "We don\u2019t, do we",
    "Edit src/app.py first",
    "the app is in src, in py",
    "TODO: fix the parser",
    "fix this TODO",
    'She said "no"',
    "this AND that",
    "Meet at the café",
    "cafeteria",
    "我们决定使用数据库来保存记录",
    "数据很多,据库不是词",
    "ship it 🚀now",
    "a\0b -> NEAR(x y) *",
    "Straße ＦＵＬＬ",  # noqa: RUF001
    "x" * 100,
    "x" * 101,
    "",
]
CASES = {
    "POL-358": [0],
    "don't": [2, 3],
    "src/app.py": [4],
    "TODO: fix": [6],
    '"': [8],
    "AND": [1, 9],
    "cafe": [10],
    "CAFE\u0301": [10],
    "数据库": [12],
    "数据": [12, 13],
    "录": [12],
    "🚀": [14],
    "->": [15],
    "*": [15],
    "NEAR(x": [15],
    "a\0b": [15],
    "strasse full": [16],
    "fix todo": [6, 7],
    '"fix the"': [6],
    '"the fix"': [],
    "caf*": [],
    "x" * 100: [17],
    "'; DROP TABLE events; --": [],
}


@pytest.mark.parametrize("with_index", [False, True])
async def test_queries_are_literal(log, with_index):
    await record_texts(log, TEXTS)
    if with_index:
        await build_index(log)
    for query, numbers in CASES.items():
        assert sorted(await search_contents(log, query)) == sorted(TEXTS[n] for n in numbers), query


async def test_hits_are_ranked_by_score_regardless_of_age(log):
    filler = " ".join(WORDS * 3)
    await record_texts(log, ["deadlock, a deadlock again", f"deadlock deadlock deadlock {filler}"])
    await record_texts(log, [f"{n} deadlock {filler}" for n in range(3 * CANDIDATE_WINDOW)])
    page = await log.search("deadlock", limit=3)
    assert [hit.content[:10] for hit in page.records] == ["deadlock, ", "deadlock d", "599 deadlo"]
    assert page.records[0].score > page.records[1].score > page.records[2].score


async def test_phrase_match_outranks_separate_words(log):
    await record_texts(log, ["we saw a cache miss today, which was bad", "miss cache"])
    assert (await search_contents(log, "cache miss"))[0].startswith("we saw")


@pytest.mark.slow
async def test_pagination_returns_each_match_once_while_log_and_index_grow(log, db):
    records = await append_thoughts(log, 700)
    expected = {r.id for r in records if "cache" in r.content.split()}
    assert len(expected) > CANDIDATE_WINDOW
    async with colibri.open_log(db, read_only=True) as reader:
        all_ids = [hit.id for hit in (await reader.search("cache", limit=1000)).records]
        assert await get_indexed_size(log) == 0
        ids, cursor = [], None
        while True:
            page = await reader.search("cache", limit=37, cursor=cursor)
            ids += [hit.id for hit in page.records]
            if not (cursor := page.next_cursor):
                break
            await record_thought(log, "cache cache cache")
            await build_index(log, until=len(ids) * 3)
    assert ids == all_ids
    assert len(ids) == len(expected)
    assert set(ids) == expected


async def test_search_filters_match_list_filters(log, tmp_path):
    await append_thoughts(log, 300, tasks=("t1", "t2"))
    session = (await log.start_session("work", task_id="t1", project=str(tmp_path))).session_id
    await record_thought(log, "the cache again", session_id=session)
    await log.record_action(session_id=session, agent_id="a1", tool="Bash", input="rm cache")
    cases = [
        {},
        {"kind": "all"},
        {"kind": "action"},
        {"tool": "Bash"},
        {"task_id": "t2", "agent_id": "a1", "type": "plan"},
        {"task_id": "t1", "kind": "all"},
        {"session_id": session, "kind": "all"},
        {"project": str(tmp_path), "kind": "all"},
        {"since": "1h"},
    ]
    for filters in cases:
        listed = (await log.list_records(limit=1000, **filters)).records
        expected = sorted(r.content for r in listed if "cache" in r.content)
        assert expected, filters
        assert sorted(await search_contents(log, "cache", **filters)) == expected, filters
    for filters in [{"until": "1h"}, {"task_id": "none"}, {"project": str(tmp_path / "other")}]:
        assert await search_contents(log, "cache", **filters) == []


async def test_an_action_is_found_by_its_text_and_not_by_its_json(log):
    session = (await log.start_session("intentional")).session_id
    await log.record_action(
        session_id=session,
        agent_id="a1",
        tool="Bash",
        input={"command": 'grep "x" C:\\dir'},
        output={"lines": ["one\nsecond", 404]},
    )
    for _ in range(2):
        for query in ("bash", "second", "C:\\dir", "404", "command: grep"):
            assert len(await search_contents(log, query, kind="all")) == 1, query
        for query in ("nsecond", "salt", "intentional"):
            assert await search_contents(log, query, kind="all") == [], query
        await build_index(log)


async def test_the_snippet_shows_the_match(log):
    await record_thought(log, "é ﬁ " * 5000 + "the Café\nis here " + "z " * 5000)
    (hit,) = (await log.search("cafe is")).records
    assert hit.snippet[0] == hit.snippet[-1] == "…"
    assert len(hit.snippet) <= SNIPPET_CHARS + 2
    assert [hit.snippet[start:end] for start, end in hit.highlights] == ["Café", "is"]
    assert "the Café is here" in hit.snippet


async def test_a_record_with_very_many_words_is_found(log):
    await record_thought(log, " ".join(f"w{n}" for n in range(144_000)))
    await build_index(log)
    assert len(await search_contents(log, "w0 w143999")) == 1
    assert await search_contents(log, "w144000") == []
    assert (await log.replay(check=True)).valid


async def test_search_sees_every_write_while_another_process_holds_the_lock(log, db):
    await append_thoughts(log, 300)
    await record_thought(log, "needle")
    with hold_write_lock(db):
        assert await search_contents(log, "needle") == ["needle"]
        assert await get_indexed_size(log) == 0
    steps = []

    async def record_progress(step):
        steps.append(step)

    assert len((await log.search("needle", progress=record_progress)).records) == 1
    assert await get_indexed_size(log) == steps[-1].done == steps[-1].total == 302


@pytest.mark.parametrize(
    "arguments",
    [
        {"query": " "},
        {"query": "a\ud83d"},
        {"query": 5},
        {"query": "a " * 501},
        {"query": "a", "limit": 0},
        {"query": "a", "cursor": "12"},
        {"query": "a", "cursor": "1-0-5-0-0"},
        {"query": "a", "type": "guess"},
    ],
)
async def test_invalid_arguments_are_rejected(log, arguments):
    with pytest.raises(colibri.InvalidParams):
        await log.search(**arguments)


@given(st.text("ab1_-é\u0301ß数据か\u3099🚀\"' \n\0İ·कि", max_size=30) | st.text(), st.integers())
def test_matching_text_contains_every_indexed_query_word(text, seed):
    start, end = sorted(random.Random(seed).choices(range(len(text) + 1), k=2))
    folded = fold_text(text)
    if fold_text(text[start:end]).strip():
        query = Query(text[start:end])
        if query.compute_score(folded) is not None:
            assert query.may_match(folded)
            assert set(query.words) <= set(split_words(folded))
            line, spans = query.make_snippet(text)
            assert all(0 <= low <= high <= len(line) for low, high in spans)
