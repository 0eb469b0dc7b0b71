"""Print the spans per second that Colibri and Phoenix store, as JSON. It needs the namespace.

Usage: python -m otlp.throughput PHOENIX_BIN DIRECTORY SEED ROUNDS. The rounds are interleaved.
"""

import http.client
import json
import os
import random
import re
import sqlite3
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from otlp.processes import Server, find_free_port, is_isolated, is_listening, wait_until
from tests.support.otlp import encode_protobuf, list_spans, read_fixture

_BATCH_SIZE = 100
_COLIBRI_BATCH_COUNT, _PHOENIX_BATCH_COUNT = 30, 3
_PROVIDER_ID_PATTERN = re.compile(rb"(?<=call_|resp_)[0-9a-f]{24}")


def make_batches(rng: random.Random, count: int) -> list[bytes]:
    """Return batches that repeat a Pydantic AI trace of ten spans, each time with new ids."""
    spans = list_spans(read_fixture("pydantic-ai.genai"))
    spans = [span for span in spans if span.trace_id == spans[0].trace_id]
    template = encode_protobuf(spans)
    binary_ids = [spans[0].trace_id, *(span.span_id for span in spans)]

    def make_trace() -> bytes:
        body = template
        for id in binary_ids:
            body = body.replace(id, rng.randbytes(len(id)))
        for id in dict.fromkeys(_PROVIDER_ID_PATTERN.findall(template)):
            body = body.replace(id, rng.randbytes(12).hex().encode())
        return body.replace(b"conv-1", rng.randbytes(3).hex().encode())

    assert _BATCH_SIZE % len(spans) == 0
    # Concatenated protobuf messages merge.
    return [b"".join(make_trace() for _ in range(_BATCH_SIZE // len(spans))) for _ in range(count)]


def measure_rate(
    port: int, token: str, batches: list[bytes], is_stored: Callable[[], bool]
) -> float:
    headers = {"content-type": "application/x-protobuf", "authorization": f"Bearer {token}"}
    started = time.perf_counter()
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        for body in batches:
            connection.request("POST", "/v1/traces", body, headers)
            response = connection.getresponse()
            assert (response.status, response.read()) == (200, b"")
    wait_until(is_stored, "the spans to be stored")
    return len(batches) * _BATCH_SIZE / (time.perf_counter() - started)


def query_number(db: Path, sql: str) -> int:
    with closing(sqlite3.connect(f"file:{db}?mode=ro", uri=True, timeout=30)) as connection:
        return connection.execute(sql).fetchone()[0]


@contextmanager
def run_phoenix(bin_directory: Path, directory: Path) -> Iterator[int]:
    port = find_free_port()
    environment = {
        "HOME": str(directory),
        "PATH": os.defpath,
        "PHOENIX_TELEMETRY_ENABLED": "false",
        "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
        "PHOENIX_HOST": "127.0.0.1",
        "PHOENIX_PORT": str(port),
        "PHOENIX_WORKING_DIR": str(directory),
    }
    command = [bin_directory / "phoenix", "serve"]
    with (
        open(directory / "phoenix.log", "w") as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=output) as process,
    ):
        try:
            wait_until(lambda: is_listening(port) or process.poll() is not None, "Phoenix")
            yield port
        finally:
            process.kill()


def main(phoenix_bin: str, scratch: str, seed: str, rounds: str) -> None:
    if not is_isolated():
        sys.exit("Phoenix runs only in a network namespace that has only loopback.")
    directory, rng = Path(scratch), random.Random(int(seed))
    server, rates = Server(directory), []

    def is_projected() -> bool:
        cursor = "SELECT size FROM cursors WHERE name = 'projections'"
        return query_number(server.db, f"SELECT ({cursor}) > max(seq) FROM events") == 1

    def count_phoenix_spans() -> int:
        return query_number(directory / "phoenix.db", "SELECT count(*) FROM spans")

    try:
        with run_phoenix(Path(phoenix_bin), directory) as port:
            for _ in range(int(rounds) + 1):
                batches = make_batches(rng, _COLIBRI_BATCH_COUNT)
                colibri_rate = measure_rate(server.port, server.token, batches, is_projected)
                total = count_phoenix_spans() + _PHOENIX_BATCH_COUNT * _BATCH_SIZE
                batches = batches[:_PHOENIX_BATCH_COUNT]
                rate = measure_rate(port, "", batches, lambda n=total: count_phoenix_spans() >= n)
                rates.append((colibri_rate, rate))
        usage = json.loads(server.run_command("usage", "--json"))["total"]
        trace_count = len(rates) * _COLIBRI_BATCH_COUNT * _BATCH_SIZE // 10
        assert usage["cache_read_tokens"] == trace_count * 5 * 20, usage
    finally:
        server.kill_process()
    print(json.dumps([statistics.median(column) for column in zip(*rates[1:], strict=True)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
