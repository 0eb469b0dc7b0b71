import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri.cli import options
from colibri.cli.record_format import format_duration
from colibri.core.entries import ACTION_STATUSES, ACTION_TYPES
from tests.support.processes import ROOT, run_cli, run_cli_json


async def record_session(log):
    await log.start_session("work", session_id="s1", project="/p")
    action = {"session_id": "s1", "agent_id": "a1"}
    await log.record_action(**action, tool="ask", action_type="prompt", input={"prompt": "Ship it"})
    call = {**action, "tool": "Bash", "call_id": "c1", "input": {"command": "git push -f"}}
    await log.record_action(**call, status="started")
    await log.record_action(**call, output={"stdout": "running"})
    for model in ("gpt-4o", "in-house"):
        await log.record_action(
            **action, tool="model", action_type="model_call", model=model, input_tokens=1_000_000
        )
    output = {"error": "\x1b[31mrejected\x1b[0m"}
    await log.record_action(**call, status="error", output=output, duration_ms=5_400_000)


@pytest.mark.slow
async def test_summary_and_usage(db, log):
    await record_session(log)
    output = run_cli("summary", "--since", "today", "--db", db).stdout
    assert output.startswith("Ship it\n")
    assert "1 prompt, 1 call, 1 failed\n" in output
    assert "force_push: git push -f (error, seq 3)\n" in output
    assert "at least $2.50\n" in output
    result = run_cli("usage", "--by", "model", "--db", db)
    costs = [line.split("  ")[-1] for line in result.stdout.splitlines()[1:]]
    assert costs == ["$2.50", "unknown", "at least $2.50"]
    assert "in-house" in result.stderr
    assert run_cli_json("usage", "--db", db)["total"]["input_tokens"] == 2_000_000


async def test_log_has_one_row_for_a_call_with_its_latest_result(db, log):
    await record_session(log)
    prompt, call, *model_calls = run_cli("log", "-n", 4, "--db", db).stdout.splitlines()
    assert prompt.endswith("prompt  a1  s1  Ship it")
    assert call.endswith("Bash error  1 h 30 min  [force_push]  a1  s1  git push -f -> rejected")
    assert [row.split("  ")[-1] for row in model_calls] == [
        *("gpt-4o: 1,000,000 input", "in-house: 1,000,000 input")
    ]
    output = run_cli("log", "--flagged", "--status", "error", "--json", "--db", db).stdout
    assert json.loads(output)["flags"] == [{"rule": "force_push", "detail": "git push -f"}]


def test_options_list_the_values_of_the_library():
    assert options.ACTION_TYPES == ACTION_TYPES
    assert set(options.STATUSES) == {*ACTION_STATUSES, "unresolved"}


@given(st.integers(0, 10**9))
def test_duration_reads_back_to_within_two_percent_or_its_last_digit(duration_ms):
    words, units = format_duration(duration_ms).split(), {"ms": 1, "s": 1e3, "min": 6e4, "h": 36e5}
    parsed = sum(float(n) * units[unit] for n, unit in zip(words[::2], words[1::2], strict=True))
    assert -1 < duration_ms - parsed < max(duration_ms / 50, 101)


async def test_flagged_log_counts_the_calls_that_it_cannot_check(db, log):
    await record_session(log)
    assert not run_cli("log", "--flagged", "--db", db).stderr
    run_cli("erase", "--matching", "git push", "--reason", "test", "--yes", "--db", db)
    assert "Not checked for flags: 1 call," in run_cli("log", "--flagged", "--db", db).stderr


@pytest.mark.parametrize("arguments", [["search", "a"], ["why", "a.py"], ["usage"]])
def test_question_does_not_migrate_a_format_1_store(tmp_path, arguments):
    db = shutil.copytree(ROOT / "tests/golden/format-1", tmp_path / "golden") / "trail.db"
    data = db.read_bytes()
    run_cli(*arguments, "--json", "--db", db)
    assert db.read_bytes() == data
