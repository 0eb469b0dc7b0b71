"""Make a virtual environment and install the checkout in it, one process at a time."""

import compileall
import sqlite3
import subprocess
import sys
import venv
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path


def main(directory: Path, requirement: str, stamp: Path, expected_stamp: str) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    # Hosts start several servers at once. SQLite is the portable file lock of a bare Python.
    with closing(sqlite3.connect(directory / "lock", timeout=900)) as lock:
        lock.execute("BEGIN EXCLUSIVE")
        if stamp.exists() and stamp.read_text() == expected_stamp:
            return
        if not find_spec("ensurepip"):
            exit_with_error(
                "This Python cannot make environments; on Debian or Ubuntu, install python3-venv."
            )
        print(f"Setting up {directory} ...", flush=True)
        builder = venv.EnvBuilder(with_pip=True, symlinks=sys.platform != "win32")
        builder.create(directory)
        python = builder.ensure_directories(directory).env_exe
        install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        if subprocess.call([*install, "--editable", requirement]):
            exit_with_error("Installing Colibri's dependencies failed; pip says why above.")
        # pip compiles what it copies, but an editable install copies nothing.
        compileall.compile_dir(Path(__file__).parents[1] / "colibri", quiet=2)
        stamp.write_text(expected_stamp)


def exit_with_error(reason: str) -> None:
    """Print `reason` and exit with status 2, since 1 means a failed verification."""
    print(reason, file=sys.stderr)
    sys.exit(2)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]), sys.argv[4])
    except KeyboardInterrupt:
        exit_with_error("Interrupted.")
    except (OSError, sqlite3.Error, subprocess.CalledProcessError) as error:
        exit_with_error(
            f"Cannot set up {sys.argv[1]} ({error}); COLIBRI_VENV can name another directory."
        )
