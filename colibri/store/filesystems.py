"""Detect network and shared file systems, where SQLite's locks and shared memory do not work.

A process that accesses a database through such a mount does not lock out a process outside that
mount, so each overwrites the other's commits.
"""

import os
import struct
import sys
from pathlib import Path

from colibri.store.files import log_suppressed

_VIRTUAL_MACHINE_TYPES = ("9p", "virtiofs")
_SHARED_TYPES = (
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "coda"),
    *("ceph", "lustre", "gpfs", "beegfs", "pvfs2", "gfs2", "ocfs2"),
    *("AppleVirtIOFS", "drvfs", "fakeowner", "prl_fs", "vboxsf", "vmhgfs"),
    *_VIRTUAL_MACHINE_TYPES,
)
_LOCAL_FUSE_SUBTYPES = ("fuse-overlayfs", "ntfs-3g", "zfs", "gocryptfs", "encfs", "cryfs")
"""FUSE file systems that are the only path to their files. `fuseblk` is not a FUSE subtype."""
_MACOS_MNT_LOCAL = 0x1000
_MACOS_STATFS_BYTES = 2168


def find_shared_filesystem(path: Path) -> str | None:
    """Return the type of the file system of the real `path` if it is shared, otherwise None.

    `path` need not exist.
    """
    if sys.platform == "win32":
        return "UNC path" if is_unc_path(str(path)) else None  # a mapped drive resolves to one
    existing = next(filter(os.path.exists, (path, *path.parents)))
    with log_suppressed(f"identify the file system of {path}", OSError):
        if sys.platform == "darwin":
            return parse_statfs(_call_statfs(existing))
        device = existing.stat().st_dev
        table = os.fsdecode(Path("/proc/self/mountinfo").read_bytes())
        return parse_mountinfo(table, f"{os.major(device)}:{os.minor(device)}")
    return None


def parse_mountinfo(table: str, device: str) -> str | None:
    """Return the type of `device` (`major:minor`) in Linux's mount `table` if it is shared."""
    for line in table.split("\n"):
        mount, _, filesystem = line.partition(" - ")
        if (fields := mount.split(" "))[2:3] != [device]:
            continue
        name = filesystem.partition(" ")[0]
        if name in _VIRTUAL_MACHINE_TYPES and fields[4] == "/":
            return None  # the private root of a sandbox, such as gVisor or Kata
        family, _, subtype = name.partition(".")
        is_shared_fuse = family == "fuse" and subtype not in _LOCAL_FUSE_SUBTYPES
        return name if is_shared_fuse or name in _SHARED_TYPES else None
    return None


def parse_statfs(data: bytes) -> str | None:
    """Return `f_fstypename` of macOS's `struct statfs` if the file system is shared."""
    flags, padded_name = struct.unpack_from("64xI4x16s", data)
    name: str = padded_name.partition(b"\0")[0].decode()
    return name if name in _SHARED_TYPES or not flags & _MACOS_MNT_LOCAL else None


def _call_statfs(path: Path) -> bytes:
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    statfs = getattr(libc, "statfs$INODE64", libc.statfs)  # Intel has two layouts
    buffer = ctypes.create_string_buffer(_MACOS_STATFS_BYTES)
    if statfs(os.fsencode(path), buffer):
        raise OSError(ctypes.get_errno(), "statfs failed")
    return buffer.raw


def is_unc_path(path: str) -> bool:
    if path.startswith(("\\\\?\\", "\\\\.\\")):
        return path[4:8].upper() == "UNC\\"
    return path.startswith("\\\\")
