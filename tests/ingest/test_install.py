import json
import os
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import colibri
from colibri.api.hosts import HOST_NAMES
from colibri.ingest import hosts
from colibri.ingest.hosts import load_host
from colibri.ingest.install import Installation, build_hook_command
from colibri.ingest.settings import open_settings
from tests.support.hooks import (
    API_KEY,
    get_steps,
    make_payload,
    read_all_bytes,
    read_sessions_and_actions,
)
from tests.support.processes import run_cli, run_cli_json

COMMENTED_SETTINGS = """\
// My servers
{
\t"servers": {
\t\t"other": {"url": "https://x/*y*/", "args": [1,],}, // keep me
\t},
\t/* no "inputs" yet */
}
"""

CODEX_SETTINGS = """\
# My settings
model = "gpt"  # keep me

[mcp_servers.other]
command = "other"

[tui]
theme = 'dark'
"""
HOOK_HOST_NAMES = [name for name in HOST_NAMES if load_host(name).hook_events]


def get_checks(name, expect=0):
    """Return the checks of `doctor` whose name starts with `name`, by name."""
    checks = run_cli_json("doctor", expect=expect)["checks"]
    return {check["name"]: check for check in checks if check["name"].startswith(name)}


def save_files(installation):
    for file in installation.files:
        file.save()
    return installation.files[0].data


def install_host(host, db, url=None):
    installation = Installation(host)
    installation.set_destination(str(db), url)
    installation.add_entries()
    return save_files(installation)


def uninstall_host(host):
    installation = Installation(host)
    installation.remove_entries()
    return save_files(installation)


def test_install_adds_working_hooks_and_preserves_existing_hooks(tmp_path, scratch_home):
    settings, db = scratch_home / ".claude/settings.json", tmp_path / "it's here/trail.db"
    settings.parent.mkdir()
    foreign_hook = {
        "matcher": "Bash",
        "hooks": [{"type": "command", "command": "colibri-lint hook"}],
    }
    before = json.dumps({"env": {"K": API_KEY}, "hooks": {"PreToolUse": [foreign_hook]}}, indent=4)
    settings.write_text(before)
    dry_run_output = run_cli("install", "claude-code", "--dry-run").stdout
    assert "SessionEnd" in dry_run_output
    assert API_KEY not in dry_run_output
    assert settings.read_text() == before
    assert not (scratch_home / ".claude.json").exists()
    run_cli("install", "claude-code", "--db", "elsewhere.db", cwd=tmp_path)
    run_cli("install", "claude-code", "--db", db)
    assert not any(
        f["changed"] for f in run_cli_json("install", "claude-code", "--db", db)["files"]
    )
    hooks = json.loads(settings.read_text())["hooks"]
    assert set(hooks) == set(load_host("claude-code").hook_events)
    assert hooks["PreToolUse"][:-1] == [foreign_hook]
    (start_hook,), (stop_hook,) = (hooks[name][-1]["hooks"] for name in ("PreToolUse", "Stop"))
    assert start_hook == stop_hook | {"command": stop_hook["command"] + "; exit 0"}
    command = hooks["Stop"][0]["hooks"][0]["command"]
    subprocess.run(command, shell=True, input=make_payload("Stop").encode(), check=True, env={})
    assert get_steps(read_sessions_and_actions(db)[0]) == [("Stop", "ok")]
    server = json.loads((scratch_home / ".claude.json").read_text())["mcpServers"]["colibri"]
    assert os.path.isabs(server["command"])
    assert server["args"] == ["serve", "--db", str(db)]
    settings.write_text(settings.read_text().replace(server["command"], "/removed/colibri"))
    assert "/removed/colibri is missing" in run_cli("doctor", expect=2).stdout
    run_cli("uninstall", "claude-code")
    assert settings.read_text() == before
    assert json.loads((scratch_home / ".claude.json").read_text()) == {}


def test_project_install_does_not_modify_user_settings(tmp_path, scratch_home, db):
    host = load_host("claude-code")(str(tmp_path / ".claude/settings.local.json"))
    install_host(host, db)
    assert (tmp_path / ".mcp.json").exists()
    assert not list(scratch_home.iterdir())


@pytest.mark.parametrize("name", HOST_NAMES)
def test_default_settings_file_is_in_home_directory(name, db, scratch_home):
    host = load_host(name)()
    assert host.name == name
    data = install_host(host, db)
    assert host.servers_file.is_relative_to(scratch_home)
    assert list(data) == [host.servers_key, *["hooks"] * (host.hooks_file == host.servers_file)]


@pytest.mark.parametrize(
    "text", [COMMENTED_SETTINGS, "\ufeff" + COMMENTED_SETTINGS.replace("\n", "\r\n")]
)
def test_install_preserves_comments_formatting_mode_and_symlinks(text, tmp_path, db):
    target, link = tmp_path / "real.json", tmp_path / "mcp.json"
    target.write_bytes(text.encode())
    target.chmod(0o640)
    link.symlink_to(target)
    host = load_host("vscode")(str(link))
    assert list(install_host(host, db)["servers"]) == [
        "other",
        "colibri",
    ]
    assert target.read_bytes().count(b"\r\n") in (0, target.read_bytes().count(b"\n"))
    uninstall_host(host)
    assert target.read_bytes() == text.encode()
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o640


def test_server_token_is_referenced_by_environment_variable(db, monkeypatch):
    monkeypatch.setenv("COLIBRI_TOKEN", "never-written")
    host = load_host("claude-code")()
    install_host(host, db)
    data = install_host(host, db, "https://team.example/")
    assert data["mcpServers"]["colibri"] == {
        "type": "http",
        "url": "https://team.example/mcp",
        "headers": {"Authorization": "Bearer ${COLIBRI_TOKEN}"},
    }
    assert "--url https://team.example" in host.hooks_file.read_text()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"a": 1,\n "b" 2}', "line 2"),
        (b"[]", "JSON object"),
        (b'{"mcpServers": []}', "mcpServers must be"),
        (b'{"mcpServers": {"colibri": {"command": "bird"}}}', "another server"),
        ("{}".encode("utf-16"), "UTF-8"),
    ],
)
def test_unmergeable_settings_are_rejected(data, cause, tmp_path, db):
    (file := tmp_path / "mcp.json").write_bytes(data)
    with pytest.raises(colibri.ColibriError, match=cause):
        install_host(load_host("cursor")(str(file)), db)


@given(
    st.lists(st.sampled_from(["", " ", "\n", " // c,\n", "/* } */"]), min_size=9, max_size=9),
    st.integers(1, 3),
    st.booleans(),
    st.integers(0, 2),
)
def test_edits_preserve_comments_in_any_layout(
    tmp_path_factory, gaps, size, has_trailing_comma, removed_index
):
    items = [f'{gaps[2 * n]}"k{n}": {n}{gaps[2 * n + 1]}' for n in range(size)]
    text = f"{gaps[6]}{{{','.join(items)}{',' * has_trailing_comma}{gaps[7]}}}{gaps[8]}"
    file = Path(tmp_path_factory.getbasetemp(), "layout.json")
    file.write_text(text)
    settings, expected = open_settings(file), {f"k{n}": n for n in range(size)}
    settings.remove_value((f"k{removed_index % size}",))
    del expected[f"k{removed_index % size}"]
    assert settings.data == expected
    settings.set_value(("new", "list", 0), "x")
    assert settings.data == {**expected, "new": {"list": ["x"]}}
    assert all(settings.edited_text.count(c) == text.count(c) for c in ("// c,", "/* } */"))


def test_database_password_is_omitted_from_settings(scratch_home):
    process = run_cli(
        "install", "claude-code", "--db", "postgresql://ada:open" + "sesame@db.example/a"
    )
    written = read_all_bytes(scratch_home)
    assert b"hook --db postgresql://ada@db.example/a" in written
    assert b"sesame" not in written
    assert "PGPASSWORD" in process.stdout


def test_new_host_module_is_discovered_and_installable(tmp_path, db, monkeypatch):
    source = Path(hosts.__file__).with_name("cursor.py").read_text()
    (tmp_path / "new_editor.py").write_text(source.replace("cursor", "new-editor"))
    monkeypatch.setattr(hosts, "__path__", [*hosts.__path__, str(tmp_path)])
    assert "new-editor" in hosts.list_host_names()
    host = load_host("new-editor")()
    assert "colibri" in install_host(host, db)["mcpServers"]
    assert host.servers_file.parent.name == ".new-editor"


@pytest.mark.parametrize("name", HOOK_HOST_NAMES)
def test_each_host_gets_one_hook_per_event_and_uninstall_removes_them(name, sqlite_db):
    host = load_host(name)()
    install_host(host, sqlite_db)
    installation = Installation(host)
    assert sorted(path[1] for path, _ in installation.hooks) == sorted(host.hook_events)
    assert installation.store.address == str(sqlite_db)
    installation.add_entries()
    assert not any(file.is_modified for file in installation.files)
    uninstall_host(host)
    assert not Installation(host)
    assert "colibri" not in host.hooks_file.read_text() + host.servers_file.read_text()


@pytest.mark.parametrize(
    ("name", "event", "expected_timeout"),
    [("gemini", "BeforeTool", 30_000), ("codex", "SessionEnd", 3), ("codex", "Stop", 30)],
)
def test_hook_timeout_uses_unit_and_limit_of_host(name, event, expected_timeout, sqlite_db):
    install_host(host := load_host(name)(), sqlite_db)
    [hook] = json.loads(host.hooks_file.read_text())["hooks"][event][0]["hooks"]
    assert hook["timeout"] == expected_timeout
    assert hook["command"].endswith(f" --host {name}")


def test_flat_hooks_file_keeps_foreign_hooks_and_version(sqlite_db):
    host = load_host("cursor")()
    host.hooks_file.parent.mkdir()
    before = json.dumps({"version": 1, "hooks": {"stop": [{"command": "./notify"}]}}, indent=2)
    host.hooks_file.write_text(before)
    install_host(host, sqlite_db)
    foreign_hook, own_hook = json.loads(host.hooks_file.read_text())["hooks"]["stop"]
    assert foreign_hook == {"command": "./notify"}
    assert " hook --db " in own_hook["command"]
    uninstall_host(host)
    assert host.hooks_file.read_text() == before


def test_copilot_and_vscode_share_hooks_until_both_are_uninstalled(sqlite_db):
    copilot, vscode = load_host("copilot")(), load_host("vscode")()
    install_host(copilot, sqlite_db)
    assert not Installation(vscode)
    before = copilot.hooks_file.read_text()
    run_cli("install", "vscode")
    assert str(sqlite_db) in vscode.servers_file.read_text()
    uninstall_host(copilot)
    assert not Installation(copilot)
    assert vscode.hooks_file.read_text() == before
    uninstall_host(vscode)
    assert json.loads(vscode.hooks_file.read_text()) == {"version": 1, "hooks": {}}


@pytest.mark.parametrize(
    "text",
    [
        "",
        'model = "gpt"\n',
        CODEX_SETTINGS,
        "\ufeff" + CODEX_SETTINGS.replace("\n", "\r\n"),
        'mcp_servers.other.command = "other"\nmodel = "gpt"\n',
        'mcp_servers = {other = {command = "other"}}\n',
        '[mcp_servers.a]\ncommand = "a"\n\n[tui]\nx = 1\n\n[mcp_servers.b]\ncommand = "b"\n',
    ],
)
def test_toml_settings_are_preserved(text, sqlite_db, monkeypatch):
    monkeypatch.setenv("COLIBRI_ANCHOR_DIR", f"{sqlite_db}.keys")
    host = load_host("codex")()
    host.servers_file.parent.mkdir()
    host.servers_file.write_bytes(text.encode())
    for url, expected_keys in [
        (None, {"command", "args", "env"}),
        ("https://team.example", {"url", "bearer_token_env_var"}),
        (None, {"command", "args", "env"}),
    ]:
        install_host(host, sqlite_db, url)
        data = tomllib.loads(host.servers_file.read_text("utf-8-sig"))
        assert data["mcp_servers"].pop("colibri").keys() == expected_keys
        assert data == {"mcp_servers": {}, **tomllib.loads(text.removeprefix("\ufeff"))}
    uninstall_host(host)
    assert host.servers_file.read_bytes() == text.encode()


@pytest.mark.parametrize(
    ("text", "cause"), [("a = 1\nb = \n", "TOML .*line 2"), ("mcp_servers = 1", "must be a table")]
)
def test_invalid_toml_is_rejected_and_no_file_is_written(text, cause, sqlite_db):
    host = load_host("codex")()
    host.servers_file.parent.mkdir()
    host.servers_file.write_text(text)
    with pytest.raises(colibri.ColibriError, match=cause):
        install_host(host, sqlite_db)
    assert not host.hooks_file.exists()


@pytest.mark.parametrize("name", ["claude-code", "cursor", "vscode"])
def test_install_upgrades_released_settings_and_keeps_their_store(name, scratch_home):
    host = load_host(name)()
    released = json.loads(
        Path(__file__).with_name("fixtures").joinpath("settings-0.1.0.json").read_text()
    )
    for file, data in zip((host.servers_file, host.hooks_file), released[name], strict=False):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(data).replace("/home/user", scratch_home.as_posix()))
    assert f"colibri install {name}" in get_checks(name, expect=2)[name]["remedy"]
    run_cli("install", name)
    installation = Installation(host)
    assert sorted(path[1] for path, _ in installation.hooks) == sorted(host.hook_events)
    assert installation.store.address == str(scratch_home / "work/trail.db")
    assert installation.store.anchor_dir == scratch_home / "keys"
    assert b"colibri-0.1.0" not in read_all_bytes(scratch_home)
    assert get_checks(name)[name]["status"] == "ok"


def test_reinstall_keeps_server_until_store_is_named(sqlite_db):
    host = load_host("claude-code")()
    install_host(host, sqlite_db, "https://team.example")
    run_cli("install", "claude-code")
    assert Installation(host).url == "https://team.example"
    run_cli("install", "claude-code", "--db", sqlite_db)
    assert Installation(host).url is None


@pytest.mark.parametrize(
    ("name", "program", "expected"),
    [
        ("claude-code", "C:/py/colibri.exe", {"command": "C:/py/colibri.exe hook"}),
        ("claude-code", "C:/a b/colibri.exe", {"command": "C:/a b/colibri.exe", "args": ["hook"]}),
        ("gemini", "C:/it's $x/colibri.exe", {"command": "& 'C:/it''s $x/colibri.exe' 'hook'"}),
    ],
)
def test_windows_hook_command_needs_no_posix_shell(name, program, expected):
    host = load_host(name)()
    assert build_hook_command(host, [program, "hook"], "win32") == expected
    host.hooks_file.parent.mkdir()
    host.hooks_file.write_text(json.dumps({"hooks": {"SessionEnd": [{"hooks": [expected]}]}}))
    assert [argv for _, argv in Installation(host).hooks] == [[program, "hook"]]


def test_claude_desktop_from_msix_uses_the_file_that_it_reads(scratch_home):
    default = load_host("claude-desktop")().servers_file
    private = scratch_home / "Packages/Claude_abc/LocalCache/Roaming/Claude" / default.name
    private.parent.mkdir(parents=True)
    assert load_host("claude-desktop")().servers_file == private
    for file in (default, private):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        assert load_host("claude-desktop")().servers_file == file


def test_install_without_host_lists_hosts_and_modifies_nothing(
    scratch_home, monkeypatch, sqlite_db
):
    install_host(load_host("cursor")(), sqlite_db)
    (scratch_home / ".codex").mkdir()
    (scratch_home / ".codex/config.toml").write_text("[")
    (scratch_home / "gemini").touch(0o755)
    monkeypatch.setenv("PATH", str(scratch_home))
    before = read_all_bytes(scratch_home)
    rows = {row["host"]: row for row in run_cli_json("install")["hosts"]}
    assert [name for name in rows if rows[name]["found"]] == ["codex", "cursor", "gemini"]
    assert [name for name in rows if rows[name]["installed"]] == ["cursor"]
    assert "not valid TOML" in rows["codex"]["error"]
    assert "colibri install gemini" in run_cli("install").stdout
    assert read_all_bytes(scratch_home) == before


def test_doctor_names_setting_that_enables_reasoning():
    assert "showThinkingSummaries" in run_cli("install", "claude-code").stdout
    assert "showThinkingSummaries" in get_checks("claude-code")["claude-code reasoning"]["remedy"]
    settings = open_settings(load_host("claude-code")().hooks_file)
    settings.set_value(("showThinkingSummaries",), True)
    settings.save()
    assert "showThinkingSummaries" not in str(get_checks("claude-code"))


def test_doctor_fails_until_codex_trusts_current_hooks(sqlite_db):
    assert any("/hooks" in step for step in run_cli_json("install", "codex")["instructions"])
    assert "untrusted" in get_checks("codex", expect=2)["codex"]["detail"]
    host = load_host("codex")()
    settings = open_settings(host.servers_file)
    for event in host.hook_events:
        label = re.sub(r"\B(?=[A-Z])", "_", event).lower()
        key = f"{host.hooks_file}:{label}:0:0"
        settings.set_value(("hooks", "state", key, "trusted_hash"), "sha256:00")
    settings.set_value(("model_reasoning_summary",), "auto")
    settings.save()
    run_cli("install", "codex")
    assert [check["status"] for check in get_checks("codex").values()] == ["ok"]
    install_host(host, sqlite_db)
    assert Installation(host).list_untrusted_events() == list(host.hook_events)


@pytest.mark.parametrize("name", ["claude-code", "codex", "gemini", "copilot"])
def test_doctor_fails_when_setting_disables_hooks(name, sqlite_db):
    install_host(host := load_host(name)(), sqlite_db)
    keys, value = host.disabling_settings[0]
    settings = open_settings(host.locate_options())
    settings.set_value(keys, value)
    settings.save()
    assert ".".join(keys) in get_checks(name, expect=2)[name]["remedy"]


@pytest.mark.parametrize("name", ["copilot", "vscode"])
def test_failed_hook_does_not_make_copilot_deny_call(name, sqlite_db):
    install_host(host := load_host(name)(), sqlite_db)
    hooks = json.loads(host.hooks_file.read_text())["hooks"]
    for event, expected_status in [("preToolUse", 0), ("postToolUse", 1)]:
        command = hooks[event][0]["command"]
        process = subprocess.run(command, shell=True, input=b"not JSON", capture_output=True)
        assert process.returncode == expected_status


def test_failed_claude_code_hook_does_not_make_copilot_deny_call(sqlite_db):
    install_host(host := load_host("claude-code")(), sqlite_db)
    (hook,) = json.loads(host.hooks_file.read_text())["hooks"]["PreToolUse"][0]["hooks"]
    process = subprocess.run(hook["command"], shell=True, input=b"not JSON", capture_output=True)
    assert process.returncode == 0
