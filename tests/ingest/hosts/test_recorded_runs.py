"""The payloads and transcripts that `scripts/check-hosts` saved from real hosts."""

import json
from importlib import import_module
from pathlib import Path

import pytest

from colibri.ingest import hook_recording
from tests.support.host_runs import RecordedRun, Story
from tests.support.processes import ROOT, run_cli
from tests.support.transcripts import import_transcripts

SPAWNING_TOOLS = {
    "claude-code": "Agent",
    "codex": "spawn_agent",
    "gemini": "invoke_agent",
    "copilot": "task",
}


@pytest.fixture(params=list(SPAWNING_TOOLS))
def run(request, monkeypatch):
    monkeypatch.setattr(hook_recording, "_TRANSCRIPT_TIMEOUT_SECONDS", 60)
    return RecordedRun(request.param)


def list_markers(texts):
    return sorted(text.partition(":")[0] for text in texts)


def make_markers(name, count):
    return [f"{name}_{number}" for number in range(1, count + 1)]


def test_import_records_each_scripted_event_once(run, db):
    run.write_transcripts()
    assert import_transcripts(db, host=run.host).problems == []
    story = Story(db)
    assert list_markers(story.prompts) == make_markers("PROMPT", 4)
    assert list_markers(story.reasoning) == make_markers("THINKING", 7)
    assert list_markers(story.messages) == make_markers("FINAL", 4) + make_markers("TEXT", 5)
    failures = [outcome[1:] for outcome in story.list_outcomes() if outcome[1] != "ok"]
    assert failures == [("error", 3), ("denied", None), ("started", None)]
    # The mock model's counts for step N are 1000 + N, 100 + N and 8000 + N. Step 5 is Codex's own.
    numbers = [number for number in range(1, 15) if number != 5 or run.host == "codex"]
    assert story.tokens[:3] == tuple(sum(base + n for n in numbers) for base in (1000, 100, 8000))
    assert {action["source"] for action in story.actions} == {run.host}
    (edit,) = (call for call in story.calls.values() if "sed -i" in json.dumps(call["input"]))
    assert story.calls[edit["parent_call_id"]]["tool"] == SPAWNING_TOOLS[run.host]
    assert edit["session_id"] == story.calls[edit["parent_call_id"]]["session_id"]


@pytest.mark.slow
@pytest.mark.parametrize("db", ["sqlite", "postgres"], indirect=True)
def test_hooks_and_imports_give_same_story(run, db, tmp_path):
    run.replay_hooks(db)
    hooked = Story(db)
    import_transcripts(import_db := tmp_path / "import.db", host=run.host)
    assert hooked.summarize_records() == Story(import_db).summarize_records()
    assert hooked.actions[0]["context"]["cwd"] == (Path.home() / "project").as_posix()
    for _ in range(2):
        assert import_transcripts(db, host=run.host).imported_count == 0
    assert Story(db).summarize_records() == hooked.summarize_records()


def test_comparison_with_script_detects_lost_and_repeated_records(run, sqlite_db, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    compare_records = import_module("hosts.comparison").compare_records
    run.replay_hooks(sqlite_db)
    lines = run_cli("log", "--db", sqlite_db, "--json").stdout.splitlines()
    # RecordedRun gives every transcript line the same time, so the order cannot be checked.
    assert compare_records(run.host, lines, check_order=False) == []
    for marker in ("THINKING_2", "TEXT_2", '"status":"denied"', '"model_call"'):
        line = next(line for line in lines if marker in line)
        assert compare_records(run.host, [x for x in lines if x != line], check_order=False)
        assert compare_records(run.host, [*lines, line], check_order=False)


def test_import_of_growing_transcripts_gives_same_story(run, db, tmp_path):
    for text in "sed -i", "TEXT_3", "FINAL_1", "PROMPT_3", None:
        run.write_transcripts(before_text=text)
        assert import_transcripts(db, host=run.host).problems == []
    import_transcripts(import_db := tmp_path / "import.db", host=run.host)
    assert Story(db).summarize_records() == Story(import_db).summarize_records()


def test_damaged_and_unknown_lines_are_named_and_do_not_stop_import(run, db):
    path, lines = next(i for i in run.transcripts.items() if "FINAL_4" in "".join(i[1]))
    lines[0] = lines[0][:40] + "\n"
    lines[1:1] = ['{"type": "from_the_future", "id": "x"}\n', '{"type": 3, "payload": 4}\n']
    run.write_transcripts()
    problems = import_transcripts(db, path).problems
    assert [(problem.path, problem.line) for problem in problems] == [
        (str(path), n) for n in (1, 2, 3)
    ]
    assert "from_the_future" in problems[1].reason
    assert list_markers(Story(db).messages) == ["FINAL_4"]


def test_transcripts_with_byte_order_mark_and_crlf_give_same_story(run, db, tmp_path):
    run.write_transcripts()
    import_transcripts(db, host=run.host)
    for path in run.transcripts:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert import_transcripts(other_db := tmp_path / "other.db", host=run.host).problems == []
    assert Story(other_db).summarize_records() == Story(db).summarize_records()
