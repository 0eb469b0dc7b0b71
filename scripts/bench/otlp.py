"""The OTLP receiver against Phoenix. Set PHOENIX_VENV to reuse its environment between runs."""

import asyncio
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from otlp.processes import ISOLATE, create_environment

import colibri
from bench.harness import Bench, Figure, benchmark, measure_loop_lag_ms
from tests.support.otlp import encode_spans, make_tool, send_body

_PHOENIX_REQUIREMENTS = "arize-phoenix==23.7.0", "opentelemetry-sdk<1.46"


@benchmark
def measure_spans(bench: Bench) -> Iterator[Figure]:
    environment = Path(os.environ.get("PHOENIX_VENV") or bench.make_path("phoenix"))
    phoenix_bin = create_environment(environment.absolute(), *_PHOENIX_REQUIREMENTS)
    arguments = phoenix_bin, bench.make_path().parent, bench.seed, bench.rounds
    command = [*ISOLATE, sys.executable, "-P", "-m", "otlp.throughput", *map(str, arguments)]
    rate, phoenix_rate = json.loads(subprocess.check_output(command))
    work = "OTLP spans stored durably, Pydantic AI batches of 100"
    yield Figure(work, rate, "spans/s", "Phoenix on SQLite", phoenix_rate, must=10, goal=30)


@benchmark
def measure_export_lag(bench: Bench) -> Iterator[Figure]:
    body = encode_spans(*map(make_tool, range(1, 6001)))

    async def measure_lag() -> float:
        async with colibri.open_log(bench.make_path()) as log:
            return await measure_loop_lag_ms(send_body(log, body))

    work = "Event-loop lag during an OTLP export of 6,000 spans, p99"
    yield Figure(work, asyncio.run(measure_lag()), "ms", must=10, goal=2)
