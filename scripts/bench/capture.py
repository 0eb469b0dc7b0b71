"""The hook, the proxy, masking and `why`."""

import json
import os
import statistics
import subprocess
import sys
import sysconfig
from functools import partial
from pathlib import Path

import colibri
from bench.harness import Bench, Figure, benchmark, measure_seconds
from bench.server import HANDSHAKE, run_process, send_messages
from colibri.core.masking import mask_secrets

_COLIBRI = str(Path(sysconfig.get_path("scripts")) / "colibri")
_SERVER = """
import json, sys
for line in sys.stdin:
    call = json.loads(line)
    content = [{"type": "text", "text": call["params"]["arguments"]["text"]}]
    response = {"jsonrpc": "2.0", "id": call["id"], "result": {"content": content}}
    print(json.dumps(response), flush=True)
"""


def _make_environment(bench: Bench) -> dict[str, str]:
    """Return environment variables that enable bytecode caching, as in an installation."""
    kept = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return {**kept, "PYTHONPYCACHEPREFIX": str(bench.scratch / "bytecode")}


def _make_payload(
    bench: Bench, event: str = "PostToolUse", size: int = 2000, **fields: object
) -> bytes:
    text = "\n".join(bench.make_text(min(size, 20_000)) for _ in range(max(1, size // 20_000)))
    call = {
        "tool_name": bench.random.choice(["Edit", "Read", "Grep"]),
        "tool_use_id": f"toolu_{bench.random.getrandbits(96):x}",
        "tool_input": {"file_path": f"/repo/file-{bench.random.randrange(2000)}.py"},
        "tool_response": {"content": text},
    }
    common = {"session_id": "s1", "cwd": "/repo", "hook_event_name": event}
    return json.dumps({**common, **(call if event == "PostToolUse" else {}), **fields}).encode()


@benchmark
def measure_hook(bench: Bench):
    environment, db = _make_environment(bench), bench.copy_store(bench.get_store(bench.usual_size))

    def measure_process_ms(command: list[str], make_input=bytes) -> float:
        run = partial(subprocess.run, command, check=True, env=environment, stdout=subprocess.PIPE)
        return 1000 * statistics.median(
            measure_seconds(partial(run, input=make_input())) for _ in range(9)
        )

    ours = partial(measure_process_ms, [_COLIBRI, "hook", "--db", str(db)])
    bare, usual, start, large = bench.measure_interleaved(
        partial(measure_process_ms, [sys.executable, "-c", "import asyncio, sqlite3"]),
        partial(ours, partial(_make_payload, bench)),
        partial(ours, partial(_make_payload, bench, "SessionStart")),
        partial(ours, partial(_make_payload, bench, size=1 << 20)),
    )
    against = "importing asyncio and sqlite3"
    yield Figure("One `colibri hook` process", usual, "ms", against, bare, 2, 1)
    yield Figure("The same at SessionStart", start, "ms", against, bare, 2, 1)
    yield Figure("The same with a payload of 1 MB", large, "ms", against, bare)
    with run_process(_COLIBRI, "serve", "--db", db, env=environment) as server:
        send_messages(server, *HANDSHAKE, {"id": 1, "method": "tools/list"})
        served, interpreter = bench.measure_interleaved(
            partial(ours, partial(_make_payload, bench, size=10_000)),
            partial(measure_process_ms, [sys.executable, "-c", "pass"]),
        )
    work = "One tool-call hook, with the store's stdio server running"
    yield Figure(work, served, "ms", "`python -c pass`", interpreter, 3, 1.5)


@benchmark
def measure_proxy(bench: Bench):
    def measure_call_ms(*before: str) -> float:
        command = [*before, sys.executable, "-c", _SERVER]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:

            def send_request(line: bytes) -> None:
                server.stdin.write(line)
                server.stdin.flush()
                assert server.stdout.readline()

            def make_request(id: int) -> bytes:
                params = {"name": "echo", "arguments": {"text": bench.make_text()}}
                call = {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}
                return json.dumps(call).encode() + b"\n"

            send_request(make_request(0))
            return 1000 * statistics.fmean(
                measure_seconds(partial(send_request, make_request(id))) for id in range(1, 1001)
            )

    db = str(bench.copy_store(bench.get_store(bench.usual_size)))
    proxied, direct = bench.measure_interleaved(
        partial(measure_call_ms, _COLIBRI, "proxy", "--db", db, "--"), measure_call_ms
    )
    with colibri.open_log_sync(db, read_only=True) as log:
        assert log.health().action_count >= 2000 * bench.rounds
    yield Figure("Time that the proxy adds to a call, mean", proxied - direct, "ms", must=2, goal=1)


@benchmark
def measure_masking(bench: Bench):
    library = sorted(Path(os.__file__).parent.glob("*.py"))
    source = "".join(path.read_text(encoding="utf-8") for path in library)
    (elapsed,) = bench.measure_interleaved(lambda: measure_seconds(partial(mask_secrets, source)))
    yield Figure("Masking source code", len(source) / 1e6 / elapsed, "MB/s", must=100, goal=300)
