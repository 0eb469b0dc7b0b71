"""Detect a probably random value after a secret's name, whatever the syntax between them.

This covers tables, prose, XML and names with a suffix, where `names` recognizes no assignment.
"""

from collections.abc import Iterator

from colibri.core.masking.names import is_public_name
from colibri.core.masking.scanner import NEWLINE, QUOTE, Rule, Span, compile_pattern
from colibri.core.masking.values import TYPE_NAME, extend_bare_value, is_random

_MIN_CHARS_BY_STEM = {
    **dict.fromkeys(("password", "passwd", "passphrase", "passcode", "pwd"), 8),
    **dict.fromkeys(("secret", "creds", "credential"), 12),
    **dict.fromkeys(("token", "key", "auth", "sessid", "sessionid", "?code", "&code"), 20),
}
_STEM = "(?i:{})".format("|".join(_MIN_CHARS_BY_STEM).replace("?", r"\?"))
_SUFFIX = r"s?[0-9]?(?:_[A-Za-z0-9]{1,10})?"
_LINK = (
    rf"(?: is| was|</key>\s?<string|%3[AD]|%22|{QUOTE} \{{{NEWLINE} {{1,8}}default|:\w{{1,16}}:)"
)
_SEPARATOR = r"""[ \t"'`\\:=>|*,\[]"""
_VALUE_START = r"(?:[A-Za-z+/_-]{0,11}[0-9]|[A-Za-z0-9+/]{12})"
_CANDIDATE = (
    rf"(?P<stem>{_STEM})(?P<suffix>{_SUFFIX})(?P<separator>{_LINK}{{0,3}}+{_SEPARATOR}{{0,40}}+)"
    r"(?:b(?=['\"]).)?(?P<value>[\w+/-](?:[\w+/-]|[#@!](?=\w)){7,511}+=*+)"
    r"(?![(\[]|\.\w|::)"
)
_METADATA_WORDS = (
    "id ids name file path dir url uri arn ref type hash sha sha1 sha256 digest md5 etag length "
    "size version fingerprint prefix alg algorithm method cipher format exchange usage"
)


def _find_nearby_secret(text: str, offset: int) -> Iterator[Span]:
    match = compile_pattern(_CANDIDATE).match(text, offset)
    if not (match and match["separator"]):
        return
    stem, value = match["stem"].lower(), match["value"]
    before = text[max(0, offset - 32) : offset]
    is_pipe = "|" in match["separator"] and "|" not in before  # a table row starts with one
    is_path = value.count("/") > len(value) // 10 + 1 or value[0] == "-"
    is_type = compile_pattern(TYPE_NAME).fullmatch(value)
    if is_pipe or is_path or is_type or len(value) < _MIN_CHARS_BY_STEM[stem]:
        return
    if match["suffix"].lower().partition("_")[2] in _METADATA_WORDS.split():
        return
    is_mixed_case = not (value.islower() or value.isupper() or value.isdigit())
    is_qualified = compile_pattern(r"(?i)(?:api|secret|access|private|auth)[ _-]?\Z").search(before)
    # Hashes and ids in one letter case are keys of caches, and arguments of commands.
    may_be_hash = match["separator"] == " " or (stem == "key" and not is_qualified)
    if is_public_name(before + stem) or (may_be_hash and not is_mixed_case):
        return
    has_digit = compile_pattern(r"(?!0x)(?=.*[0-9])").match(value) and not value.isdigit()
    is_name = compile_pattern(r"[a-z]{3}[_-]|[_-][a-z]{3}|[A-Z]{3}_").search(value[:24])
    is_generated = is_random(value) and (has_digit or (is_mixed_case and len(value) >= 12))
    is_stated = match["separator"].startswith(" is") or "default" in match["separator"]
    is_announced = has_digit and stem == "password" and is_stated
    if is_announced or (is_generated and not (is_name and len(value) < 32)):
        start, end = extend_bare_value(text, match.span("value"))
        yield start, start + len(text[start:end].rstrip(".").partition("%26")[0])


PROXIMITY_RULE = Rule(
    _MIN_CHARS_BY_STEM,
    rf"{_STEM}{_SUFFIX}(?:{_LINK}|{_SEPARATOR}){_SEPARATOR}{{0,40}}{_VALUE_START}",
    _find_nearby_secret,
)
