"""A raw JSON-RPC client, for messages that the SDK's client would not send."""

import json
import subprocess
from contextlib import contextmanager

from tests.support.processes import COLIBRI

THOUGHT = {"type": "plan", "task_id": "t1", "agent_id": "a1", "content": "a thought"}
NEW = "2026-07-28"
ENVELOPE = {
    "io.modelcontextprotocol/protocolVersion": NEW,
    "io.modelcontextprotocol/clientCapabilities": {},
}


def make_request(id, method, **params):
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


def make_notification(method, **params):
    return {"jsonrpc": "2.0", "method": method, "params": params}


def make_tool_call(id, name, meta=None, /, **arguments):
    return make_request(
        id, "tools/call", name=name, arguments=arguments, **({"_meta": meta} if meta else {})
    )


def make_record_call(id, meta=None, **fields):
    return make_tool_call(id, "thought_record", meta, **THOUGHT | fields)


def make_initialize_request(revision="2025-11-25"):
    client = {"name": "test", "version": "1"}
    return make_request(
        0, "initialize", protocolVersion=revision, capabilities={}, clientInfo=client
    )


def parse_tool_result(reply):
    return reply["result"]["structuredContent"]


class Host:
    def __init__(self, process):
        self.process = process

    def send(self, *messages):
        for message in messages:
            line = message if isinstance(message, bytes) else json.dumps(message).encode()
            self.process.stdin.write(line + b"\n")
        self.process.stdin.flush()

    def receive(self):
        return json.loads(self.process.stdout.readline())

    def send_request(self, message):
        self.send(message)
        return self.receive()

    def initialize(self, revision="2025-11-25"):
        reply = self.send_request(make_initialize_request(revision))
        self.send(make_notification("notifications/initialized"))
        return reply["result"]


@contextmanager
def start_host(db, *options, **popen):
    command = [COLIBRI, "serve", "--db", str(db), *options]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **popen
    ) as server:
        try:
            yield Host(server)
        finally:
            server.kill()
