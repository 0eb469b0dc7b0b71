"""Escaping, layout and progress bars on a terminal."""

import json
import re
import unicodedata

import msgspec
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from rich.cells import cell_len

from colibri.cli.terminal import escape_control_chars, format_safe_json
from tests.support.processes import start_script
from tests.support.stores import append_thoughts, execute_tampering, record_thought
from tests.support.terminal import run_on_terminal

UNSAFE_TEXT = "[red]x[/red] :smile: \x1b]0;title\x07\x1b[2J\x9b31m\r\x08\x7f\u202e\u2066\u2028"
BIDI = "\u061c\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"
TEXT = st.text(st.characters(codec="utf-8") | st.sampled_from(UNSAFE_TEXT + BIDI + "\n\t\\"))


def find_control_chars(text):
    return {c for c in text if unicodedata.category(c) in ("Cc", "Zl", "Zp", "Cs") or c in BIDI}


@given(TEXT)
@example("".join(map(chr, range(0x3000))))
def test_escaping_removes_control_chars_and_preserves_json_value(text):
    assert not find_control_chars(escape_control_chars(text))
    assert find_control_chars(escape_control_chars(text, multiline=True)) <= {"\n", "\t"}
    encoded = format_safe_json(msgspec.json.encode([text])).decode()
    assert not find_control_chars(encoded)
    assert json.loads(encoded) == [text]


def test_printable_unicode_is_not_escaped():
    text = "café 日本語 שלום 👩‍💻 C:\\new"
    assert escape_control_chars(text) == text


@pytest.mark.slow
async def test_commands_escape_stored_text(db, log):
    await log.start_session(UNSAFE_TEXT, session_id=UNSAFE_TEXT, task_id=UNSAFE_TEXT)
    await record_thought(
        log, UNSAFE_TEXT, task_id=UNSAFE_TEXT, agent_id=UNSAFE_TEXT, session_id=UNSAFE_TEXT
    )
    await log.record_action(
        session_id=UNSAFE_TEXT,
        agent_id="a1",
        tool=UNSAFE_TEXT,
        input={UNSAFE_TEXT: UNSAFE_TEXT},
        output=UNSAFE_TEXT,
    )
    await log.acknowledge(UNSAFE_TEXT, new_key=True)
    commands = ["log", "log --full", "log --json", "show 2", "show 3", "tasks", "prove 2"]
    for command in [*commands, "verify", "sessions", "search red"]:
        output = run_on_terminal(*command.split(), "--db", db, NO_COLOR="1", columns=400)
        assert find_control_chars(output) == {"\n"}, command
        assert "[red]x[/red] :smile:" in output, command
    execute_tampering(db, "UPDATE contents SET body = 'x' WHERE seq = 2")
    assert find_control_chars(run_on_terminal("verify", "--db", db, NO_COLOR="1", expect=1)) == {
        "\n"
    }
    assert find_control_chars(
        run_on_terminal("log", "--db", db.parent / UNSAFE_TEXT, expect=2)
    ) == {"\n"}


@pytest.mark.slow
async def test_lists_fit_80_columns_without_truncating_table_ids(db, log):
    await append_thoughts(log, 60)
    await record_thought(log, "日本語 " * 200, task_id="t" * 90, agent_id="長い名前" * 9)
    for command in ("tasks", "log --full", "log"):
        colored_output = run_on_terminal(*command.split(), "--db", db)
        output = re.sub(r"\x1b\[[0-9;]*m", "", colored_output)
        assert output != colored_output
        assert find_control_chars(output) == {"\n"}
        assert max(map(cell_len, output.splitlines())) <= 80
        if command == "tasks":
            assert "".join(re.findall(r"^t+\b", output, re.MULTILINE)) == "t" * 90
    assert output.startswith("12  ")
    assert "newest 50" in output


def test_progress_bar_appears_only_on_terminal():
    source = """
        import os, sys, time, types
        from colibri.cli.output import show_progress
        os.environ["TERM"] = "xterm"
        for open_pair in os.pipe, os.openpty:
            read_fd, write_fd = open_pair()
            os.dup2(write_fd, 2)
            with show_progress("[b]Checking") as update_progress:
                time.sleep(0.11)
                update_progress(types.SimpleNamespace(done=1500, total=3000, finding_count=2))
            os.write(2, b"end")
            output = b""
            while not output.endswith(b"end"):
                output += os.read(read_fd, 4096)
            print(output)
    """
    with start_script(source) as child:
        piped, drawn = child.stdout.read().splitlines()
    assert piped == "b'end'"
    assert all(part in drawn for part in ("[b]Checking", "1,500/3,000", "2 findings"))


async def test_truncated_column_moves_below_row_before_id_wraps(db, log):
    started = await log.start_session("Find the cause " * 20)
    _, row, below = run_on_terminal("sessions", "--db", db, NO_COLOR="1").splitlines()
    assert row.startswith(started.session_id)
    assert len(row) <= 80
    assert below.startswith("    Find the cause")
    assert below.endswith("…")
    assert len(below) == 80
    _, row = run_on_terminal("sessions", "--db", db, NO_COLOR="1", columns=120).splitlines()
    assert "Find the cause" in row
    assert len(row) == 120
