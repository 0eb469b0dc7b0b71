"""The behaviour of macOS and Windows, simulated."""

import errno
import os
from contextlib import closing
from pathlib import PureWindowsPath
from types import SimpleNamespace

import pytest

from colibri.store import files
from colibri.store.sqlite.driver import format_file_uri, sqlite3


def simulate_macos(monkeypatch, fullfsync_errno):
    def fail_fcntl(descriptor, command):
        raise OSError(fullfsync_errno, os.strerror(fullfsync_errno))

    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="darwin"))
    fcntl = SimpleNamespace(F_FULLFSYNC=51, fcntl=fail_fcntl)
    monkeypatch.setattr(files, "fcntl", fcntl, raising=False)


def test_fsync_replaces_an_unsupported_fullfsync(tmp_path, monkeypatch):
    simulate_macos(monkeypatch, errno.ENOTSUP)
    monkeypatch.setattr(os, "fsync", (synced := []).append)
    (tmp_path / "file").touch()
    files.sync_path(tmp_path / "file")
    assert len(synced) == 1


def test_failed_fullfsync_is_an_error(tmp_path, monkeypatch):
    simulate_macos(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        files.write_atomically(tmp_path / "file", [b"data"])


def test_replacement_waits_for_a_reader_on_windows(tmp_path, monkeypatch):
    errors, replace = [PermissionError(errno.EACCES, "Access is denied")] * 3, os.replace

    def replace_unless_open(source, target):
        if errors:
            raise errors.pop()
        replace(source, target)

    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(os, "replace", replace_unless_open)
    files.write_atomically(tmp_path / "checkpoint", [b"new"])
    assert (tmp_path / "checkpoint").read_bytes() == b"new"


def test_windows_uris_have_an_empty_authority():
    assert format_file_uri(PureWindowsPath(r"\\host\share\a.db")) == "file:////host/share/a.db"
    assert format_file_uri(PureWindowsPath(r"C:\my logs\a.db")) == "file:///C:/my%20logs/a.db"


def test_uri_opens_a_path_with_reserved_characters(tmp_path):
    path = tmp_path / "50%41 #1 é&mode=ro.db"
    with closing(sqlite3.connect(f"{format_file_uri(path)}?mode=rwc", uri=True)) as conn:
        conn.execute("CREATE TABLE t (a)")
    assert list(tmp_path.iterdir()) == [path]
