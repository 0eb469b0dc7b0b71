"""Parsing a search query, scoring text against it, and extracting highlighted snippets."""

import re
from itertools import islice

from colibri.core.errors import InvalidParams
from colibri.core.limits import MAX_THOUGHT_BYTES, encode_text
from colibri.projections.search_tokens import (
    LETTER,
    PROMINENCE,
    compute_length_norm,
    fold_text,
    split_words,
)

MAX_QUERY_CHARS = 1000
SNIPPET_CHARS = 200
_LEAD_CHARS = 30
_SATURATION = 1.2
_MAX_COUNTED_MATCHES = 10_000

_find_terms = re.compile(r'"([^"]*[^"\s][^"]*)"(?!\S)|(\S+)').findall
_is_letter = re.compile(LETTER).match


Span = tuple[int, int]


class Query:
    """A conjunction of literal terms, separated by whitespace outside double quotes."""

    def __init__(self, text: str) -> None:
        if isinstance(text, str) and len(text) > MAX_QUERY_CHARS:
            raise InvalidParams(
                f"query has {len(text):,} characters, over the limit of {MAX_QUERY_CHARS:,}; "
                "pass only its most distinctive words."
            )
        encode_text("query", text, MAX_THOUGHT_BYTES)
        folded = fold_text(text)
        terms = [quoted or bare for quoted, bare in _find_terms(folded)]
        if not terms:
            raise InvalidParams("query must not be empty; pass the words to search for.")
        self.words = sorted(set(split_words(folded)))
        self._substrings = sorted({piece for term in terms for piece in term.split()}, key=len)[
            ::-1
        ]
        self._patterns = [_compile_term(term) for term in dict.fromkeys(terms)]
        self._phrase_pattern = _compile_term(" ".join(terms))

    def may_match(self, folded: str) -> bool:
        """Return False if `folded` cannot match. This is a cheap prefilter for `compute_score`."""
        return all(piece in folded for piece in self._substrings)

    def compute_level(self, folded: str) -> int:
        """Return the highest prominence level at which `folded` is indexed for every query word."""
        words, length_norm = split_words(folded), compute_length_norm(folded)
        min_count = min(map(words.count, self.words), default=0)
        return sum(min_count >= weight * length_norm for weight in PROMINENCE)

    def compute_score(self, folded: str) -> int | None:
        """Return the score of `folded` in thousandths, or None if a term is missing.

        Half is the BM25 saturated term frequency, and half is for a match of the whole phrase.
        """
        total, damping = 0.0, _SATURATION * compute_length_norm(folded)
        for pattern in self._patterns:
            count = sum(1 for _ in islice(pattern.finditer(folded), _MAX_COUNTED_MATCHES))
            if not count:
                return None
            total += count / (count + damping)
        return round(
            500 * (total / len(self._patterns) + bool(self._phrase_pattern.search(folded)))
        )

    def make_snippet(self, text: str) -> tuple[str, list[Span]]:
        """Return a one-line excerpt of `text` and the spans of the terms in it."""
        folded = fold_text(text)
        match = self._phrase_pattern.search(folded) or self._find_densest_match(folded)
        position = _unfold_offset(text, match.start()) if match else 0
        start = max(0, min(position - _LEAD_CHARS, len(text) - SNIPPET_CHARS))
        if start and (gap := re.search(r"\s", text[start:position])):
            start += gap.end()
        end = start + SNIPPET_CHARS
        line = "…" * bool(start) + " ".join(text[start:end].split()) + "…" * (end < len(text))
        return line, self._find_highlights(line)

    def _find_densest_match(self, folded: str) -> re.Match[str] | None:
        """Return the first occurrence of a term that has the most terms within the same snippet."""

        def rank_match(match: re.Match[str]) -> tuple[int, int]:
            start, end = match.start(), match.start() + SNIPPET_CHARS - _LEAD_CHARS
            return sum(bool(p.search(folded, start, end)) for p in self._patterns), -start

        first_matches = filter(None, (pattern.search(folded) for pattern in self._patterns))
        return max(first_matches, key=rank_match, default=None)

    def _find_highlights(self, line: str) -> list[Span]:
        folded = fold_text(line)
        spans: list[Span] = []
        for low, high in sorted(m.span() for p in self._patterns for m in p.finditer(folded)):
            start, end = _unfold_offset(line, low), _unfold_offset(line, high)
            if spans and start <= spans[-1][1]:
                start, end = spans[-1][0], max(end, spans.pop()[1])
            spans.append((start, end))
        return spans


def _compile_term(term: str) -> re.Pattern[str]:
    """Compile `term` as a literal that has word boundaries and matches any run of whitespace."""
    first, *rest = pieces = term.split()
    # The lookbehind follows the literal so that the regex engine can use its prefix search.
    before = f"(?<!{LETTER}.{{{len(first)}}})" if _is_letter(first) else ""
    after = f"(?!{LETTER})" if _is_letter(pieces[-1][-1]) else ""
    return re.compile(r"\s+".join([re.escape(first) + before, *map(re.escape, rest)]) + after)


def _unfold_offset(text: str, offset: int) -> int:
    """Convert an `offset` in the folded form of `text` to an index in `text` by binary search."""
    if text.isascii():
        return offset
    low, high = 0, len(text) + 1
    while high - low > 1:
        middle = (low + high) // 2
        if (length := len(fold_text(text[low:middle]))) <= offset:
            low, offset = middle, offset - length
        else:
            high = middle
    return low
