"""The tokenizer of the search index.

Text is tokenized here, not by the database, so that every backend and the scan of unindexed
records agree. A change to these rules requires a migration that clears the index.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from hashlib import blake2b
from typing import Any

from colibri.core.entries import Action, Entry, Record
from colibri.core.formatting import strip_color_codes
from colibri.core.sanitize import decode_salted_fields
from colibri.store.search import UNREAD

SEARCH_CURSOR = "search"
PURGED_CURSOR = "search erasures"
"""The cursor below which every erasure has been removed from the index."""
FIELDS = ("kind", "task_id", "session_id", "type", "tool")
PROMINENCE = (2.5, 5.0)
"""The weights at which a word is indexed again, at level 1 and at level 2."""

_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Myanmar, Khmer
    "\u3005-\u3007\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"  # Han, kana
    "\uac00-\ud7a3"  # Hangul, whose words carry their particles
    "\u2600-\u27bf\U0001f000-\U0001faff"  # emoji
)
LETTER = f"[^\\W_{_UNSPACED}]"
"""A pattern for one character of a word, in a script that puts spaces between words."""
_MAX_WORD_CHARS = 40
_AVERAGE_DOCUMENT_CHARS = 360
_find_words = re.compile(f"{LETTER}+").findall
_find_characters = re.compile(f"[{_UNSPACED}]").findall
_find_bigrams = re.compile(f"(?=([{_UNSPACED}]{{2}}))").findall
_ACCENTS = re.compile("[\u0300-\u036f\ufe00-\ufe0f]+")
_ASCII_SEPARATORS = bytes(code if chr(code).isalnum() else 32 for code in range(256))
_JSON_LITERALS = {"None": "null", "True": "true", "False": "false"}


def fold_text(text: str) -> str:
    """Normalize the case, accents, character width and quotation marks of `text`."""
    if text.isascii():
        return text.lower()
    stripped = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    for curly, straight in ("\u2018'", "\u2019'", '\u201c"', '\u201d"'):
        stripped = stripped.replace(curly, straight)
    return unicodedata.normalize("NFC", stripped)


def split_words(folded: str) -> list[str]:
    """Split `folded` into words; in scripts without spaces, into characters and bigrams."""
    if folded.isascii():
        words = folded.encode().translate(_ASCII_SEPARATORS).decode().split()
    else:
        words = _find_words(folded) + _find_characters(folded) + _find_bigrams(folded)
    if words and max(map(len, words)) > _MAX_WORD_CHARS:
        return [word[:_MAX_WORD_CHARS] for word in words]
    return words


def compute_length_norm(folded: str) -> float:
    """Return BM25's length normalization. A word's weight is its count divided by this.

    It uses no corpus statistics, so a record's rank is stable between two pages.
    """
    return 0.25 + 0.75 * len(folded) / _AVERAGE_DOCUMENT_CHARS


def make_level_token(word: str, level: int) -> str:
    return f"{word}·{level}" if level else word


@lru_cache(maxsize=4096)
def make_field_token(field: str, value: str) -> str:
    return "·" + blake2b(f"{field} {value}".encode(), digest_size=6).hexdigest()


def make_agent_token(agent_id: str) -> str:
    """Return the token that `NAME` shares with `NAME/anything`."""
    return make_field_token("agent_id", agent_id.partition("/")[0])


def get_record_tokens(entry: Record, text: str | None) -> list[str]:
    """Return the distinct tokens of `entry`. `text` is None if its content is unreadable."""
    tokens = [make_field_token(f, value) for f in FIELDS if (value := getattr(entry, f, None))]
    tokens.append(make_agent_token(entry.agent_id))
    if text is None:
        return [*tokens, UNREAD]
    folded = fold_text(text)
    counts, length_norm = Counter(split_words(folded)), compute_length_norm(folded)
    words = [*counts]
    tokens += words
    for level, weight in enumerate(PROMINENCE, 1):
        min_count = weight * length_norm
        words = [word for word in words if counts[word] >= min_count]
        tokens += [make_level_token(word, level) for word in words]
    return tokens


def extract_searchable_text(entry: Entry, body: bytes) -> str:
    """Return a thought's content, or an action's tool, input and output without JSON escapes.

    Color codes are removed, so that they do not join the words around them.
    """
    if type(entry) is not Action:
        return strip_color_codes(body.decode(errors="replace"))
    fields = decode_salted_fields(body)
    values = _flatten_json([fields.get("input"), fields.get("output")])
    return strip_color_codes("\n".join([entry.tool, *values]))


def _flatten_json(value: Any) -> Iterator[str]:
    pending = [("", value)]
    while pending:
        label, value = pending.pop()
        if isinstance(value, dict | list):
            if label:
                yield label
            if isinstance(value, dict):
                pending += [(f"{key}: ", item) for key, item in reversed(value.items())]
            else:
                pending += [("", item) for item in reversed(value)]
        elif label or value is not None:
            yield label + (
                value if isinstance(value, str) else _JSON_LITERALS.get(repr(value), repr(value))
            )
