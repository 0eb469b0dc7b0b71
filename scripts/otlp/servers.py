"""Loopback servers for the agents: a scripted model, and a relay that observes the exports."""

import json
import os
import threading
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Handler = Callable[[str, dict[str, str], bytes], tuple[str, bytes] | None]
_TOOL_ORDER = ("look_up_order", "transfer_to_refunds", "issue_refund")


@contextmanager
def serve_posts(handle_post: Handler) -> Iterator[str]:
    """Yield a URL. `handle_post` returns a media type and a body, or None to disconnect."""

    class RequestHandler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["content-length"]))
            if response := handle_post(self.path, dict(self.headers), body):
                self.send_response(200)
                self.send_header("content-type", response[0])
                self.send_header("content-length", str(len(response[1])))
                self.end_headers()
                self.wfile.write(response[1])

        def log_message(self, *arguments: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def forward_post(url: str, headers: dict[str, str], body: bytes) -> tuple[str, bytes] | None:
    """Return the response of `url`, or None if it is unreachable or not a success."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, body, headers), timeout=30) as response:
            return response.headers["content-type"], response.read()
    except OSError:
        return None


class MockModel:
    """Serves `/v1/responses`: it calls each offered tool once, then replies with text."""

    def __init__(self, on_response: Callable[[int], None]) -> None:
        """`on_response` is called with the number of each response, before it is sent."""
        self.on_response = on_response
        self.response_count = 0
        self.tool_calls: list[str] = []
        self.texts: list[str] = []
        self.reasoning: list[str] = []
        self.usage: list[tuple[int, int, int]] = []
        """The uncached input, cached input and output tokens of each response."""

    def handle_post(self, path: str, headers: dict[str, str], body: bytes) -> tuple[str, bytes]:
        request = json.loads(body)
        self.response_count = number = self.response_count + 1
        self.on_response(number)
        self.reasoning.append(f"THINKING_{number}")
        self.usage.append((100 + number, 20, 30 + number))
        summary = [{"type": "summary_text", "text": self.reasoning[-1]}]
        response = {
            "id": _make_id("resp"),
            "object": "response",
            "created_at": 1_800_000_000,
            "status": "completed",
            "model": request["model"],
            "output": [
                {"type": "reasoning", "id": _make_id("rs"), "summary": summary},
                self._make_next_item(request, number),
            ],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": 120 + number,
                "input_tokens_details": {"cached_tokens": 20, "cache_write_tokens": 0},
                "output_tokens": 30 + number,
                "output_tokens_details": {"reasoning_tokens": 12},
                "total_tokens": 150 + 2 * number,
            },
        }
        return "application/json", json.dumps(response).encode()

    def _make_next_item(self, request: dict[str, Any], number: int) -> dict[str, Any]:
        offered = {tool["name"] for tool in request.get("tools", [])}
        called = {item.get("name") for item in request["input"]}
        if name := next((name for name in _TOOL_ORDER if name in offered - called), None):
            self.tool_calls.append(name)
            return {
                "type": "function_call",
                "id": _make_id("fc"),
                "call_id": _make_id("call"),
                "name": name,
                "arguments": json.dumps({} if name.startswith("transfer") else {"order_id": 17}),
                "status": "completed",
            }
        self.texts.append(f"TEXT_{number}")
        content = [{"type": "output_text", "text": self.texts[-1], "annotations": []}]
        fields = {"id": _make_id("msg"), "role": "assistant", "status": "completed"}
        return {"type": "message", "content": content, **fields}


def _make_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(12).hex()}"
