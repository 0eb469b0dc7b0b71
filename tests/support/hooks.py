"""Claude Code hook payloads, hook processes, and helpers that read what they recorded."""

import json

import colibri
from colibri.ingest.hook_recording import record_payload
from tests.support.processes import run_cli

API_KEY = "sk-" + "ant-api03-" + "Zq7Lm2Xv9Rt4Kp8W" * 3


def make_payload(event, session="s1", cwd="/repo", **fields):
    return json.dumps({"session_id": session, "cwd": str(cwd), "hook_event_name": event, **fields})


def make_call_payload(event, id="c1", tool="Bash", input=None, **fields):
    input = input or {"command": "ls"}
    return make_payload(event, tool_name=tool, tool_use_id=id, tool_input=input, **fields)


def run_hook(db, text, *args, **options):
    return run_cli("hook", "--db", db, *args, input=text, **options)


def capture_payloads(db, *texts):
    """Record payloads as the hook does, in this process."""
    for text in texts:
        record_payload(text.encode(), db=db)


def read_sessions_and_actions(db):
    """Verify the store, and return its parsed actions and its sessions by id."""
    with colibri.open_log_sync(db, read_only=True) as log:
        report = log.verify()
        assert report.valid
        assert report.anchored_size == report.event_count
        actions = [
            {**json.loads(event.content), **json.loads(event.entry)}
            for event in log.follow(live=False)
            if event.kind == "action"
        ]
        return actions, {session.session_id: session for session in log.list_sessions().sessions}


def get_steps(actions):
    return [(action["tool"], action["status"]) for action in actions]


def read_all_bytes(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())
