import struct
import subprocess

import pytest

import colibri
from colibri.store import filesystems
from tests.support.hooks import make_payload, read_sessions_and_actions, run_hook
from tests.support.mounts import mount_shared
from tests.support.processes import COLIBRI, run_cli, run_cli_json
from tests.support.stores import make_store, record_thought, verify_store
from tests.support.waiting import wait_until


@pytest.fixture
def paths(tmp_path):
    """The path of one store on the local disk, and its path through a FUSE mount."""
    (local := tmp_path / "local").mkdir()
    with mount_shared(local, tmp_path / "shared") as shared:
        yield local / "trail.db", shared / "trail.db"


async def test_writing_through_a_shared_mount_is_refused(paths):
    local, shared = paths
    with pytest.raises(colibri.StorageError, match=r"shared file system \(fuse.*COLIBRI_DB"):
        await make_store(shared, 1)
    assert not local.exists()
    await make_store(local, 1)
    with pytest.raises(colibri.StorageError, match="shared file system"):
        await make_store(shared, 1)


async def test_hook_spools_for_the_local_writer_and_doctor_names_the_cause(paths):
    local, shared = paths
    await make_store(local, 1)
    run_hook(shared, make_payload("UserPromptSubmit", prompt="from the container"))
    checks = run_cli_json("doctor", "--db", shared, expect=2)["checks"]
    assert checks[0]["status"] == "problem"
    assert "shared file system" in checks[0]["detail"]
    run_hook(local, make_payload("UserPromptSubmit", prompt="from the host"))
    prompts = [action["input"]["prompt"] for action in read_sessions_and_actions(local)[0]]
    assert prompts == ["from the container", "from the host"]


async def test_reading_through_a_shared_mount_loses_no_commit(paths):
    local, shared = paths
    async with colibri.open_log(local) as log:
        await record_thought(log)
        await log.checkpoint()
        for _ in range(2):
            # A read that overlaps a commit, or sees cached attributes, asks to be repeated.
            wait_until(lambda: subprocess.run([COLIBRI, "log", "--db", shared]).returncode == 0)
            await record_thought(log)
            await log.runtime.writer.save_projections()
            await log.checkpoint()
    assert (await verify_store(local)).record_count == 3


async def test_closed_store_is_verified_and_exported_through_a_shared_mount(paths, tmp_path):
    local, shared = paths
    await make_store(local, 2)
    assert (await verify_store(shared)).valid
    run_cli("export", "--db", shared, "-o", tmp_path / "all.jsonl")


async def test_backup_to_a_shared_mount_works(paths, log):
    await record_thought(log)
    await log.backup(paths[1].with_name("backup"))
    assert (await verify_store(paths[0].with_name("backup") / "trail.db")).valid


async def test_postgres_backup_to_a_shared_mount_works(paths, postgres_db):
    async with colibri.open_log(postgres_db) as log:
        await record_thought(log)
        await log.backup(paths[1].with_name("backup"))
    (copy,) = paths[0].with_name("backup").glob("*.db")
    assert (await verify_store(copy)).valid


def parse_mount(type, mount_point="/data"):
    table = (
        "21 1 0:5 / /proc rw - proc proc rw\n"
        f"22 1 0:52 / {mount_point} rw,relatime shared:1 master:2 - {type} server:/a\\040b rw\n"
    )
    return filesystems.parse_mountinfo(table, "0:52")


@pytest.mark.parametrize(
    "type",
    [
        "nfs",
        "nfs4",
        "cifs",
        "smb3",
        "9p",
        "virtiofs",
        "fakeowner",
        "vboxsf",
        "ceph",
        "fuse",
        "fuse.sshfs",
    ],
)
def test_shared_linux_types_are_detected(type):
    assert parse_mount(type) == type


@pytest.mark.parametrize(
    "type",
    ["ext4", "xfs", "btrfs", "zfs", "overlay", "tmpfs", "ntfs3", "fuseblk", "fuse.fuse-overlayfs"],
)
def test_local_linux_types_are_accepted(type):
    assert parse_mount(type) is None


def test_root_of_a_sandbox_is_not_shared():
    assert parse_mount("9p", "/") is None
    assert parse_mount("nfs", "/") == "nfs"


@pytest.mark.parametrize(
    ("type", "flags", "is_shared"),
    [
        ("apfs", 0x1000, False),
        ("smbfs", 0, True),
        ("nfs", 0, True),
        ("AppleVirtIOFS", 0x1000, True),
    ],
)
def test_macos_statfs_is_classified(type, flags, is_shared):
    data = struct.pack("64xI4x16s", flags, type.encode())
    assert filesystems.parse_statfs(data) == (type if is_shared else None)


@pytest.mark.parametrize(
    ("path", "is_shared"),
    [
        (r"C:\Users\a\trail.db", False),
        (r"\\?\C:\trail.db", False),
        (r"\\?\Volume{0a}\trail.db", False),
        (r"\\server\share\trail.db", True),
        (r"\\?\UNC\server\share\trail.db", True),
        (r"\\wsl.localhost\Debian\trail.db", True),
    ],
)
def test_windows_paths_are_classified(path, is_shared):
    assert filesystems.is_unc_path(path) == is_shared
