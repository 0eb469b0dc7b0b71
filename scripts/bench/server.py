"""`thought_record` through the MCP server, beside the SDK's stock server doing nothing.

The clients write prepared bytes and only look for success, so that the servers set the pace.
"""

import asyncio
import json
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import msgspec

from bench.harness import Bench, Figure, benchmark
from tests.support.waiting import wait_until

STOCK = """
import sys
from mcp.server.mcpserver import MCPServer

server = MCPServer("stock", log_level="ERROR")

@server.tool()
async def thought_record(type: str, task_id: str, agent_id: str, content: str) -> str:
    return "ok"

server.run("streamable-http", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
"""
AGAINST = "the SDK's stock server, with a tool that does nothing"
HANDSHAKE_VERSION, STATELESS_VERSION = "2025-11-25", "2026-07-28"
CLIENT = {"name": "bench", "version": "1"}
ENVELOPE = {
    "io.modelcontextprotocol/protocolVersion": STATELESS_VERSION,
    "io.modelcontextprotocol/clientCapabilities": {},
    "io.modelcontextprotocol/clientInfo": CLIENT,
}
HANDSHAKE = [
    {
        "id": 0,
        "method": "initialize",
        "params": {"protocolVersion": HANDSHAKE_VERSION, "capabilities": {}, "clientInfo": CLIENT},
    },
    {"method": "notifications/initialized"},
]
COLIBRI = [sys.executable, "-m", "colibri"]


def encode_message(message: dict) -> bytes:
    return msgspec.json.encode({"jsonrpc": "2.0", **message}) + b"\n"


def make_calls(bench: Bench, count: int, protocol_version: str, size: int = 360) -> list[bytes]:
    meta = {"_meta": ENVELOPE} if protocol_version == STATELESS_VERSION else {}
    thoughts = (
        msgspec.to_builtins(t) | {"agent_id": "a"} for t in bench.make_thoughts(count, size=size)
    )
    return [
        encode_message(
            {
                "id": id,
                "method": "tools/call",
                "params": {"name": "thought_record", "arguments": thought, **meta},
            }
        )
        for id, thought in enumerate(thoughts, 1)
    ]


def check_response(response: bytes) -> None:
    assert b'"isError":false' in response, response[:500]


@contextmanager
def run_process(*command: object, env: dict[str, str] | None = None) -> Iterator[subprocess.Popen]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*map(str, command)], env=env, **pipes) as server:
        try:
            yield server
        finally:
            server.terminate()


def send_messages(server: subprocess.Popen, *messages: dict) -> None:
    """Send `messages`, and wait for the result of each request among them."""
    server.stdin.writelines(map(encode_message, messages))
    server.stdin.flush()
    for _ in filter(lambda message: "id" in message, messages):
        assert "result" in json.loads(server.stdout.readline())


@benchmark
def measure_start(bench: Bench) -> Iterator[Figure]:
    def measure_start_ms(command: list[object], messages: list[dict]) -> float:
        started = time.perf_counter()
        with run_process(*command) as server:
            send_messages(server, *messages)
            return 1000 * (time.perf_counter() - started)

    serve = [*COLIBRI, "serve", "--db", bench.copy_store(bench.get_store(bench.usual_size))]
    for method, messages, targets in (
        ("initialize", HANDSHAKE, (1.1, 0.5)),
        ("tools/list", [*HANDSHAKE, {"id": 1, "method": "tools/list"}], ()),
    ):
        ours, stock = bench.measure_interleaved(
            partial(measure_start_ms, serve, messages),
            partial(measure_start_ms, [sys.executable, "-c", STOCK], messages),
        )
        yield Figure(f"`serve` until it answers `{method}`", ours, "ms", AGAINST, stock, *targets)


def measure_stdio_rate(server: subprocess.Popen, requests: list[bytes], in_flight: int) -> float:
    started = time.perf_counter()
    for sent in range(len(requests) + in_flight):
        if sent >= in_flight:
            check_response(server.stdout.readline())
        if sent < len(requests):
            server.stdin.write(requests[sent])
            server.stdin.flush()
    return len(requests) / (time.perf_counter() - started)


@benchmark
def measure_stdio(bench: Bench) -> Iterator[Figure]:
    for protocol_version in (HANDSHAKE_VERSION, STATELESS_VERSION):
        with (
            run_process(*COLIBRI, "serve", "--db", bench.make_path()) as ours,
            run_process(sys.executable, "-c", STOCK) as stock,
        ):
            for server in (ours, stock):
                if protocol_version == HANDSHAKE_VERSION:
                    send_messages(server, *HANDSHAKE)
                measure_stdio_rate(server, make_calls(bench, 50, protocol_version), 1)
            loads = [("64 in flight", 64, 2000, 360), ("one at a time", 1, 500, 360)]
            loads.append(("100 kB thoughts, one at a time", 1, 100, 100_000))
            for load, in_flight, count, size in loads[
                : None if protocol_version == HANDSHAKE_VERSION else 1
            ]:
                requests = make_calls(bench, count, protocol_version, size)
                rate, reference = bench.measure_interleaved(
                    *(
                        partial(measure_stdio_rate, server, requests, in_flight)
                        for server in (ours, stock)
                    )
                )
                work = f"thought_record over stdio, {load}, revision {protocol_version}"
                targets = (8, 15) if in_flight > 1 else ()
                yield Figure(work, rate, "calls/s", AGAINST, reference, *targets)


class HttpClient:
    """An MCP client on one keep-alive connection."""

    def __init__(self, port: int, token: str, protocol_version: str) -> None:
        self.port, self.revision = port, protocol_version
        self.head = (
            f"POST /mcp HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nAuthorization: Bearer {token}\r\n"
            "Content-Type: application/json\r\nAccept: application/json, text/event-stream\r\n"
            f"MCP-Protocol-Version: {protocol_version}\r\n"
        ).encode()

    async def connect(self) -> None:
        self.reader, self.writer = await asyncio.open_connection("127.0.0.1", self.port)
        if self.revision == STATELESS_VERSION:
            self.head += b"Mcp-Method: tools/call\r\nMcp-Name: thought_record\r\n"
        else:
            opening, ready = map(encode_message, HANDSHAKE)
            self.head += re.search(rb"mcp-session-id: \w+\r\n", await self.post(opening))[0]
            await self.post(ready)

    async def post(self, body: bytes) -> bytes:
        self.writer.write(b"%sContent-Length: %d\r\n\r\n%s" % (self.head, len(body), body))
        head = await self.reader.readuntil(b"\r\n\r\n")
        if length := re.search(rb"content-length: (\d+)", head):
            return head + await self.reader.readexactly(int(length[1]))
        return head + await self.reader.readuntil(b"\r\n0\r\n\r\n")

    async def call(self, requests: Iterator[bytes]) -> None:
        for request in requests:
            check_response(await self.post(request))
        self.writer.close()


def measure_http_rate(port: int, token: str, protocol_version: str, requests: list[bytes]) -> float:
    async def measure() -> float:
        clients, unsent = (
            [HttpClient(port, token, protocol_version) for _ in range(64)],
            iter(requests),
        )
        await asyncio.gather(*(client.connect() for client in clients))
        started = time.perf_counter()
        await asyncio.gather(*(client.call(unsent) for client in clients))
        return len(requests) / (time.perf_counter() - started)

    return asyncio.run(measure())


@contextmanager
def run_listener(*command: object, prefix: str = "") -> Iterator[int]:
    """Run `command` with `prefix` and a free port as its last argument; yield the open port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with run_process(*command, f"{prefix}{port}") as server:

        def is_listening() -> bool:
            assert server.poll() is None
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        wait_until(is_listening)
        yield port


@benchmark
def measure_http(bench: Bench) -> Iterator[Figure]:
    db = bench.make_path()
    token_output = subprocess.check_output([*COLIBRI, "token", "create", "a", "--db", db, "--json"])
    token = json.loads(token_output)["token"]
    with (
        run_listener(*COLIBRI, "serve", "--db", db, "--http") as ours,
        run_listener(sys.executable, "-c", STOCK) as stock,
    ):
        for protocol_version in (HANDSHAKE_VERSION, STATELESS_VERSION):
            requests = make_calls(bench, 1500, protocol_version)
            rate, reference = bench.measure_interleaved(
                *(
                    partial(measure_http_rate, port, token, protocol_version, requests)
                    for port in (ours, stock)
                )
            )
            work = f"thought_record over HTTP, 64 clients, revision {protocol_version}"
            yield Figure(work, rate, "calls/s", AGAINST, reference, must=1)
