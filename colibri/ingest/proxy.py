"""Record the calls to a stdio MCP server while relaying every byte unchanged."""

import logging
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from colibri.core.errors import InvalidParams
from colibri.core.masking import mask_secrets
from colibri.core.sanitize import escape_surrogates
from colibri.ingest.decorator import CaptureSession
from colibri.ingest.events import SESSION_START
from colibri.ingest.mcp_calls import CallTracker

_READ_CHUNK_BYTES = 1 << 16
_IDLE_TIMEOUT_SECONDS = 0.3
"""How long to read an idle pipe after the server exits; its child processes may hold it open."""

logger = logging.getLogger("colibri.ingest")


class _ProxySession(CaptureSession):
    source = "proxy"


def run_proxy(command: Sequence[str], *, agent_id: str, **options: Any) -> int:
    """Run `command` until it exits, seal its session, and return its exit status."""
    masked_command = mask_secrets([escape_surrogates(argument) for argument in command])
    session = _ProxySession(
        f"MCP server {shlex.join(masked_command)}"[:4000], agent_id=agent_id, **options
    )
    child = _start_server(command)
    assert child.stdin
    assert child.stdout
    for name in ("SIGTERM", "SIGINT", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda signum, _: _forward_signal(child, signum))
    if sys.platform != "win32":
        for descriptor in (0, 1):  # a host may pass non-blocking pipes
            os.set_blocking(descriptor, True)
    session.submit_action({}, tool=SESSION_START, input={"command": masked_command})
    calls = CallTracker(session)
    request_relay = _LineRelay(
        0, child.stdin.fileno(), calls.record_client_lines, child.stdin.close
    )
    response_relay = _LineRelay(
        child.stdout.fileno(), 1, calls.record_server_lines, child.stdout.close
    )
    status = child.wait()
    request_relay.is_stopped = True
    response_relay.wait_until_drained()
    status = 128 - status if status < 0 else status
    calls.close()
    session.close({"exit_code": status}, failed=status != 0)
    return status


def _start_server(command: Sequence[str]) -> "subprocess.Popen[bytes]":
    # With the token, the server could write records as its client's agent_id.
    environment = {name: value for name, value in os.environ.items() if name != "COLIBRI_TOKEN"}
    try:
        return subprocess.Popen(
            [shutil.which(command[0]) or command[0], *command[1:]],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=environment,
        )
    except OSError as error:
        raise InvalidParams(f"Cannot start {command[0]!r}: {error.strerror}.") from error


def _forward_signal(child: "subprocess.Popen[bytes]", signal_number: int) -> None:
    if child.returncode is None:
        try:
            os.kill(child.pid, signal_number)
        except OSError as error:
            logger.debug("Cannot send signal %d to the server: %s", signal_number, error)


class _LineRelay:
    """A thread that copies lines from `source` to `target` once their events are durable."""

    def __init__(
        self,
        source: int,
        target: int,
        record_lines: Callable[[list[bytes]], list[Future[None]]],
        on_end: Callable[[], None],
    ) -> None:
        self._source, self._target = source, target
        self._record_lines, self._on_end = record_lines, on_end
        self.is_stopped = False
        self._read_started_at: float | None = None
        self._thread = threading.Thread(target=self._relay_lines, daemon=True)
        self._thread.start()

    def wait_until_drained(self) -> None:
        while self._thread.is_alive():
            read_started_at = self._read_started_at
            self._thread.join(_IDLE_TIMEOUT_SECONDS)
            if read_started_at is not None and read_started_at == self._read_started_at:
                return

    def _relay_lines(self) -> None:
        try:
            for lines in self._read_lines():
                if self.is_stopped:
                    break
                for future in self._record_lines(lines.split(b"\n")):
                    future.result()
                unwritten = memoryview(lines)
                while unwritten:
                    unwritten = unwritten[os.write(self._target, unwritten) :]
        except OSError as error:
            logger.debug("The peer closed the relayed pipe: %s", error)
        self._on_end()

    def _read_lines(self) -> Iterator[bytes]:
        fragments: list[bytes] = []
        while chunk := self._read_chunk():
            if end := chunk.rfind(b"\n") + 1:
                yield b"".join([*fragments, chunk[:end]])
                fragments = []
            fragments.append(chunk[end:])
        yield b"".join(fragments)

    def _read_chunk(self) -> bytes:
        self._read_started_at = time.monotonic()
        chunk = os.read(self._source, _READ_CHUNK_BYTES)
        self._read_started_at = None
        return chunk
