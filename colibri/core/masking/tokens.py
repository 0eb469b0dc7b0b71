"""Detect secrets by format: issued tokens, private keys and passwords in URLs."""

import re
from collections.abc import Iterable, Iterator
from functools import partial

from colibri.core.masking.issuers import INFIX_FORMATS, TOKEN_FORMATS
from colibri.core.masking.scanner import (
    NEWLINE,
    RANDOM_RUN,
    Rule,
    Span,
    compile_pattern,
    make_finder,
)
from colibri.core.masking.values import (
    BARE_CHAR,
    NOT_PLACEHOLDER,
    SHELL_OPERATOR,
    is_placeholder,
    is_random,
)

_BODY_BY_PREFIX = {
    prefix: body for _, prefixes, body in TOKEN_FORMATS for prefix in prefixes.split()
}
# These occur in ordinary words, and their tokens always contain a RANDOM_RUN.
_COMMON_PREFIXES = ("SK", "re_", "cio", "EAA", "dose", "ASIA", "fc-", "key-")
_MAX_PREFIX_CHARS = max(map(len, _BODY_BY_PREFIX))
# A token starts a word, or follows an escape sequence such as \n, \u0022 or %3D.
_AFTER_ESCAPE = r"(?<=\\[nrt])|(?<=\\u\w{4})|(?<=%\w\w)"
_WORD_START = rf"(?:(?<![A-Za-z0-9\\])|(?<=\\)(?![nrt])|{_AFTER_ESCAPE})"

_KEY_WORDS = "key apikey api sk pat token tok secret sec live prod auth access"
_ID_PREFIXES = (
    "toolu srvtoolu mcptoolu tooluse call msg msgbatch req resp rs fc ws ctc chatcmpl cmpl "
    "run step thread asst file batch ftjob vs org proj user sess session conv trace span evt "
    "event id uid "
    "cus sub price ch pi pm in txn acct cs pk phc pub public publishable dpl prj team container "
    "sha1 sha256 sha384 sha512 md5 hash commit nonce boundary tmp"
)
_PREFIX = (
    rf"(?:(?<![\w+\\-])|(?<=-)(?<![\w-]-)|{_AFTER_ESCAPE})"
    r"(?:[A-Za-z][A-Za-z0-9]{0,11}[_-]){1,4}"
)

_BASE64 = "[A-Za-z0-9+/=]"
_KEY_START = r"-----? ?BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)? ?-----?"
_KEY_END = _KEY_START.replace("BEGIN", "END")
_KEY_PART = rf"(?P<end>{_KEY_END})|(?P<next>{_KEY_START})|\\+[nrt]|(?P<run>(?:{_BASE64}|\\+/)++)"
_KEY_SEPARATOR = r"(?:\s|\\+[nrt])*+"
_MAX_KEY_GAP_CHARS = 200

# The user name is kept, unless there is no password and the name is itself a token.
_USERINFO = (
    rf""":\\?/\\?/(?:(?P<user>[^\s/:"\\\[]{{0,256}}+):(?![0-9]{{1,5}}[/?#,;'&|]|/){NOT_PLACEHOLDER}"""
    r"|(?=[a-zA-Z_-]{0,64}+[0-9])(?=[\w-]{20,256}+@))"
    rf"""(?P<secret>(?:(?!{SHELL_OPERATOR})[^\s/"`\\]){{1,2048}}"""
    rf"""|(?:(?![@:]){BARE_CHAR}){{1,64}}+)@"""
)
_EXAMPLE_LOGIN = (
    r"(?i)(?:\w*user(?:name)?|name|login):(?:\w*pass(?:wd|word)?|pwd?|secret|token)@|\w*:pass@"
)
_WEBHOOK_PATHS = {
    "hooks.slack.com/": r"(?:services|workflows|triggers)/(?P<secret>[\w/]{24,})",
    "api/webhooks/": r"[0-9]{15,22}/(?P<secret>[\w-]{40,})",
    "/IncomingWebhook/": r"(?P<secret>[0-9a-f]{32}[\w/-]*)",
    "infura.io/": r"(?:ws/)?v3/(?P<secret>[0-9a-f]{32})",
    "alchemy.com/v2/": r"(?P<secret>[\w-]{20,})",
}


def _join_prefixes(prefixes: Iterable[str]) -> str:
    return "(?:{})".format("|".join(sorted(prefixes)).replace(".", r"\.").replace("+", r"\+"))


def _find_issued_token(text: str, offset: int) -> Iterator[Span]:
    if not compile_pattern(_WORD_START).match(text, offset):
        return
    for end in range(offset + 2, offset + _MAX_PREFIX_CHARS + 1):
        body = _BODY_BY_PREFIX.get(text[offset:end])
        match = body and compile_pattern(body).match(text, end)
        if match:
            yield offset, match.end()


def _find_infix_token(before: str, after: str, text: str, offset: int) -> Iterator[Span]:
    head = compile_pattern(rf"{_WORD_START}{before}\Z").search(text, max(0, offset - 60), offset)
    if head and (tail := compile_pattern(after).match(text, offset)):
        yield head.start(), tail.end()


def _find_prefixed_token(text: str, offset: int) -> Iterator[Span]:
    """Find a token of an unlisted issuer: a short prefix, then random characters."""
    prefix = compile_pattern(_PREFIX + r"\Z").search(text, max(0, offset - 52), offset + 1)
    body = compile_pattern(r"[A-Za-z0-9]{20,512}+(?![+/]|\.\w|=\w)").match(text, offset + 1)
    if not (prefix and body and is_random(body[0])):
        return
    words = prefix[0].lower().replace("-", "_").split("_")
    if not set(words).isdisjoint(_ID_PREFIXES.split()) and set(words).isdisjoint(("key", "secret")):
        return
    has_key_word = not set(words).isdisjoint(_KEY_WORDS.split())
    is_mixed_case = not (body[0].islower() or body[0].isupper() or body[0].isdigit())
    # Hashes in lowercase or uppercase name many things, and so do short ids.
    is_digest_or_path = compile_pattern(r"(?:sha[0-9]{1,3}[=:]|/)\Z").search(
        text, max(0, prefix.start() - 7), prefix.start()
    )
    is_long_random = is_mixed_case and len(body[0]) >= 30 and prefix[0].islower()
    if not is_digest_or_path and (has_key_word or is_long_random):
        rest = compile_pattern(r"[\w-]*+=*+(?!\w)").match(text, body.end())
        yield prefix.start(), (rest or body).end()


def _find_private_key(text: str, offset: int) -> list[Span]:
    """Return the base64 lines after a BEGIN marker, or the whole key if it has no other text."""
    header = compile_pattern(_KEY_START + r"|Private-Lines: [0-9]+").match(text, offset)
    if not header:
        return []
    spans: list[Span] = []
    previous_end, is_contiguous = header.end(), True
    limit = previous_end + _MAX_KEY_GAP_CHARS
    for part in compile_pattern(_KEY_PART).finditer(text, previous_end):
        if part["next"] or part.start() > limit:
            break
        if part["end"] or (part["run"] and _is_key_line(part, is_first=not spans)):
            is_contiguous &= bool(
                compile_pattern(_KEY_SEPARATOR).fullmatch(text, previous_end, part.start())
            )
            if part["end"]:
                return [(offset, part.end())] if spans and is_contiguous else spans
            is_added_line = part[0][0] == "+" and len(part[0]) % 2 == 1
            spans.append((part.start() + is_added_line, part.end()))
            previous_end, limit = part.end(), part.end() + _MAX_KEY_GAP_CHARS
    return [(offset, previous_end)] if spans and is_contiguous else spans


def _is_key_line(part: re.Match[str], *, is_first: bool) -> bool:
    run = part[0]
    if run.islower() or run.isdigit():  # a command, a path or a line number
        return False
    if (len(run) >= 60 and run[0] != "/") or (len(run) >= 16 and is_random(run)):
        return True
    if is_first or (run[0] == "/" and run[-1] != "=" and len(run) not in (4, 8, 64, 70)):
        return False
    is_line_end = compile_pattern(rf"""{NEWLINE}|\\*["']|\Z| ?-----""").match(
        part.string, part.end()
    )
    return bool(is_line_end) and len(run.lstrip("+")) >= 4 and "=" not in run.strip("=")


def _find_url_password(text: str, offset: int) -> Iterator[Span]:
    match = compile_pattern(_USERINFO).match(text, offset)
    if not match or is_placeholder(match["secret"]):
        return
    if not (match["user"] and compile_pattern(_EXAMPLE_LOGIN).match(text, match.start("user"))):
        yield match.span("secret")


FORMAT_RULES = (
    Rule(
        [
            RANDOM_RUN if prefix in _COMMON_PREFIXES else prefix.lower()
            for prefix in _BODY_BY_PREFIX
        ],
        rf"{_join_prefixes(_BODY_BY_PREFIX.keys() - _COMMON_PREFIXES)}[\w+/=.%-]{{12}}"
        rf"|{_join_prefixes(_COMMON_PREFIXES)}[A-Za-z0-9]{{8}}\w[A-Za-z0-9]{{7}}",
        _find_issued_token,
    ),
    *(
        Rule(
            [marker if len(marker) > 1 else RANDOM_RUN],
            trigger := f"(?i:{re.escape(marker)}){after}",
            partial(_find_infix_token, before, trigger + remainder),
        )
        for _, marker, after, before, remainder in INFIX_FORMATS
    ),
    Rule([RANDOM_RUN], "[_-][A-Za-z0-9]{20}", _find_prefixed_token),
    Rule(
        [":aa"], r"[0-9]:AA[\w-]{30}", make_finder(r"(?<=[0-9]{5})[0-9]:(?P<secret>[\w-]+)")
    ),  # Telegram
    Rule(["private key", "private-lines"], f"{_KEY_START}|Private-Lines: ", _find_private_key),
    Rule(["@"], r":\\?/\\?/(?:[^\s/:]{0,64}:[^\s]|[\w-]{20}|[\w.]{1,19}@)", _find_url_password),
    Rule(
        ["@tcp(", "@unix("],
        r"@(?:tcp|unix)\(",
        make_finder(
            rf"""\w:{NOT_PLACEHOLDER}(?!password\Z)(?P<secret>(?:(?!:){BARE_CHAR})++)""",
            lookback_chars=128,
        ),
    ),
    *(
        Rule([path.lower()], re.escape(path), make_finder(re.escape(path) + pattern))
        for path, pattern in _WEBHOOK_PATHS.items()
    ),
)
