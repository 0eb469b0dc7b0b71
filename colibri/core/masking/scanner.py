"""Find candidates for secrets in one RE2 pass, and confirm each with the rule that it triggered.

RE2 takes linear time and has no lookaround, so a rule has two parts: an RE2 trigger of bounded
length, and a finder that reads a bounded context or else returns what it read as a secret.
"""

import math
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

MASK = "[masked]"
Span = tuple[int, int]
Finder = Callable[[str, int], Iterable[Span]]

QUOTE = r"""(?:\\{0,7}["'])"""
"""A quote, also in text that was JSON-encoded up to three times."""
NEWLINE = r"(?:\r?\n|(?:\\{1,4}r)?\\{1,4}n)"
RANDOM_RUN = "#" * 20
"""The keyword that represents 20 consecutive letters and digits."""

_ALPHANUMERIC_TO_HASH = bytes(35 if bytes([code]).isalnum() else 32 for code in range(256))
_MAX_PREFILTER_BYTES = 16_384
_MAX_TRIGGER_BYTES = 128
_ANSI_CODE = r"(?:\x1b|\\{1,8}+(?:u001[bB]|x1[bB]|033))(?:\[[0-9;:]{0,64}+[mK]|\(B)"


@cache
def compile_pattern(source: str) -> re.Pattern[str]:
    return re.compile(source, re.ASCII)


class Rule:
    """`find(text, offset)` returns the secrets for a match of `trigger` that starts at `offset`.

    A text in which `find` detects a secret contains one of the lowercase `keywords`.
    """

    def __init__(self, keywords: Iterable[str], trigger: str, find: Finder) -> None:
        self.keywords, self.trigger, self.find = tuple(keywords), trigger, find


def make_finder(pattern: str, *, lookback_chars: int = 0) -> Finder:
    """Return a finder of the group `secret` in `pattern`.

    `pattern` starts at the trigger or, with `lookback_chars`, ends at it.
    """

    def find_secret(text: str, offset: int) -> list[Span]:
        if lookback_chars:
            start = max(0, offset - lookback_chars)
            match = compile_pattern(pattern + r"\Z").search(text, start, offset)
        else:
            match = compile_pattern(pattern).match(text, offset)
        return [match.span("secret")] if match else []

    return find_secret


_ANSI_RULE = Rule(
    ("\x1b", "u001b", "x1b", "\\033"),
    r"(?:\x1b|\\(?:u001[bB]|x1[bB]|033))(?:\[[0-9;:]{0,24}[mK]|\(B)",
    lambda text, offset: (),
)


class TooManyCandidates(Exception):
    """The text has more candidates than the caller's `max_candidates`."""


class Scanner:
    def __init__(self, rules: Iterable[Rule]) -> None:
        self._rules = (_ANSI_RULE, *rules)

    def find_secrets(
        self, texts: Sequence[str], *, strip_ansi: bool = True, max_candidates: float = math.inf
    ) -> dict[str, list[Span]]:
        """Return the secret spans of each of `texts` that has any."""
        # One byte per character, so that byte offsets are character offsets.
        data = "\n".join(texts).encode("ascii", "replace")
        if not self._may_have_candidates(data) or not (match := self._pattern.search(data)):
            return {}
        starts = [0, *accumulate(len(text) + 1 for text in texts)]
        secrets: dict[str, list[Span]] = {}
        covered_start = covered_end = 0
        while match:
            if (max_candidates := max_candidates - 1) < 0:
                raise TooManyCandidates
            start, end = match.span()
            index = bisect_right(starts, start) - 1
            text, base, resume_offset = texts[index], starts[index], start + 1
            spans: list[Span] = []
            if covered_start <= start < covered_end:
                resume_offset = covered_end
            else:
                for rule_index in self._rule_set.Match(data[start : end + _MAX_TRIGGER_BYTES]):
                    rule = self._rules[rule_index]
                    if rule is _ANSI_RULE and strip_ansi:
                        spans += self._find_secrets_without_ansi(text, max_candidates)
                        resume_offset = starts[index + 1]
                    else:
                        spans += rule.find(text, start - base)
            if spans:
                secrets.setdefault(text, []).extend(spans)
                # Skip the candidates inside a secret: each could scan to its end again.
                left, right = max(spans, key=lambda span: span[1] - span[0])
                if base + left > covered_end:
                    covered_start = base + left
                covered_end = max(covered_end, base + right)
            match = self._pattern.search(data, resume_offset)
        return secrets

    def _may_have_candidates(self, data: bytes) -> bool:
        """Return False if `data` has no keyword, so that a hook need not load RE2."""
        if "_pattern" in vars(self) or len(data) > _MAX_PREFILTER_BYTES:
            return True
        searched = (data.lower() + data.translate(_ALPHANUMERIC_TO_HASH)).decode()
        return any(keyword in searched for rule in self._rules for keyword in rule.keywords)

    def _find_secrets_without_ansi(self, text: str, max_candidates: float) -> list[Span]:
        """Return the secret spans in `text`, ignoring ANSI codes inside names and values."""
        code_offsets, skipped = [], [0]
        for code in compile_pattern(_ANSI_CODE).finditer(text):
            code_offsets.append(code.start() - skipped[-1])
            skipped.append(skipped[-1] + len(code[0]))
        plain_text = compile_pattern(_ANSI_CODE).sub("", text)
        secrets = self.find_secrets([plain_text], strip_ansi=False, max_candidates=max_candidates)
        return [
            (
                start + skipped[bisect_right(code_offsets, start)],
                end + skipped[bisect_right(code_offsets, end - 1)],
            )
            for start, end in secrets.get(plain_text, ())
        ]

    @cached_property
    def _pattern(self) -> Any:
        import re2

        return re2.compile("|".join(rule.trigger for rule in self._rules).encode(), _make_options())

    @cached_property
    def _rule_set(self) -> Any:
        import re2

        rule_set = re2.Set.MatchSet(_make_options())
        for rule in self._rules:
            rule_set.Add(rule.trigger.encode())
        rule_set.Compile()
        return rule_set


def _make_options() -> Any:
    import re2

    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    options.never_capture = True
    options.log_errors = False
    options.max_mem = 64 << 20  # The DFA is built lazily; a smaller cache thrashes on source code.
    return options
