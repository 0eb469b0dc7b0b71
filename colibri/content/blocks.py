"""Blocks: gzip members of JSON Lines, one record per line. An archive concatenates them."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from colibri.core.limits import MAX_ACTION_BYTES

WINDOW_EVENTS = 4096
"""A block or archive file stays within one window: an aligned range of this many events."""
MAX_BLOCK_BYTES = 64 << 10
"""The maximum content size of a block with more than one record."""
MAX_BLOCK_TEXT_BYTES = 7 * MAX_ACTION_BYTES
"""An upper bound on a block's JSON text, even if every content byte is escaped."""
_GZIP_WBITS = 31
_COMPRESSION_LEVEL = 5


class BlockLine(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    seq: int
    id: str | None = None
    """Set only in archives, so that they can be read without the log."""
    content: str


class Block(NamedTuple):
    seqs: Sequence[int]
    size: int
    data: bytes


_encode_lines = msgspec.json.Encoder().encode_lines
_decode_lines = msgspec.json.Decoder(BlockLine).decode_lines


def get_window(seq: int) -> range:
    start = seq - seq % WINDOW_EVENTS
    return range(start, start + WINDOW_EVENTS)


def pack_blocks(lines: Iterable[BlockLine]) -> Iterator[Block]:
    """Compress `lines`, which must be in one window and in ascending order, into blocks."""
    batch: list[BlockLine] = []
    size = 0
    for line in lines:
        line_bytes = len(line.content) if line.content.isascii() else len(line.content.encode())
        if batch and size + line_bytes > MAX_BLOCK_BYTES:
            yield _compress_block(batch, size)
            batch, size = [], 0
        batch.append(line)
        size += line_bytes
    if batch:
        yield _compress_block(batch, size)


def _compress_block(lines: list[BlockLine], size: int) -> Block:
    data = zlib.compress(_encode_lines(lines), _COMPRESSION_LEVEL, _GZIP_WBITS)
    return Block([line.seq for line in lines], size, data)


def unpack_block(data: bytes, seqs: Sequence[int]) -> list[BlockLine] | None:
    """Return the lines in `data`, or None unless it holds exactly the records `seqs`."""
    stream = zlib.decompressobj(_GZIP_WBITS)
    try:
        text = stream.decompress(data, MAX_BLOCK_TEXT_BYTES)
    except zlib.error:
        return None
    lines = parse_lines(text) if stream.eof and not stream.unused_data else None
    return lines if lines and [line.seq for line in lines] == list(seqs) else None


def parse_lines(text: bytes) -> list[BlockLine] | None:
    """Return None unless `text` is in canonical encoding: parsers differ on duplicate keys."""
    try:
        lines = _decode_lines(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    return lines if _encode_lines(lines) == text else None
