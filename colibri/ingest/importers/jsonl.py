"""Import thoughts from JSON Lines.

The entire file is validated before the first write. Each record's idempotency key is the file's
hash plus the record's index, so a rerun adds only missing records. If a previously imported file
is a prefix of this one, that prefix keeps its keys.
"""

from collections.abc import Generator, Iterator
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import msgspec

from colibri.append.batch import WriteBatch
from colibri.append.thoughts import AppendThought, NewThought
from colibri.bundles.report import Imported
from colibri.core.entries import Thought
from colibri.core.errors import Conflict, InvalidParams
from colibri.core.findings import Progress
from colibri.ingest.importers.batches import commit_batches, list_import_hashes
from colibri.projections.reader import LogReader
from colibri.store.user_files import get_size_bytes, read_lines


class _Line(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    type: str
    task_id: str
    agent_id: str
    content: str


SOURCE = "jsonl"
_FIELDS = _Line.__struct_fields__
_MAX_IGNORED_FIELDS = 20
_decode_line = msgspec.json.Decoder(_Line).decode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_string = msgspec.json.Decoder(str).decode
_encode_json = msgspec.json.Encoder().encode


class JsonlScan:
    """A validation pass over every line of `file`. It requires no store."""

    def __init__(self, file: Path, mask: bool = True) -> None:
        self._mask = mask
        self.file, self.count, self.digest = file, 0, sha256()
        self.ignored_fields: set[str] = set()
        self.prefixes: list[tuple[int, str]] = []
        """The record count and hash of each previously imported prefix, then of the whole file."""
        self.batch_digests: list[bytes] = []
        """The digest at the end of each batch."""

    def validate_file(self, imported_hashes: set[str]) -> Iterator[Progress]:
        total = get_size_bytes(self.file)
        for requests, read_bytes in self.read_batches():
            for request in requests:
                self.digest.update(_encode_json(request.thought))
                self.count += 1
                if imported_hashes and (prefix_hash := self.digest.hexdigest()) in imported_hashes:
                    self.prefixes.append((self.count, prefix_hash))
            self.batch_digests.append(self.digest.digest())
            yield Progress(done=read_bytes // 2, total=total)
        if not self.count:
            raise InvalidParams(f"{self.file} has no records.")
        self.prefixes.append((self.count, self.digest.hexdigest()))

    def read_batches(self) -> Generator[tuple[list[AppendThought], int], None, None]:
        for lines, read_bytes in read_lines(self.file):
            yield [self._parse_line(line_number, data) for line_number, data in lines], read_bytes

    def _parse_line(self, line_number: int, data: bytes) -> AppendThought:
        try:
            try:
                line = _decode_line(data)
            except msgspec.ValidationError:
                line = self._parse_irregular_line(data)
            thought = NewThought(line.type.lower(), line.task_id, line.agent_id, line.content)
            return AppendThought(thought, mask=self._mask)
        except KeyError as error:
            reason = f"The record has no {error.args[0]}; a thought requires {', '.join(_FIELDS)}."
        except InvalidParams as error:
            reason = str(error)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            reason = f"The line is not one JSON object in UTF-8 ({error})."
        raise InvalidParams(f"{self.file}, line {line_number}: {reason}")

    def _parse_irregular_line(self, data: bytes) -> _Line:
        """Parse a line with unknown or invalid fields, without decoding the unknown values."""
        fields = _decode_fields(data)
        if len(self.ignored_fields) < _MAX_IGNORED_FIELDS:
            self.ignored_fields.update(fields.keys() - _FIELDS)
        return _Line(*(_parse_string_field(name, fields[name]) for name in _FIELDS))


def _parse_string_field(name: str, value: msgspec.Raw) -> str:
    try:
        return _decode_string(value)
    except msgspec.ValidationError as error:
        raise InvalidParams(f"{name} must be a string ({error}).") from None


class _ThoughtBatch:
    def __init__(self, requests: list[AppendThought], keys: list[str]) -> None:
        self._requests, self._keys, self.count = requests, keys, len(requests)
        self.task_ids = {request.thought.task_id for request in requests}

    def stage_events(self, batch: WriteBatch) -> int:
        # Records are committed in order, so those already in the log form a prefix.
        offset = self.count if batch.find_by_idempotency_hash(self._keys[-1]) else 0
        while offset < self.count and batch.find_by_idempotency_hash(self._keys[offset]):
            offset += 1
        for request, key in zip(self._requests[offset:], self._keys[offset:], strict=True):
            request.stage_events(batch)
            entry = batch.entries[-1]
            assert type(entry) is Thought
            entry.idempotency_hash, entry.imported_at = key, batch.timestamp
        return self.count - offset


def import_thoughts(reader: LogReader, file: Path, mask: bool) -> Iterator[Progress | Imported]:
    # Without the lock, concurrent imports of a growing file would both add the shared prefix.
    with reader.conn.lock_job("import"):
        with reader.snapshot():
            imported_hashes = list_import_hashes(reader, SOURCE)
        scan = JsonlScan(file, mask)
        yield from scan.validate_file(imported_hashes)
        ignored_fields = sorted(scan.ignored_fields)[:_MAX_IGNORED_FIELDS]
        result = Imported(
            source=SOURCE, imported_count=0, skipped_count=0, ignored_fields=ignored_fields
        )
        yield from commit_batches(
            reader, _read_validated_batches(scan), result, scan.prefixes[-1][1], scan.count
        )
    yield result


def _read_validated_batches(scan: JsonlScan) -> Iterator[_ThoughtBatch]:
    """Yield only the records that `scan` hashed. Lines appended since then require another run."""
    digest, offset, prefixes = sha256(), 0, scan.prefixes[::-1]
    with closing(scan.read_batches()) as batches:
        for expected_digest in scan.batch_digests:
            requests = next(batches, ([], 0))[0][: scan.count - offset]
            digest.update(b"".join([_encode_json(request.thought) for request in requests]))
            if digest.digest() != expected_digest:
                raise Conflict(
                    f"{scan.file} changed during the import, and only its first {offset:,} records "
                    "are in the log; restore its content and import it again."
                )
            while requests:
                while prefixes[-1][0] <= offset:
                    prefixes.pop()
                end, prefix_hash = prefixes[-1]
                prefix_requests, requests = requests[: end - offset], requests[end - offset :]
                # Ascending keys keep the idempotency index append-only.
                keys = [
                    f"{prefix_hash[:52]}{index:012x}"
                    for index in range(offset, offset + len(prefix_requests))
                ]
                offset += len(prefix_requests)
                yield _ThoughtBatch(prefix_requests, keys)
