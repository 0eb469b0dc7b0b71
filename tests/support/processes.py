"""Subprocess helpers: the installed command, Python scripts and npm packages."""

import json
import os
import subprocess
import sys
import sysconfig
import textwrap
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from shutil import which

from colibri.store.files import lock_file
from tests.support.stores import require_program

_FLAGS = ["--no-save", "--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts"]


def install_npm_packages(*packages):
    """Install `packages` and return the directory that contains node_modules.

    Call it from a module's fixture: that runs before the scratch home hides npm's settings.
    """
    npm = require_program(which("npm"), "npm")
    directory = ROOT / ".node_cache" / sha256(" ".join(packages).encode()).hexdigest()[:12]
    directory.mkdir(parents=True, exist_ok=True)
    with lock_file(directory / "lock", 150, "another test"):
        if not (directory / "installed").exists():
            command = [npm, "install", "--prefix", directory, *_FLAGS, *packages]
            done = subprocess.run(command, capture_output=True, text=True)
            require_program(done.returncode == 0, f"packages from npm: {done.stderr[-500:]}")
            (directory / "installed").touch()
    return directory


ROOT = Path(__file__).parents[2]

COLIBRI = str(Path(sysconfig.get_path("scripts")) / "colibri")

UNPRIVILEGED = (
    ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    if hasattr(os, "geteuid") and os.geteuid() == 0
    else []
)
"""Put before a command so that file permissions bind it even when the tests run as root."""


def run_cli(*args, input="", expect=0, **options):
    """Run `colibri`, and check its exit status and that it shows no traceback."""
    done = subprocess.run(
        [COLIBRI, *map(str, args)], input=input, capture_output=True, encoding="utf-8", **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == expect, done.stdout + done.stderr
    return done


def run_cli_json(*args, **options):
    return json.loads(run_cli(*args, "--json", **options).stdout)


@contextmanager
def start_script(source, *args, prefix=()):
    """Yield a Python process that runs `source` with text pipes, and kill it on exit."""
    command = [
        *prefix,
        sys.executable,
        "-W",
        "error",
        "-c",
        textwrap.dedent(source),
        *map(str, args),
    ]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            yield child
        finally:
            child.kill()


@contextmanager
def hold_write_lock(db):
    """Hold the store's write lock in another process for the duration of the block."""
    source = """
        import sys
        from colibri.store.backends import connect
        from colibri.store.location import locate_store
        with connect(locate_store(sys.argv[1]), write=True).transaction():
            print("locked", flush=True)
            sys.stdin.read()
    """
    with start_script(source, db) as child:
        assert child.stdout.readline() == "locked\n"
        yield
