"""The command line, as whole processes."""

import subprocess
import sys
from functools import partial

from bench.harness import Bench, Figure, benchmark, measure_peak_memory_mb, measure_seconds

_QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
_LOG = """
import contextlib, os, sys
from colibri.cli.app import run_command_line
with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
    assert run_command_line(["log", "--json", "--db", sys.argv[1]]) == 0
"""


def measure_python_ms(*args: object) -> float:
    command = [sys.executable, *map(str, args)]
    return 1000 * measure_seconds(partial(subprocess.run, command, check=True, **_QUIET))


measure_colibri_ms = partial(measure_python_ms, "-m", "colibri")


@benchmark
def measure_start_up(bench: Bench):
    store = ("--db", bench.copy_store(bench.get_store(bench.usual_size)))
    commands = {
        "--help": (),
        "record": ("--type=plan", "--task=t1", "--agent=a1", bench.make_text(), *store),
        "show": (500, *store),
        "log": ("--limit", 50, *store),
        "tasks": store,
        "status": store,
    }
    bare = partial(measure_python_ms, "-c", "import asyncio, sqlite3")
    for name, args in commands.items():
        ours, python = bench.measure_interleaved(partial(measure_colibri_ms, name, *args), bare)
        yield Figure(f"`colibri {name}`", ours, "ms", "importing asyncio and sqlite3", python)


@benchmark
def measure_whole_log(bench: Bench):
    usual, large = bench.get_store(bench.usual_size), bench.get_store(bench.large_size)
    for form in ("log", "log --json"):
        (ms,) = bench.measure_interleaved(partial(measure_colibri_ms, *form.split(), "--db", usual))
        yield Figure(f"`colibri {form}`, usual store", 1000 * bench.usual_size / ms, "/s")
    big, small = (measure_peak_memory_mb(_LOG, db) for db in (large, usual))
    yield Figure(
        "Memory of `colibri log --json`, large store", big, "MB", "usual store", small, 1.5, 1
    )
