"""Small zone bounds, and helpers that inspect a store's files directly."""

import subprocess
import sys
from contextlib import contextmanager

import colibri
from colibri.content import tables
from colibri.store.location import locate_store
from tests.support.processes import start_script

SMALL = colibri.ZoneBounds(hot=3, warm=8)

# Another process reads the files, since closing one here would drop this process's locks on it.
_SEARCH_SCRIPT = """
import re, sys, zlib
from pathlib import Path
import zstandard

matches = set()
for path in filter(Path.is_file, Path(sys.argv[1]).rglob("*")):
    texts = [data := path.read_bytes()]
    for start in re.finditer(b"\\x1f\\x8b\\x08", data):  # any gzip, also one that is cut short
        stream = zlib.decompressobj(31)
        try:
            for at in range(start.start(), len(data), 256):
                texts.append(stream.decompress(data[at : at + 256]))
                if stream.eof:
                    break
        except zlib.error:
            pass
    for start in re.finditer(re.escape(zstandard.FRAME_HEADER), data):  # within one page
        try:
            frame = data[start.start() : start.start() + 4096]
            texts.append(zstandard.ZstdDecompressor().decompressobj().decompress(frame))
        except zstandard.ZstdError:
            pass
    matches.update(re.findall(sys.argv[2].encode(), b"".join(texts)))
print(*(word.decode() for word in matches))
"""


def find_byte_matches(db, pattern):
    """Return the matches of `pattern` in all files beside the store, plain or compressed."""
    command = [
        sys.executable,
        "-E",
        "-c",
        _SEARCH_SCRIPT,
        locate_store(db).archive_dir.parent,
        pattern,
    ]
    return set(subprocess.run(command, check=True, capture_output=True, text=True).stdout.split())


def disable_encoding(monkeypatch):
    """Store large content uncompressed, as format 1 did."""
    monkeypatch.setattr(tables, "MIN_ENCODED_BYTES", 2**30)


def list_archives(db):
    return sorted(locate_store(db).archive_dir.glob("*.jsonl.gz"))


async def list_all_records(log):
    """Return every thought and action, oldest first."""
    records, cursor = [], None
    while True:
        page = await log.list_records(kind="all", limit=1000, cursor=cursor)
        records += page.records
        if not (cursor := page.next_cursor):
            return records


async def get_content_states(log):
    """Return the first letter of each record's content state, oldest first."""
    return "".join(record.content_state[0] for record in await list_all_records(log))


@contextmanager
def hold_snapshot(db):
    """Hold a snapshot in another process. Yield a function that checks all content in it."""
    source = """
        import sys
        from colibri.store.location import locate_store
        from colibri.projections.reader import open_reader
        from colibri.query.integrity import check_contents
        reader = open_reader(locate_store(sys.argv[1], read_only=True))
        with reader.snapshot():
            print("reading", flush=True)
            for _ in sys.stdin:
                result = check_contents(reader, reader.read_entries(range(reader.size)))
                print(len(result.findings), result.erased_count, flush=True)
    """
    with start_script(source, db) as child:

        def count_findings_and_erased():
            print(file=child.stdin, flush=True)
            return tuple(map(int, child.stdout.readline().split()))

        assert child.stdout.readline() == "reading\n"
        yield count_findings_and_erased
