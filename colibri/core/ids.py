"""Record ids: version 7 UUIDs that embed their event's `seq`, so lookup needs no index.

The 48 time bits are followed by 40 bits of `seq` (the RFC 9562 section 6.2 counter) and 34 random
bits.
"""

import os
import re

_GENERATED_ID_PATTERN = re.compile(
    r"[0-9a-f]{8}-[0-9a-f]{4}-7([0-9a-f]{3})-[89ab]([0-9a-f]{3})-([0-9a-f]{4})"
)
_VARIANT_DIGITS = dict(zip("0123456789abcdef", "89ab" * 4, strict=True))

UUID_PREFIX_PATTERN = r"[0-9a-f]{6}[0-9a-f-]{0,29}"
"""An abbreviation of a session's UUID."""


def format_time_prefix(unix_ms: int) -> str:
    digits = f"{unix_ms:012x}"
    return f"{digits[:8]}-{digits[8:]}-7"


def make_id(prefix: str, seq: int, random_suffix: str) -> str:
    """Build an id from a `format_time_prefix` result, `seq` and nine random hex digits."""
    counter = f"{seq:010x}"
    variant = _VARIANT_DIGITS[random_suffix[0]]
    return f"{prefix}{counter[:3]}-{variant}{counter[3:6]}-{counter[6:]}{random_suffix[1:]}"


def generate_random_suffixes(id_count: int) -> str:
    """Return ten random hex digits for each of `id_count` ids."""
    return os.urandom(5 * id_count).hex()


def parse_seq_from_id(id: str) -> int | None:
    """Return the `seq` embedded in `id`, or None if `id` is not in the generated format."""
    match = _GENERATED_ID_PATTERN.match(id)
    return int("".join(match.groups()), 16) if match else None
