"""A directory tree rebuilt from traced system calls, which knows what has not been synced."""

import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

TRACED_CALLS = (
    "?open,openat,write,writev,pwrite64,ftruncate,fsync,fdatasync,?rename,?renameat,renameat2,"
    "?unlink,unlinkat,?mkdir,mkdirat"
)
_CALL_PATTERN = re.compile(r"\d+ +(\w+)\((.*)\) += ")
_STRING_PATTERN = re.compile(r'(AT_FDCWD)?["<]((?:\\x[0-9a-f]{2})*)[">]')
_SECTOR_BYTES = 4096


class Call(NamedTuple):
    name: str
    strings: list[bytes]
    """The paths and data among its arguments."""
    arguments: str
    """The other arguments."""


def parse_trace(trace: Path) -> Iterator[Call]:
    """Parse the output of `strace -f -y -xx --successful-only`."""
    for match in filter(None, map(_CALL_PATTERN.match, trace.read_text().splitlines())):
        texts = [text for is_cwd, text in _STRING_PATTERN.findall(match[2]) if not is_cwd]
        strings = [bytes.fromhex(text.replace("\\x", "")) for text in texts]
        yield Call(match[1], strings, _STRING_PATTERN.sub("", match[2]))


class File:
    def __init__(self, data: bytes = b"") -> None:
        self.synced, self.size = data, len(data)
        self.pending: list[tuple[int, bytes | None]] = []
        """(offset, data) for a write, and (size, None) for a truncation."""

    def write_data(self, offset: int, data: bytes) -> None:
        self.size = max(self.size, offset + len(data))
        while data:  # a write can be torn between sectors
            length = _SECTOR_BYTES - offset % _SECTOR_BYTES
            self.pending.append((offset, data[:length]))
            offset, data = offset + length, data[length:]

    def truncate_data(self, size: int) -> None:
        self.size = size
        self.pending.append((size, None))

    def apply_changes(self, changes: list[tuple[int, bytes | None]]) -> bytes:
        result = bytearray(self.synced)
        for offset, data in changes:
            result += bytes(max(offset - len(result), 0))
            result[offset : None if data is None else offset + len(data)] = data or b""
        return bytes(result)

    def sync_changes(self) -> None:
        self.synced, self.pending = self.apply_changes(self.pending), []

    def write_survivors(self, path: Path, rng: random.Random, probability: float) -> None:
        """Create `path`, keeping each unsynced change with `probability`."""
        path.write_bytes(
            self.apply_changes([c for c in self.pending if rng.random() < probability])
        )


class Directory:
    def __init__(self, path: Path | None = None) -> None:
        self.synced: dict[str, Directory | File] = {
            child.name: Directory(child) if child.is_dir() else File(child.read_bytes())
            for child in (path.iterdir() if path else ())
        }
        self.entries = dict(self.synced)
        self.pending: list[dict[str, Directory | File | None]] = []
        """Each item is one atomic change, in which None removes a name."""

    def change_entries(self, change: dict[str, "Directory | File | None"]) -> None:
        self.entries = {name: node for name, node in (self.entries | change).items() if node}
        self.pending.append(change)

    def sync_changes(self) -> None:
        self.synced, self.pending = dict(self.entries), []

    def write_survivors(self, path: Path, rng: random.Random, probability: float) -> None:
        """Create `path`, keeping each unsynced change with `probability`."""
        entries: dict[str, Directory | File | None] = {**self.synced}
        for change in self.pending:
            entries |= change if rng.random() < probability else {}
        path.mkdir()
        for name, node in entries.items():
            if node and not name.endswith("-shm"):  # memory-mapped, so its writes are not traced
                node.write_survivors(path / name, rng, probability)


class DiskModel:
    def __init__(self, path: Path) -> None:
        """Start from the files in `path`, which are taken as synced."""
        self.root, self._path = Directory(path), path

    def _find_node(self, path: Path) -> Directory | File | None:
        if path == self._path:
            return self.root
        parent = self._find_node(path.parent) if self._path in path.parents else None
        return parent.entries.get(path.name) if isinstance(parent, Directory) else None

    def apply_call(self, call: Call) -> None:
        path = Path(call.strings[0].decode(errors="replace") if call.strings else "")
        node, parent = self._find_node(path), self._find_node(path.parent)
        last_argument = call.arguments.rpartition(", ")[2]
        if call.name in ("fsync", "fdatasync"):
            if node:
                node.sync_changes()
        elif not isinstance(parent, Directory):
            return
        elif call.name.startswith("mkdir"):
            parent.change_entries({path.name: Directory()})
        elif call.name.startswith("unlink"):
            parent.change_entries({path.name: None})
        elif call.name.startswith("rename"):
            target = Path(call.strings[1].decode())
            assert target.parent == path.parent, "a rename between directories is not modelled"
            parent.change_entries({path.name: None, target.name: node})
        elif call.name.startswith("open"):
            if node is None and "O_CREAT" in call.arguments:
                parent.change_entries({path.name: File()})
            elif isinstance(node, File) and "O_TRUNC" in call.arguments:
                node.truncate_data(0)
        elif isinstance(node, File):
            if call.name == "ftruncate":
                node.truncate_data(int(last_argument))
            else:  # Colibri's own files are written sequentially
                offset = int(last_argument) if call.name == "pwrite64" else node.size
                node.write_data(offset, b"".join(call.strings[1:]))
