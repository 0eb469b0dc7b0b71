"""The stored encoding of large content: a compressed row, and chunks that records can share.

Salted content never repeats as a whole, so each large string in it is split into chunks at
boundaries that depend on its text. The row holds the rest, with a placeholder for each chunk.
"""

import threading
from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import Any
from zlib import crc32

import msgspec

from colibri.core.limits import MAX_ACTION_BYTES

MIN_ENCODED_BYTES = 576
"""Content below this size is stored unencoded."""
_MIN_SHARED_CHARS = 1024
ROW_PREFIX = b"\xffCZ1"
_PLACEHOLDER = b"\xff"  # never a byte of UTF-8
_MIN_CHUNK_BYTES = 1 << 10
_MAX_CHUNK_BYTES = 6 << 10
_SEARCHED_PREFIX_BYTES = 64
_LINE_SEPARATORS = b"\\n", b"\n"
_COMPRESSION_LEVEL = 3
_MAX_CONTENT_BYTES = 2 * MAX_ACTION_BYTES

_thread_state = (
    threading.local()
)  # a compressor is not thread-safe, and costs a small record's time to make


class PreparedContent(bytes):
    """Content with its hash and encoding. It can be passed wherever its bytes are expected."""

    content_hash: str
    row: bytes
    chunks: list[bytes]


def prepare_content(body: bytes, fields: dict[str, Any] | None = None) -> bytes:
    """Hash, split and compress `body`, before `ContentStore.put` runs under the write lock.

    This is pure and thread-safe. Small or already prepared content is returned unchanged. `fields`,
    the object that `body` encodes, only saves decoding it.
    """
    if len(body) < MIN_ENCODED_BYTES or type(body) is PreparedContent or _PLACEHOLDER in body:
        return body
    if not (compress := getattr(_thread_state, "compress", None)):
        from zstandard import ZstdCompressor

        compress = _thread_state.compress = ZstdCompressor(level=_COMPRESSION_LEVEL).compress
    prepared, fragments, offset = PreparedContent(body), [], 0
    prepared.chunks = []
    for start, end in _find_large_strings(body, fields):
        for chunk in _split_chunks(body, start, end):
            fragments.append(body[offset:start])
            prepared.chunks.append(compress(chunk))
            offset = end
    prepared.row = ROW_PREFIX + compress(_PLACEHOLDER.join([*fragments, body[offset:]]))
    prepared.content_hash = sha256(body).hexdigest()
    return prepared


def get_content_hash(body: bytes) -> str:
    return body.content_hash if type(body) is PreparedContent else sha256(body).hexdigest()


def _find_large_strings(body: bytes, fields: dict[str, Any] | None) -> Iterator[tuple[int, int]]:
    """Yield the byte range of each large JSON string, or all of `body` if not a JSON object."""
    try:
        pending: list[Any] = [fields or msgspec.json.decode(body, type=dict)]
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        if len(body) >= _MIN_SHARED_CHARS:
            yield 0, len(body)
        return
    offset = 0
    while pending:
        value = pending.pop()
        if type(value) is dict:
            pending += reversed(value.values())
        elif type(value) is list:
            pending += reversed(value)
        elif type(value) is str and len(value) >= _MIN_SHARED_CHARS:
            text = msgspec.json.encode(value)
            start = body.find(text[:_SEARCHED_PREFIX_BYTES], offset)
            if not body.startswith(text, start) and (start := body.find(text, offset)) < 0:
                return  # written by another encoder
            offset = start + len(text)
            yield start + 1, offset - 1


def _split_chunks(body: bytes, start: int, end: int) -> Iterator[bytes]:
    """Split `body[start:end]` so that an edit changes only the chunks near it."""
    while end - start > _MAX_CHUNK_BYTES:
        window = body[start + _MIN_CHUNK_BYTES : start + _MAX_CHUNK_BYTES]
        boundary = start + _MIN_CHUNK_BYTES + _find_boundary(window)
        yield body[start:boundary]
        start = boundary
    yield body[start:end]


def _find_boundary(window: bytes) -> int:
    """Return the offset of the whole line with the highest checksum, or the end of `window`."""
    for separator in _LINE_SEPARATORS:
        if lines := window.split(separator)[1:-1]:
            return window.find(separator + max(lines, key=crc32) + separator)
    return len(window)


def decode_content(row: bytes, chunks: Sequence[bytes]) -> bytes | None:
    """Return the content of an encoded `row` and its `chunks`, or None if they are corrupt."""
    from zstandard import ZstdDecompressor, ZstdError, frame_content_size

    frames = [row[len(ROW_PREFIX) :], *chunks]
    decompress = ZstdDecompressor().decompress
    try:
        sizes = [*map(frame_content_size, frames)]
        if min(sizes) <= 0 or sum(sizes) > _MAX_CONTENT_BYTES:
            return None
        remainder, *texts = (decompress(frame, allow_extra_data=False) for frame in frames)
    except ZstdError:
        return None
    if remainder.count(_PLACEHOLDER) != len(texts):
        return None
    pairs = zip(remainder.split(_PLACEHOLDER), [*texts, b""], strict=True)
    return b"".join(part for pair in pairs for part in pair)
