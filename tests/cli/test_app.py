"""Startup, error messages and exit status."""

import json
import os
import signal
import subprocess
import sys

import pytest

import colibri
from colibri.cli.catalog import COMMANDS
from colibri.cli.options import THOUGHT_TYPES
from tests.support.processes import COLIBRI, run_cli
from tests.support.stores import connect_database, execute_tampering, make_store

RECORD_ARGS = ("record", "--type", "plan", "--task", "t1", "--agent", "a1")
COMMANDS_REQUIRING_STORE = [
    ["log"],
    ["show", "1"],
    ["tasks"],
    ["status"],
    ["verify"],
    ["replay"],
    ["checkpoint"],
    ["prove", "1"],
    ["acknowledge", "--reason", "why"],
]


@pytest.fixture(autouse=True)
def enable_output_buffering(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)


def get_imported_modules(*args, **options):
    env = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    lines = run_cli(*args, env=env, **options).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


def run_failing_command(*args, **options):
    result = run_cli(*args, expect=2, **options)
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    return line


def test_version_and_help():
    assert run_cli("--version").stdout == f"colibri {colibri.__version__}\n"
    listed = [line.split()[0] for line in run_cli().stdout.splitlines() if line.startswith("  ")]
    assert set(COMMANDS) <= set(listed)
    assert run_cli("help", "log").stdout.startswith("Usage: colibri log")
    assert THOUGHT_TYPES == colibri.THOUGHT_TYPES


@pytest.mark.slow
def test_help_and_hook_import_no_heavy_modules(db):
    heavy_modules = {"asyncio", "msgspec", "rich.console", "mcp", "cryptography", "jinja2"}
    assert "click" in (loaded := get_imported_modules("--help"))
    assert not heavy_modules & loaded
    for name in {module: name for name, (module, _) in COMMANDS.items()}.values():
        assert not heavy_modules & get_imported_modules(name, "--help"), name
    payload = '{"session_id": "s1", "hook_event_name": "Stop"}'
    assert not {"click", "rich"} & get_imported_modules("hook", "--db", db, input=payload)


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        (["verfy"], "did you mean verify?"),
        (["--db", "x.db", "log"], "Put --db after the command"),
        (["log", "--limit", "many"], "`colibri log --help`"),
        (["record", "--task", "t1"], "Missing option '--type'"),
        ([*RECORD_ARGS, "- a bullet"], "Put -- before"),
        (["log", "--\x1b[2J"], r"\x1b[2J"),
    ],
)
def test_usage_error_prints_one_line(args, expected_message):
    assert expected_message in run_failing_command(*args)


@pytest.mark.parametrize("args", COMMANDS_REQUIRING_STORE, ids=lambda args: args[0])
def test_only_recording_creates_a_store(args, tmp_path):
    assert "no store" in run_failing_command(*args, "--db", tmp_path / "new" / "trail.db")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("kind", ["text", "foreign", "newer"])
async def test_unsupported_database_is_rejected_unmodified(kind, db):
    if kind == "text":
        db.write_text("Dear diary,\n" * 100)
    elif kind == "foreign":
        with connect_database(db) as conn:
            conn.execute("CREATE TABLE orders (id)")
    else:
        await make_store(db, 3)
        with connect_database(db) as conn:
            conn.execute("PRAGMA user_version = 9999")
    before, original_paths = db.read_bytes(), set(db.parent.iterdir())
    for args in ([*RECORD_ARGS, "text"], ["verify"]):
        assert ("newer format" if kind == "newer" else "not a") in run_failing_command(
            *args, "--db", db
        )
    assert db.read_bytes() == before
    assert {path.name for path in set(db.parent.iterdir()) - original_paths} <= {
        f"{db.name}-wal",
        f"{db.name}-shm",
    }


@pytest.mark.slow
def test_store_precedence_is_option_then_environment_then_default(tmp_path, scratch_home):
    env = {**os.environ, "COLIBRI_DB": str(tmp_path / "variable.db")}
    run_cli(*RECORD_ARGS, "by option", "--db", "option.db", env=env, cwd=tmp_path)
    assert not (tmp_path / "variable.db").exists()
    run_cli(*RECORD_ARGS, "by variable", env=env)
    assert {path.name for path in tmp_path.glob("*.db")} == {"option.db", "variable.db"}
    run_cli(*RECORD_ARGS, "by default", cwd=tmp_path)
    assert run_cli("log", cwd=scratch_home).stdout.endswith("a1  t1  by default\n")


def test_unexpected_error_prints_traceback_only_if_enabled(tmp_path):
    (tmp_path / "asyncio.py").write_text("raise RuntimeError('a broken installation')")
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    assert "a broken installation" in run_failing_command("status", env=env)
    env["COLIBRI_TRACEBACK"] = "1"
    assert b"Traceback" in subprocess.run([COLIBRI, "status"], env=env, capture_output=True).stderr


@pytest.mark.slow
async def test_broken_pipe_is_silent_and_preserves_failure_status(db):
    def run_with_broken_pipe(*args):
        reader, writer = os.pipe()
        os.close(reader)
        result = subprocess.run([COLIBRI, *args, "--db", db], stdout=writer, stderr=subprocess.PIPE)
        os.close(writer)
        assert result.stderr == b""
        return result.returncode

    await make_store(db, 3)
    assert [
        run_with_broken_pipe("log"),
        run_with_broken_pipe("log", "--json"),
        run_with_broken_pipe("checkpoint"),
    ] == [0, 0, 2]
    execute_tampering(db, "UPDATE contents SET body = 'x' WHERE seq = 2")
    assert [run_with_broken_pipe("verify"), run_with_broken_pipe("verify", "--json")] == [1, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
async def test_full_disk_on_stdout_is_an_error(db):
    await make_store(db, 3)
    with open("/dev/full", "w") as full:
        result = subprocess.run([COLIBRI, "log", "--db", db], stdout=full, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (2, b"Error: No space left on device.\n")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
def test_closed_streams_do_not_change_exit_status(db):
    def run_with_redirection(redirection, *args):
        shell = ["sh", "-c", f'exec "$@" {redirection}', "sh"]
        return subprocess.call([*shell, COLIBRI, *RECORD_ARGS, *args, "--db", db])

    assert [run_with_redirection(">&- 2>&-", "text"), run_with_redirection("<&- 2>&-")] == [0, 2]
    assert run_cli("verify", "--db", db).stdout.startswith("Valid: 2 events")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_sigint_prints_interrupted_and_records_nothing(db):
    master_fd, slave_fd = os.openpty()
    with subprocess.Popen(
        [COLIBRI, *RECORD_ARGS, "--db", db], stdin=slave_fd, stderr=subprocess.PIPE, text=True
    ) as child:
        assert "Ctrl-D" in child.stderr.readline()
        child.send_signal(signal.SIGINT)
        assert child.stderr.read() == "Interrupted.\n"
    os.close(master_fd)
    os.close(slave_fd)
    assert child.returncode == 2
    assert not db.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs bash 4.4")
def test_bash_completes_commands_options_and_choices():
    script = f"""
        eval "$('{COLIBRI}' completion bash)"
        try() {{ COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); COMPREPLY=()
                 _colibri_completion '{COLIBRI}'; echo "${{COMPREPLY[*]}}"; }}
        try colibri ver; try colibri log --fo; try colibri record --type d
    """
    result = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines() == ["verify verify-bundle", "--follow", "decision"]


def test_hook_usage_errors_never_exit_with_blocking_status(db):
    event = {"session_id": "s", "hook_event_name": "UserPromptSubmit", "prompt": "hello"}
    run_cli("--db", db, "hook", input=json.dumps(event))
    assert "hello" in run_cli("log", "--db", db).stdout
    for args in (["--json", "hook"], ["--db", "hook"], ["--db", "log", "--odd", "1", "hook"]):
        run_cli(*args, input="{", expect=1, cwd=db.parent)
    assert "Usage: colibri hook" in run_cli("hook", "--odd", "--help").stdout
    assert "after the command" in run_cli("--db", "hook", "status", expect=2).stderr
    assert "after the command" in run_cli("--json", "search", "hook", expect=2).stderr
