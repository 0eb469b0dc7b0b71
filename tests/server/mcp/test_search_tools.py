import pytest

import colibri
from tests.support.mcp import serve_stdio
from tests.support.search import record_texts
from tests.support.stores import record_thought


@pytest.mark.slow
async def test_search_and_tree_pages_respect_the_size_limit(db):
    async with colibri.open_log(db) as log:
        records = await record_texts(log, [f"needle {n} " + "\x01é" * 200 for n in range(300)])
        records += await record_texts(log, ["hay " * 200_000 + "needle at the end"])
        fork = await record_thought(log, "another way", parent_id=records[5].id)
    async with serve_stdio(db) as agent:
        hits = await agent.collect_pages("thought_search", "records", query="NEEDLE", limit=1000)
        assert sorted(hit["id"] for hit in hits) == sorted(record.id for record in records)
        (long_hit,) = [hit for hit in hits if hit["id"] == records[-1].id]
        assert long_hit["snippet"].endswith("needle at the end")
        assert long_hit["content_truncated"]
        written = await agent.record_thought("just written")
        data = await agent.call("thought_search", query="written", type="Plan", limit="5")
        assert [hit["id"] for hit in data["records"]] == [written["id"]]
        assert await agent.call("thought_search", query='"') == {"records": []}
        await agent.call_expecting_error("thought_search", "INVALID_PARAMS", query="")

        nodes = await agent.collect_pages("thought_tree", "nodes", task_id="t1")
        assert len({node["id"] for node in nodes}) == len(nodes) == 303
        trail = await agent.call("thought_tree", task_id="t1", id=fork.id)
        assert [node["depth"] for node in trail["nodes"]] == list(range(8))
        await agent.call_expecting_error("thought_tree", "ERR_NOT_FOUND", task_id="none")
