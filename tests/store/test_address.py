import json
import os
import subprocess
from pathlib import Path

import pytest

import colibri
from colibri.store.location import locate_store
from tests.support import postgres
from tests.support.processes import COLIBRI

SECRET = "hunter2secret"


@pytest.mark.parametrize(
    ("text", "display_text", "password"),
    [
        ("postgresql://u:p%2Fw@h:5/d", "postgresql://u@h:5/d", "p/w"),
        (" POSTGRES://u:p@w#:x@h/d?schema=a\n", "postgresql://u@h/d?schema=a", "p@w#:x"),
        ("postgresql://a,[::1]:2/d?password=pw&port=1", "postgresql://a,[::1]:2/d?port=1", "pw"),
        ("postgresql:///d?host=/run/pg", "postgresql:///d?host=/run/pg", None),
    ],
)
def test_password_is_separated_from_the_address(text, display_text, password):
    store = locate_store(text)
    assert (str(store), store.postgres.secrets.get("password")) == (display_text, password)
    assert "password" not in store.postgres.uri
    assert f"postgres={display_text})" in repr(store)


@pytest.mark.parametrize(
    "text",
    [
        f"postgresql://u:{SECRET}/x@h/d",
        f"postgresql://u:12/{SECRET}@h/d",
        f"postgresql://u:12?{SECRET}@h/d",
        f"postgresql://u:{SECRET}/d",
        f"postgresql://h/d?password=x&{SECRET}",
        f"postgresql://u:{SECRET}@h/d?schema=a;b",
        Path(f"postgresql://u:{SECRET}@h/d"),
        f"postgresql+psycopg://u:{SECRET}@h/d",
        f"mysql://u:{SECRET}@h/d",
        f"host=h password={SECRET}",
    ],
)
def test_malformed_address_is_rejected_without_being_quoted(text):
    with pytest.raises(colibri.InvalidParams) as error:
        locate_store(text)
    assert SECRET not in str(error.value)


def test_local_directories_depend_only_on_host_database_and_schema():
    def get_anchor_directory(text):
        return locate_store(f"postgresql://{text}").anchor_dir

    assert get_anchor_directory("u:p@h/d?sslmode=require") == get_anchor_directory(
        "other@h/d?schema=colibri"
    )
    assert (
        len(
            {
                get_anchor_directory("h/d"),
                get_anchor_directory("h/e"),
                get_anchor_directory("g/d"),
                get_anchor_directory("h/d?schema=a"),
            }
        )
        == 4
    )


@pytest.mark.slow
def test_the_password_reaches_no_output_and_no_file(cluster, postgres_db, tmp_path, scratch_home):
    """The role is not a superuser and can use only its own schema."""
    cluster.execute(f"CREATE ROLE guarded LOGIN PASSWORD '{SECRET}'")
    cluster.execute(f"CREATE SCHEMA {postgres.get_schema(postgres_db)} AUTHORIZATION guarded")
    rules = cluster.data / "pg_hba.conf"
    rules.write_text("host all guarded 127.0.0.1/32 scram-sha-256\n" + rules.read_text())
    cluster.run("pg_ctl", "reload", "-D", cluster.data)
    db = postgres_db.replace("colibri@", f"guarded:{SECRET}@")

    def run_command(*args, db=db, expected_code=0, input=""):
        result = subprocess.run(
            [COLIBRI, *map(str, args), "--db", db],
            input=input,
            capture_output=True,
            text=True,
            env={**os.environ, "TMPDIR": str(tmp_path)},
            cwd=tmp_path,
        )
        assert result.returncode == expected_code, result.stderr
        assert SECRET not in result.stdout + result.stderr
        return result.stdout + result.stderr

    payload = json.dumps({"session_id": "s", "hook_event_name": "Stop", "cwd": str(tmp_path)})
    run_command("record", "--type", "plan", "--task", "t", "--agent", "a", "needle")
    run_command("hook", input=payload)
    assert "guarded@127.0.0.1" in run_command("status")
    assert len(run_command("search", "--json", "needle").splitlines()) == 1
    run_command("token", "create", "a")
    run_command("serve", "--log-level", "debug")
    run_command("report", "--task", "t", "-o", "report.html")
    run_command("backup", "copy")
    run_command("erase", "1", "--reason", "asked", "--yes")
    run_command("install", "claude-code", "--settings", tmp_path / "settings.json")
    assert "authentication failed" in run_command(
        "status", db=db.replace(SECRET, f"{SECRET}x"), expected_code=2
    )
    assert "nonsense" in run_command("status", db=f"{db}&nonsense=1", expected_code=2)
    files = [
        path for root in (tmp_path, scratch_home) for path in root.rglob("*") if path.is_file()
    ]
    assert files
    assert not any(SECRET.encode() in bytes(p) + p.read_bytes() for p in files)
