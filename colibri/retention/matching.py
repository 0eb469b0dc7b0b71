"""Find the text of `erase --matching` in content, including its encoded forms."""

import html
import json
import re
from collections.abc import Container, Iterable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple
from unicodedata import category, normalize
from urllib.parse import unquote

import msgspec

from colibri.core.entries import Entry, Thought
from colibri.core.errors import InvalidParams
from colibri.core.formatting import COLOR_CODE_PATTERN
from colibri.core.limits import MAX_THOUGHT_BYTES, encode_text
from colibri.projections.search_tokens import LETTER

_INTERNAL_FIELDS = ("salt", "by")
_NAME_FIELDS = ("task_id", "session_id", "agent_id", "tool", "call_id")
_CONTEXT_CHARS = 32
_MAX_DECODING_PASSES = 3
_CONNECTORS = frozenset(".-+@")
"""Characters that are part of a token when they are between two word characters."""
_WORD_CHARACTER = re.compile(f"{LETTER}|_")
_COLOR_CODES = re.compile(COLOR_CODE_PATTERN)
_CURSOR_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_JSON_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')
_QUERY_VALUES = re.compile(r"[?&]\w{1,64}=[^\s&]*")
_CHARACTER_REFERENCES = re.compile(r"&#?\w{1,32};")


class MatchKind(IntEnum):
    """The match type of an occurrence of the search text, from least to most exact."""

    NONE = 0
    OTHER_CASE = 1
    SUBSTRING = 2
    MATCH = 3


class Occurrence(NamedTuple):
    kind: MatchKind = MatchKind.NONE
    context: str = ""
    """The occurrence with the text around it."""


class Matcher:
    """Finds `text` as a whole token or, with `substring`, anywhere."""

    def __init__(self, text: str, ignore_case: bool = False, substring: bool = False) -> None:
        encode_text("matching", text, MAX_THOUGHT_BYTES)
        self._text = _normalize_text(text)
        if not self._text.strip():
            raise InvalidParams("matching must not be empty or only whitespace.")
        self._folded_text = self._text.casefold()
        self._ignore_case, self._substring = ignore_case, substring
        self._has_json_syntax = '"' in text or "\\" in text

    def search_content(self, entry: Entry, body: bytes) -> Occurrence:
        """Return the most exact occurrence in the content `body` of `entry`."""
        if type(entry) is Thought:
            return self.search_texts([body.decode(errors="replace")])
        return self.search_json(body)

    def is_in_names(self, entry: bytes) -> bool:
        return self.search_json(entry, _NAME_FIELDS).kind != MatchKind.NONE

    def search_json(self, body: bytes, field_names: Container[str] | None = None) -> Occurrence:
        """Search the keys and values of `body`, excluding its salt and top-level field names."""
        text = body.decode(errors="replace")
        is_verbatim = text.isascii() and not any(map(text.__contains__, "\\%&?"))
        if is_verbatim and self._folded_text not in text.lower():
            return Occurrence()
        try:
            fields = msgspec.json.decode(body, type=dict[str, Any])
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return self.search_texts([text])
        names = sorted(fields.keys() - _INTERNAL_FIELDS)
        values = [fields[name] for name in names if field_names is None or name in field_names]
        if self._has_json_syntax:  # the search text may be copied from the stored JSON
            values.append(text)
        return self.search_texts(_iterate_strings(values))

    def search_texts(self, texts: Iterable[str]) -> Occurrence:
        """Return the most exact occurrence in `texts`."""
        closest = Occurrence()
        for text in texts:
            for form in _list_decoded_forms(text):
                for occurrence in self._iterate_occurrences(form):
                    if occurrence.kind == MatchKind.MATCH:
                        return occurrence
                    if occurrence.kind > closest.kind:
                        closest = occurrence
        return closest

    def _iterate_occurrences(self, text: str) -> Iterator[Occurrence]:
        folded = text.casefold()
        if self._folded_text not in folded:
            return
        for haystack, needle, kind in (
            (text, self._text, MatchKind.MATCH),
            (
                folded,
                self._folded_text,
                MatchKind.MATCH if self._ignore_case else MatchKind.OTHER_CASE,
            ),
        ):
            original = text if len(text) == len(haystack) else haystack
            start = -1
            while (start := haystack.find(needle, start + 1)) >= 0:
                end = start + len(needle)
                before = original[max(start - _CONTEXT_CHARS, 0) : start]
                after = original[end : end + _CONTEXT_CHARS]
                context = before + original[start:end] + after
                if self._substring or _is_whole_token(before, needle, after):
                    yield Occurrence(kind, context)
                elif kind == MatchKind.MATCH:
                    yield Occurrence(MatchKind.SUBSTRING, context)


def _is_whole_token(before: str, text: str, after: str) -> bool:
    """Return whether no character adjacent to `text`, once decoded, extends its token."""
    before, after = _decode_escapes(before)[-1], _decode_escapes(after)[-1]
    return not (_extends_token(text[0], before[::-1]) or _extends_token(text[-1], after))


def _extends_token(edge: str, adjacent: str) -> bool:
    neighbor = adjacent[1:2] if adjacent[:1] in _CONNECTORS else adjacent[:1]
    return _is_word_character(edge) and _is_word_character(neighbor)


def _is_word_character(character: str) -> bool:
    return bool(character and (_WORD_CHARACTER.match(character) or category(character)[0] == "M"))


def _normalize_text(text: str) -> str:
    """Remove terminal control sequences, and compose accents."""
    if "\x1b" in text:
        text = _CURSOR_CODES.sub(" ", _COLOR_CODES.sub("", text))
    return normalize("NFC", text)


def _list_decoded_forms(text: str) -> list[str]:
    """Return every form of `text`, because an apparent escape may be literal, as in `C:\\name`."""
    text = _normalize_text(text)
    if "+" in text:  # in a query string it is a space, and a plus sign is `%2B`
        spaced = _QUERY_VALUES.sub(lambda value: value[0].replace("+", " "), text)
        if spaced != text:
            return [text, *_decode_escapes(spaced)]
    return _decode_escapes(text)


def _decode_escapes(text: str) -> list[str]:
    """Return `text`, then each result of decoding its JSON, HTML and URL escapes."""
    forms = [text]
    for _ in range(_MAX_DECODING_PASSES):
        form_count = len(forms)
        for decode in _decode_json_escapes, _decode_references, unquote:
            if (decoded := decode(forms[-1])) != forms[-1]:
                forms.append(_normalize_text(decoded))
        if len(forms) == form_count:
            break
    return forms


def _decode_json_escapes(text: str) -> str:
    return _JSON_ESCAPES.sub(lambda run: json.loads(f'"{run[0]}"'), text) if "\\" in text else text


def _decode_references(text: str) -> str:
    return _CHARACTER_REFERENCES.sub(lambda reference: html.unescape(reference[0]), text)


def _iterate_strings(values: list[Any]) -> Iterator[str]:
    while values:
        value = values.pop()
        if isinstance(value, dict):
            values += [*value, *value.values()]
        elif isinstance(value, list):
            values += value
        else:
            yield value if isinstance(value, str) else msgspec.json.encode(value).decode()
