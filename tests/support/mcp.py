"""Real `colibri serve` processes, and the SDK's own client."""

import json
import os
import re
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from tests.support.processes import COLIBRI

MAX_RESPONSE_CHARS = 40_000


class Agent:
    """Wraps the SDK's `client`, and checks the envelope and size of each tool result."""

    def __init__(self, client):
        self.client = client

    async def call_raw(self, name, arguments, **options):
        result = await self.client.call_tool(name, arguments, **options)
        (text,) = [block.text for block in result.content]
        assert len(text) <= MAX_RESPONSE_CHARS
        envelope = json.loads(text)
        assert envelope == result.structured_content
        assert envelope["ok"] is not result.is_error
        return envelope

    async def call(self, name, /, **arguments):
        """Call a tool that must succeed, and return its `data`."""
        envelope = await self.call_raw(name, arguments)
        assert envelope["ok"], envelope
        return envelope["data"]

    async def call_expecting_error(self, name, code, /, **arguments):
        """The message of a call that must fail with `code`."""
        envelope = await self.call_raw(name, arguments)
        assert not envelope["ok"], envelope
        assert envelope["error"]["code"] == code, envelope
        return envelope["error"]["message"]

    async def record_thought(self, content="a thought", task_id="t1", **fields):
        fields = {"type": "plan", "agent_id": "a1", **fields}
        return await self.call("thought_record", content=content, task_id=task_id, **fields)

    async def collect_pages(self, name, key, /, **arguments):
        """Every item under `key`, through all the cursors."""
        items = []
        while True:
            data = await self.call(name, **arguments)
            items += data[key]
            if "next_cursor" not in data:
                return items
            arguments["cursor"] = data["next_cursor"]


@asynccontextmanager
async def serve_stdio(db, *options, mode="auto", **client_options):
    """An Agent on a new stdio server. `mode="legacy"` uses the handshake of older revisions.

    A server takes over a second to start, so share one. Enter and leave it in the same task.
    """
    command = StdioServerParameters(
        command=COLIBRI, args=["serve", "--db", str(db), *options], env=dict(os.environ)
    )
    transport = stdio_client(command, errlog=sys.__stderr__)
    async with Client(transport, mode=mode, **client_options) as client:
        yield Agent(client)


@contextmanager
def serve_http(db, *options, address="127.0.0.1:0", logs_error=False):
    """The URL of a new HTTP server's `/mcp`. At the end it must stop cleanly, with no traceback.

    Its environment is a scratch one, so that a fixture of any scope may start it.
    """
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("COLIBRI_", "XDG_"))}
    with subprocess.Popen(
        [COLIBRI, "serve", "--db", str(db), "--http", address, *map(str, options)],
        stderr=subprocess.PIPE,
        text=True,
        env=environment | {"HOME": str(getattr(db, "parent", os.environ["HOME"]))},
    ) as server:
        try:
            stderr_text = ""
            while not (url := re.search(r"Serving MCP at (\S+)", stderr_text)):
                stderr_text += (line := server.stderr.readline())
                assert line, stderr_text
            yield url[1]
        finally:
            server.terminate()
            try:
                stderr_text = server.communicate(timeout=20)[1]
            finally:
                server.kill()
    assert server.returncode == 0, stderr_text
    assert "Traceback" not in stderr_text, stderr_text
    assert (" ERROR " in stderr_text) == logs_error, stderr_text


@asynccontextmanager
async def connect_http(url, token, *, mode="auto", verify=False, **client_options):
    """Yield an Agent connected to `url`. `verify` is an SSL context for HTTPS."""
    headers = {"authorization": f"Bearer {token}"}
    async with httpx2.AsyncClient(
        headers=headers, verify=verify, trust_env=False, timeout=60
    ) as http:
        transport = streamable_http_client(url, http_client=http)
        async with Client(transport, mode=mode, **client_options) as client:
            yield Agent(client)
