"""Seeded mutations of bytes, text and JSON. Most preserve enough structure to be parsed."""

import json
import random
import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

_PIECES = (
    *("", " ", "\n", "\r", "\r\n", "\t", "\x00", "\x1b[2J", "\x85", "\u2028", "\ufeff", "\xa0"),
    *("\ud83d", "\udcff", "😀", "é", "e\u0301", "İ", "ß", "ﷺ", "ǅ", "٣", "²", "中", "\u202e", "—"),
    *"\"'\\/*+-.,:=%_~^$?|&@#{}[]()<>",
    *("//", "/*", "*/", "../", "0", "00", "-1", "1e9", "9" * 19, " AND ", "NEAR(", "Z", "T", "2h"),
)
_VALUES = (
    *(None, True, False, "", [], {}, [[]], [None], {"": {}}, 0.5, 1.0, 1e308),
    *(0, 1, -1, 2, 255, 2**31, 2**40, 2**53, 2**53 + 1, 2**63 - 1, 2**63, 2**64, -(2**63) - 1),
)
_SPELLINGS = ("NaN", "Infinity", "1e999", "-0", "01", "9" * 400, "9" * 5000, '"\\ud83d"', '"\n"')
_VERBATIM = re.compile(r'"<verbatim (\d+)>"')


class Mutator:
    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.last: object = None
        """The latest result, to show when a case fails."""
        self._verbatim: list[str] = []

    def mutate_text(self, text: str) -> str:
        for _ in range(self._choose_mutation_count()):
            start, end = self._choose_span(len(text))
            piece = self.rng.choice((*_PIECES, *[text[slice(*self._choose_span(len(text)))]] * 12))
            times = self.rng.choices([1, 2, 300, 30_000], [90, 4, 4, 2])[0]
            text = text[:start] + piece * min(times, 100_000 // (len(piece) + 1) + 1) + text[end:]
        self.last = text
        return text

    def mutate_bytes(self, data: bytes) -> bytes:
        strategy, (start, end) = self.rng.random(), self._choose_span(len(data))
        if strategy < 0.5:
            data = encode_with_surrogates(self.mutate_text(data.decode(errors="surrogateescape")))
        elif strategy < 0.8 and start < len(data):
            data = (
                data[:start] + bytes([data[start] ^ 1 << self.rng.randrange(8)]) + data[start + 1 :]
            )
        elif strategy < 0.9:
            data = data[:start] + self.rng.randbytes(end - start or 1) + data[end:]
        else:
            data = data[:start]
        self.last = data
        return data

    def mutate_items(self, items: list[Any], others: list[Any]) -> list[Any]:
        """Drop, repeat or move a run of items, or splice in a run of `others`."""
        items, (start, end) = list(items), self._choose_span(len(items))
        run, items[start:end] = items[start:end], []
        foreign = others[slice(*self._choose_span(len(others)))]
        at = self.rng.choice([start, self.rng.randint(0, len(items))])
        items[at:at] = self.rng.choice([[], run, run * 2, foreign, others[start:end]])
        self.last = items
        return items

    def mutate_value(self, value: Any) -> Any:
        """Return a copy of `value` with parts changed, removed, added or duplicated."""
        return self._mutate_structure(value, spelled=False)

    def mutate_json(self, value: Any) -> bytes:
        """Return the JSON text of a mutated `value`, which may be invalid or corrupted."""
        self._verbatim = []
        text = json.dumps(
            self._mutate_structure(value, spelled=True), ensure_ascii=self.rng.random() < 0.7
        )
        data = self.last = encode_with_surrogates(_VERBATIM.sub(self._expand_placeholder, text))
        return self.mutate_bytes(data) if self.rng.random() < 0.15 else data

    def _expand_placeholder(self, mark: re.Match[str]) -> str:
        return "".join(self._verbatim[int(mark[1]) :][:1]) or "0"

    def _mutate_structure(self, value: Any, spelled: bool) -> Any:
        root = [deepcopy(value)]
        for _ in range(self._choose_mutation_count()):
            slots = list(_iterate_slots(root))
            (container, key), (other, name) = self.rng.choice(slots), self.rng.choice(slots)
            strategy = self.rng.random()
            if strategy < 0.1 and container is not root:
                del container[key]
            elif strategy < 0.2 and isinstance(container, dict):
                container[self.rng.choice([str(name), self.mutate_text(key)])] = deepcopy(
                    other[name]
                )
            elif strategy < 0.3:
                container[key] = deepcopy(other[name])
            elif strategy < 0.45 and spelled:
                container[key] = f"<verbatim {len(self._verbatim)}>"
                self._verbatim.append(self._choose_invalid_literal())
            else:
                container[key] = self._mutate_scalar(container[key])
        self.last = root[0]
        return root[0]

    def _mutate_scalar(self, value: Any) -> Any:
        if self.rng.random() < 0.6:
            if isinstance(value, str):
                return self.mutate_text(value)
            if type(value) is int:
                return value + self.rng.choice([-2, -1, 1, 2])
            if isinstance(value, list):
                return deepcopy(self.mutate_items(value, value))
        return deepcopy(self.rng.choice(_VALUES))

    def _choose_invalid_literal(self) -> str:
        if self.rng.random() < 0.4:
            return self.rng.choice(_SPELLINGS)
        # Just short of the recursion limit, a value parses and may then break its reader.
        depth = self.rng.choice([self.rng.randint(90, 105), self.rng.randint(300, 1000), 50_000])
        opening, closing = self.rng.choice([("[", "]"), ('{"a":', "}")])
        return f"{opening * depth}0{closing * depth}"

    def _choose_mutation_count(self) -> int:
        return self.rng.choice([1, 1, 1, 2, 3])

    def _choose_span(self, size: int) -> tuple[int, int]:
        start = self.rng.choice([0, size, *[self.rng.randint(0, size)] * 8])
        return start, min(size, start + self.rng.choice([0, 1, 1, 2, 8, size]))


def encode_with_surrogates(text: str) -> bytes:
    """Encode `text` as UTF-8, turning each lone surrogate into invalid bytes."""
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeError:
        return text.encode(errors="surrogatepass")


def _iterate_slots(container: Any) -> Iterator[tuple[Any, Any]]:
    for key in container if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from _iterate_slots(container[key])
