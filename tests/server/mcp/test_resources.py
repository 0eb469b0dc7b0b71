"""Resources and their notifications, for both protocol versions, on both transports."""

import asyncio
import json
from contextlib import AsyncExitStack

import pytest
from mcp import MCPError

import colibri
from colibri.api.tokens import create_token
from tests.support.mcp import connect_http, serve_http, serve_stdio
from tests.support.stores import record_thought

TASK, URI = "fix/é #1", "colibri://tasks/fix%2f%C3%A9%20%231"
SESSION, CHECKPOINT, LIST = "colibri://sessions/s1", "colibri://checkpoint", "the list"


async def read_resource_json(agent, uri):
    return json.loads((await agent.client.read_resource(uri)).contents[0].text)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:resources/(un)?subscribe is removed")
@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_subscribers_are_notified_of_writes_by_another_process(db, transport, mode):
    notifications = asyncio.Queue()

    async def on_notification(message):
        notifications.put_nowait(getattr(message.params, "uri", LIST))

    async def wait_for_notifications(*uris):
        """Wait wait_for_notifications all of `uris` are notified, and return every notified URI."""
        received = set()
        while not received >= set(uris):
            received.add(await asyncio.wait_for(notifications.get(), 20))
        return received

    async with AsyncExitStack() as stack:
        log = await stack.enter_async_context(colibri.open_log(db))
        options = {"mode": mode, "message_handler": on_notification}
        if transport == "stdio":
            agent = await stack.enter_async_context(serve_stdio(db, **options))
        else:
            token = create_token(db, "a1").secret
            url = stack.enter_context(serve_http(db))
            agent = await stack.enter_async_context(connect_http(url, token, **options))
        client, uris = agent.client, [URI, SESSION, CHECKPOINT]
        resources = client.server_capabilities.resources
        assert resources.subscribe
        assert resources.list_changed
        if mode == "legacy":
            for uri in uris:
                await client.subscribe_resource(uri)
        else:
            listening = client.listen(resources_list_changed=True, resource_subscriptions=uris)
            await stack.enter_async_context(listening)

        await record_thought(log, task_id="unwatched")
        assert await wait_for_notifications(LIST, CHECKPOINT) == {LIST, CHECKPOINT}
        await log.start_session("an intent", session_id="s1")
        first = await record_thought(log, "first", TASK, session_id="s1")
        await log.record_action(session_id="s1", agent_id="a1", tool="Bash")
        await wait_for_notifications(URI, SESSION, LIST, CHECKPOINT)

        task, session = (
            await read_resource_json(agent, URI),
            await read_resource_json(agent, SESSION),
        )
        assert (task["hash"], [r["content"] for r in task["records"]]) == (first.hash, ["first"])
        assert session["intent"] == "an intent"
        assert [record["kind"] for record in session["records"]] == ["action", "thought"]
        assert (await read_resource_json(agent, CHECKPOINT))["size"] == await log.size()
        listed = [resource.uri for resource in (await client.list_resources()).resources]
        assert listed == [
            CHECKPOINT,
            URI.replace("%2f", "%2F"),
            "colibri://tasks/unwatched",
            SESSION,
        ]
        assert len((await client.list_resource_templates()).resource_templates) == 2
        for missing_uri in ("colibri://tasks/none", "colibri://sessions/none", "colibri://other"):
            with pytest.raises(MCPError, match="no "):
                await client.read_resource(missing_uri)

        await log.erase([first.id], reason="asked to")
        await wait_for_notifications(URI, SESSION)
        assert (await read_resource_json(agent, URI))["records"][0]["content_state"] == "erased"

        if mode == "legacy":
            await client.unsubscribe_resource(URI)
            await record_thought(log, task_id=TASK)
            await record_thought(log, task_id="new")
            assert URI not in await wait_for_notifications(LIST)
