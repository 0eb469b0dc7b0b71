"""Replace the values of secrets with MASK, and change nothing else.

Secrets are detected by format (`tokens`), by name (`names`, `proximity`) or by position
(`contexts`). Masking takes linear time and is idempotent.
"""

import math
from typing import Any

from colibri.core.masking.contexts import CONTEXT_RULES
from colibri.core.masking.names import NAME_RULE, is_paired_secret, is_secret
from colibri.core.masking.proximity import PROXIMITY_RULE
from colibri.core.masking.scanner import MASK, Scanner, Span, TooManyCandidates
from colibri.core.masking.tokens import FORMAT_RULES

__all__ = ["MASK", "TooManyCandidates", "mask_secrets", "mask_thought"]

_SCANNER = Scanner([*FORMAT_RULES, NAME_RULE, PROXIMITY_RULE, *CONTEXT_RULES])
_THOUGHT_SCANNER = Scanner(FORMAT_RULES)
# Masking shortens a text, which can bring another secret within a rule's bounded context.
_MAX_PASSES = 8
_MAX_ARGUMENT_COUNT = 64
_TOKEN_CHARS_TO_AT = bytes(
    64 if bytes([code]).isalnum() or code in b"_-+/=.~" else 32 for code in range(256)
)
_SHORTEST_TOKEN = b"@" * 16

SpansByText = dict[str, list[Span]]


def mask_secrets(value: Any, max_candidates: float = math.inf) -> Any:
    """Return the JSON `value` with its secrets replaced by MASK. `value` is not modified.

    Raise TooManyCandidates if a pass exceeds `max_candidates`; candidates dominate its run time.
    """
    for _ in range(_MAX_PASSES):
        texts: list[str] = []
        _collect_texts(value, texts)
        masked = _mask_value(value, _SCANNER.find_secrets(texts, max_candidates=max_candidates))
        if masked == value:
            break
        value = masked
    return value


def mask_thought(text: str, encoded: bytes) -> str:
    """Mask the tokens, private keys and URL passwords in `text`, whose UTF-8 is `encoded`."""
    # Most thoughts are prose, for which this test costs less than a call to RE2.
    if _SHORTEST_TOKEN not in encoded.translate(_TOKEN_CHARS_TO_AT) and "@" not in text:
        return text
    for _ in range(_MAX_PASSES):
        secrets = _THOUGHT_SCANNER.find_secrets([text])
        if not secrets or (masked := _mask_value(text, secrets)) == text:
            break
        text = masked
    return text


def _collect_texts(value: Any, texts: list[str]) -> None:
    """Append the strings in `value` to `texts`, so that one pass scans them all."""
    if isinstance(value, str):
        texts.append(value)
    elif isinstance(value, dict):
        for key, item in value.items():
            if isinstance(key, str):
                texts.append(key)
            if type(item) is str:
                texts.append(item)
            else:
                _collect_texts(item, texts)
    elif isinstance(value, list):
        if separators := _get_separators(value):
            texts += [separator.join(value) for separator in separators]
        else:
            for item in value:
                _collect_texts(item, texts)


def _get_separators(items: list[Any]) -> str:
    """Return the characters that join `items` as lines and, if plausible, as a command line."""
    if len(items) < 2 or not all(type(item) is str for item in items):
        return ""
    is_command = len(items) <= _MAX_ARGUMENT_COUNT and " " not in items[0]
    return "\n " if is_command and any(item[:1] == "-" for item in items) else "\n"


def _mask_value(value: Any, secrets: SpansByText) -> Any:
    if isinstance(value, str):
        return _replace_spans(value, secrets[value]) if secrets and value in secrets else value
    if isinstance(value, dict):
        return _mask_object(value, secrets)
    if isinstance(value, list):
        return _mask_array(value, secrets)
    return value


def _replace_spans(text: str, spans: list[Span]) -> str:
    parts: list[str] = []
    offset = 0
    for start, end in sorted(spans):
        if start > offset or not parts:
            parts += (text[offset:start], MASK)
        offset = max(offset, end)
    return "".join([*parts, text[offset:]])


def _mask_object(fields: dict[Any, Any], secrets: SpansByText) -> dict[Any, Any]:
    masked: dict[Any, Any] = {}
    for key, item in fields.items():
        name = key
        if key in ("value", "Value"):  # as in lists of headers and of environment variables
            name = next(filter(None, map(fields.get, ("name", "key", "Name", "Key"))), None)
        masked_key = _mask_value(key, secrets) if secrets else key
        while masked_key in masked:
            masked_key = f"{masked_key}#{len(masked)}"
        masked[masked_key] = _mask_named_value(name, _mask_value(item, secrets))
    return masked


def _mask_named_value(name: object, item: Any) -> Any:
    if isinstance(name, str):
        if type(item) in (str, int):
            return MASK if is_secret(name, item) else item
        if isinstance(item, list):
            return [MASK if type(part) is str and is_secret(name, part) else part for part in item]
    return item


def _mask_array(items: list[Any], secrets: SpansByText) -> list[Any]:
    """Mask `items`, which may be command arguments, file lines or a name-value pair."""
    separators = _get_separators(items)
    if not separators:
        masked = [_mask_value(item, secrets) for item in items]
    elif secrets:
        spans = [span for sep in separators for span in secrets.get(sep.join(items), ())]
        masked = _replace_item_spans(items, spans)
    else:
        masked = items.copy()
    if len(items) == 2 and separators and is_paired_secret(*items):
        masked[1] = MASK
    for index, flag in enumerate(items[:-1]):
        if type(flag) is str and flag[:1] == "-" and "=" not in flag and " " not in flag:
            item = masked[index + 1]
            if type(item) is str and item[:1] != "-":
                masked[index + 1] = _mask_named_value(flag, item)
    return masked


def _replace_item_spans(items: list[str], spans: list[Span]) -> list[str]:
    """Mask `spans`, which are offsets into `items` joined by a one-character separator."""
    pending = sorted(spans, reverse=True)
    masked, base = [], 0
    for item in items:
        end = base + len(item)
        overlapping = []
        while pending and pending[-1][0] < end:
            overlapping.append(pending.pop())
        local = [(max(0, left - base), right - base) for left, right in overlapping if right > base]
        masked.append(_replace_spans(item, local) if local and item else item)
        if overlapping and (last_end := max(right for _, right in overlapping)) > end:
            pending.append((end, last_end))
        base = end + 1
    return masked
