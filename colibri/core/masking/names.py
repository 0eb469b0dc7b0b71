"""Detect secrets by name: `DB_PASSWORD=...`, `"apiKey": "..."`, `--token ...`.

The name must end in a secret keyword, so `max_tokens` and `password_file` do not match. The value
must be a literal: variables, calls, types and placeholders are code and are not masked.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

from colibri.core.masking.scanner import NEWLINE, QUOTE, Rule, Span, compile_pattern
from colibri.core.masking.values import (
    BARE_CHAR,
    extend_bare_value,
    is_code,
    is_natural_text,
    is_placeholder,
    is_random,
    read_value,
)

_PASSWORD, _KEY, _TOKEN, _HEADER, _COOKIE = "password", "key", "token", "header", "cookie"
_AMBIGUOUS, _IN_URL = "ambiguous", "URL parameter"
_KEYS = "api access secret private signing encryption master account license subscription auth"
_KIND_BY_SUFFIX = {
    **dict.fromkeys(("password", "passwd", "passphrase", "secret", "secretstring"), _PASSWORD),
    **dict.fromkeys(("storepass", "keypass", "sshpass", "requirepass", "masterauth"), _PASSWORD),
    **dict.fromkeys((f"{word}key" for word in _KEYS.split()), _KEY),
    **dict.fromkeys(("secretkeybase", "clientkeydata", "dockerconfigjson"), _KEY),
    **dict.fromkeys(
        ("token", "credential", "credentials", "amzsignature", "googsignature"), _TOKEN
    ),
    **dict.fromkeys(("secretid", "secretvalue", "secretbinary"), _AMBIGUOUS),
    "authorization": _HEADER,
    "cookie": _COOKIE,
}
_KIND_BY_LAST_WORD = {
    **dict.fromkeys(("pass", "pwd", "pw", "psk", "mnemonic"), _PASSWORD),
    **dict.fromkeys(("auth", "sig"), _TOKEN),
    **dict.fromkeys(("key", "keys", "salt", "pepper", "pat", "appid"), _AMBIGUOUS),
}
_KIND_BY_BARE_NAME = {
    **dict.fromkeys(("key", "keys", "salt", "pat", "mnemonic", "PASS", "PWD")),
    **dict.fromkeys(("pass", "pwd", "pw", "Pass"), _TOKEN),
}
_VARIANT_WORDS = "prod production dev staging test live ci old new value b64 base64 hex"
_CURSORS = "page next continuation pagination progress cancellation sync"
_PUBLIC_KEYS = "public pub publishable cache idempotency partition sort row object s3 host gpg"
_PUBLIC_NAMES = (
    *(f"{word}token" for word in _CURSORS.split()),
    *(f"{word}key" for word in _PUBLIC_KEYS.split()),
    "verifierkey",
    "oldpwd",
    "existingsecret",
)
_KEYWORDS = (
    "pass pw psk secret key token credential auth cookie salt pepper mnemonic appid signature "
    "dockerconfigjson"
)
# A strong stem is rare in code. A weak one triggers only before a value that could be a secret.
_STRONG_STEM = (
    "(?i:pass(?:word|wd|phrase)|secret(?:_?(?:string|id|value|binary))?|[_.-](?:pass|pwd?)|pwd|psk"
    "|(?:db|store|key|ssh|require|admin|root|user|smtp)(?:pass|pw)|masterauth|mnemonic|authorization|cookie"
    f"|authtoken|(?:{_KEYS.replace(' ', '|')})[_ -]?key|key[_-]?(?:base|data)|dockerconfigjson)"
)
_WEAK_STEM = "(?i:token|keys?|credentials?|auth|sig(?:nature)?|salt|pepper|_pat|appid|pass)"
_OPERATOR = r"(?:[ \t]{0,32}(?::=|=>|[:=]|\|\||\?\?)[ \t]{0,16})"
_TYPE = r"(?:: ?(?:&?str|[sS]tring))"
_STEM = f"(?:{_STRONG_STEM}|{_WEAK_STEM})"
_NAME_END = rf"{QUOTE}?\]?{_TYPE}?"
_TRIGGER = (
    rf"{_STRONG_STEM}(?:{_NAME_END}{_OPERATOR}|{QUOTE},|[>(]| [^\s=]|{QUOTE}? value|,?{NEWLINE})"
    rf"|{_WEAK_STEM}(?:{_NAME_END}{_OPERATOR}|{QUOTE}, ?|>)"
    rf"(?:b?{QUOTE}[^\s\"']{{8}}|[\w+/=:%.~-]{{8}}|[|>])"
    rf"|(?:[_-](?i:token|key|auth)|[a-z]Token)(?: {QUOTE}?[\w+/=.-]{{8}}|"
    rf"{QUOTE}?,?(?:{NEWLINE}| ?{QUOTE}?(?i:value))|\({QUOTE})"
)

_SCHEME = r"(?i:bearer|basic|token|digest|negotiate|ntlm|apikey|key|bot|ssws|aws4-hmac-sha256) +"
_MAX_NAME_CHARS = 64
_NAME_CHARS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-"
_VALUE = rf"{QUOTE}?(?i:(?:parameter)?value){QUOTE}?[ ]?[:=][ \t]{{0,16}}"
# A list of variables or headers gives `name: X`, then `value:`, perhaps on a line that has a
# line number or, from grep, a file name.
_AS_FIELD = (
    rf"{QUOTE}?(?P<comma>,)?(?:\s*+{QUOTE}Type{QUOTE}: ?{QUOTE}\w+{QUOTE},)?"
    r"(?:(?:[\s0-9+?-]|\\{1,4}[rnt]){0,64}+(?<![0-9])"
    rf"|{NEWLINE}[^\s\\]{{1,256}}+(?<=[:-]) {{1,64}}+){_VALUE}"
)
_ASSIGNMENT = (
    rf"(?P<stem>{_STEM}|[_-](?i:token|key|auth)|[a-z]Token)"
    rf"(?:(?P<field>{_AS_FIELD})|(?P<pair>{QUOTE},\s?(?=b?{QUOTE}))"
    rf"|{QUOTE}?\]?(?:{_TYPE}(?= ?=))?(?P<operator>(?>{_OPERATOR}))(?![=:])|(?P<separator>[ >(]))"
)
# In a diff, the new value follows the old.
_NEW_VALUE = rf"(?:[^\r\n\\]|\\{{1,7}}+[^rn]){{0,512}}+{NEWLINE}\+\s{{0,64}}+{_VALUE}"
# Each line of a YAML block may start with a diff marker or a line number.
_LINE_PREFIX = r"(?:\s|\\{1,4}[rnt]|[+-](?=[\s\\])|[0-9]{1,9}+(?=\t|\\{1,4}t)){1,200}+"
_WORD = r"""(?P<value>[^\s"\\]*+)(?P<alone>(?<!:)(?=[\r\n"]|\\{1,7}+[rn"]|\Z))?"""
_BLOCK = rf"[|>][+-]?[0-9]?(?=[ ]*+{NEWLINE}){_LINE_PREFIX}{_WORD}"
_NEXT_LINE = rf"(?={NEWLINE}[+-]?[ \t]){_LINE_PREFIX}{_WORD}"
_SETTER = r"(?:config(?:ure)? set [\w./:-]*|(?:\b|\\n)(?:ENV|setx|setenv|define|set -[a-zA-Z]+) )\Z"
_DIRECTIVES = ("requirepass", "masterauth", "add-authtoken", "rootpw", "bindpw", "auth_pass")
_PROSE_BEFORE_FLAG = (
    r"(?i)(?:\b(?:the|an?|no|use|using|with|without|pass|or|and|via|if|when) `*|`)\Z"
)
_FLAG_NOUNS = (
    "option options flag argument parameter switch value was must can will instead requires"
)
_NAME_FIELD = rf"(?i:name|key){QUOTE}? ?[:=] ?{QUOTE}?[\w./-]*\Z"
_COOKIE_PAIR = (
    rf"(?:; ?)?(?P<name>[\w.-]{{1,64}}+)=(?:\\?\"(?=[^\s\"]+\"))?(?P<value>(?:(?!;){BARE_CHAR})++)"
)
_COOKIE_ATTRIBUTES = ("path", "domain", "expires", "max-age", "samesite", "version", "comment")


def is_public_name(name: str) -> bool:
    """Return whether `name` has a secret's suffix, but denotes a cursor or a public key."""
    is_verifier_key = name.lower().endswith("vkey") and not name[-5:-4].isalpha()
    return is_verifier_key or "".join(filter(str.isalnum, name.lower())).endswith(_PUBLIC_NAMES)


@lru_cache(maxsize=4096)
def classify_name(name: str) -> str | None:
    """Return the kind of secret that `name` indicates, or None."""
    words = name.lower().replace("-", "_").replace(".", "_").replace(" ", "_").split("_")
    joined = "".join(words)
    if is_public_name(name):
        return None
    if name in _KIND_BY_BARE_NAME:
        return _KIND_BY_BARE_NAME[name]
    if name in ("Key", "Keys"):  # as in S3 listings and tags
        return None
    for suffix, kind in _KIND_BY_SUFFIX.items():
        if joined.endswith(suffix):
            return kind
    if name.endswith(("Key", "Pass", "Pw", "Pwd")) or joined in ("dbpass", "rootpw", "dbpw"):
        return _AMBIGUOUS if name.endswith("Key") else _PASSWORD
    if len(words) > 1 and (words[-1] in _VARIANT_WORDS.split() or words[-1].isdigit()):
        return classify_name("_".join(words[:-1])) and _AMBIGUOUS  # API_KEY_PROD
    return _KIND_BY_LAST_WORD.get(words[-1])


def is_secret(name: str, value: str | int) -> bool:
    """Return whether the literal `value` is a secret when assigned to `name`."""
    kind = classify_name(name[-_MAX_NAME_CHARS:])
    if isinstance(value, int):
        return kind == _PASSWORD and value > 999
    return kind is not None and _is_secret_value(kind, value)


def is_paired_secret(name: str, value: str) -> bool:
    """Return whether `value` is a secret named `name`; the pair may also be two names."""
    if not (name.replace("-", "_").isidentifier() and is_secret(name, value)):
        return False
    if classify_name(name[-_MAX_NAME_CHARS:]) in (_HEADER, _COOKIE):
        return True
    return len(value) >= 7 and not (
        compile_pattern(r"\s|\A[a-z_.-]+\Z").search(value) or is_natural_text(value)
    )


def _is_secret_value(kind: str, value: str) -> bool:
    if kind == _HEADER and (scheme := compile_pattern(_SCHEME).match(value)):
        value, kind = value[scheme.end() :], _KEY
    if is_placeholder(value):
        return False
    if kind == _COOKIE:
        return bool(compile_pattern(r"[\w.-]+=(?!\[masked\])\S").match(value))
    if kind == _AMBIGUOUS:  # STRIPE_KEY holds a secret, and META_KEY a name
        is_key = compile_pattern(r"(?:base64:)?(?=[^0-9]*+[0-9])[\w+/=-]{12,}").fullmatch(value)
        return bool(is_key) and is_random(value)
    if kind == _IN_URL:  # as often the name of a setting or of a file
        start = compile_pattern(r"[\w+=%-]{12,}+(?![./]\w)").match(value)
        return bool(start and not compile_pattern(r"[a-z_-]+").fullmatch(start[0]))
    if kind in (_TOKEN, _HEADER):  # parsers and models have tokens too
        is_constant = compile_pattern(r"[A-Z]+(?:[_-][A-Z]+[0-9]{0,3})+").fullmatch(value)
        return len(value) >= 8 and not (" " in value or is_constant or is_natural_text(value))
    return len(value) >= 3


def _find_named_secrets(text: str, offset: int) -> Iterator[Span]:
    assignment = compile_pattern(_ASSIGNMENT).match(text, offset)
    if not assignment:
        return
    before = text[max(0, assignment.end("stem") - _MAX_NAME_CHARS) : assignment.end("stem")]
    name_start = len(before[: -len(assignment["stem"])].rstrip(_NAME_CHARS))
    name_start += before[name_start - 1 : name_start + 1] in ("\\n", "\\t")
    name, prefix = before[name_start:], before[:name_start]
    kind = classify_name(name)
    if name == "key" and prefix.endswith(("?", "&", "&amp;")):
        kind, name = _IN_URL, "KEY"
    elif name == "key" and prefix.endswith("."):
        kind = _AMBIGUOUS
    separator = assignment["separator"]
    if kind and (not separator or _is_assignment(name, prefix, assignment)):
        yield from _find_assigned_secrets(text, assignment, kind, name, prefix)


def _is_assignment(name: str, prefix: str, assignment: re.Match[str]) -> bool:
    """Return whether a space, `>` or `(` after `name` assigns to it."""
    text, start = assignment.string, assignment.end()
    if assignment["separator"] == ">":
        return prefix.endswith("<") and text.find(f"</{name}>", start, start + 4096) > 0
    if assignment["separator"] == "(":
        return name.startswith(("set", "with")) and text.startswith(('"', "'", "\\"), start)
    if name[0] != "-":
        return name in _DIRECTIVES or bool(compile_pattern(_SETTER).search(prefix))
    word = compile_pattern(r"([a-z]+)[.,:;)]?(?!\S)").match(text, start, start + 32)
    is_prose = word and (
        word[1] in _FLAG_NOUNS.split() or compile_pattern(_PROSE_BEFORE_FLAG).search(prefix)
    )
    return not (is_prose or name.startswith(("--no-", "--ask-", "--with-")))


def _find_assigned_secrets(
    text: str, assignment: re.Match[str], kind: str, name: str, prefix: str
) -> Iterator[Span]:
    """Yield the secret spans assigned to `name`. `prefix` is the text before the name."""
    start, operator = assignment.end(), assignment["operator"] or "="
    if assignment["field"]:
        if compile_pattern(_NAME_FIELD).search(prefix):
            # Without a comma it is YAML, where a bare word is data, as in the environment.
            name, operator = (name, ": ") if assignment["comma"] else (name.upper(), "=")
            yield from _find_value_spans(text, start, kind, name, operator)
            if new := compile_pattern(_NEW_VALUE).match(text, start):
                yield from _find_value_spans(text, new.end(), kind, name, operator)
    elif assignment["pair"]:
        if compile_pattern(rf"[(\[] ?b?{QUOTE}\Z").search(prefix):
            for span in _find_inline_spans(text, start, kind, name, "="):
                if kind == _HEADER or is_paired_secret(name, text[slice(*span)]):
                    yield span
    elif text.startswith(("'", '"'), start) or not _precedes_command(
        operator, prefix, text[start : start + 1]
    ):
        yield from _find_value_spans(text, start, kind, name, operator)


def _precedes_command(operator: str, prefix: str, next_char: str) -> bool:
    """Return whether code follows `operator`: `TOKEN= make`, `$TOKEN || exit`, `echo token: |`."""
    is_pipe = next_char in "|>" and compile_pattern(r"(?:echo|printf) [^\n]*\Z").search(prefix)
    return bool(is_pipe) or operator.startswith("= ") or operator.strip() in ("||", "??")


def _find_value_spans(text: str, start: int, kind: str, name: str, operator: str) -> Iterator[Span]:
    """Yield the secret spans at `start`, or those of a YAML block's one-word lines."""
    line = (
        compile_pattern(_BLOCK).match(text, start)
        if operator != "=" or text[start - 1] != "="
        else None
    )
    if not (line and line["value"] and line["alone"] is not None):
        yield from _find_inline_spans(
            text, line.start("value") if line else start, kind, name, operator
        )
    elif _is_secret_value(kind, line["value"]):
        while line and line["value"] and line["alone"] is not None:
            yield line.span("value")
            line = compile_pattern(_NEXT_LINE).match(text, line.end())


def _find_inline_spans(
    text: str, start: int, kind: str, name: str, operator: str
) -> Iterator[Span]:
    if kind == _COOKIE:
        yield from find_cookie_values(text, start)
        return
    if kind == _HEADER and (scheme := compile_pattern(f"b?{QUOTE}?{_SCHEME}").match(text, start)):
        start, kind, name, operator = scheme.end(), _TOKEN, "HEADER", "="
    if not (found := read_value(text, start)):
        return
    (start, end), is_quoted = found
    value = text[start:end]
    if not _is_secret_value(kind, value):
        return
    if is_quoted:
        if not _is_label(value, kind, name):
            yield start, end
    elif not is_code(value, text[end : end + 2], name, operator):
        yield extend_bare_value(text, (start, end))


def _is_label(value: str, kind: str, name: str) -> bool:
    """Return whether the quoted `value` names or describes a secret: `API_KEY = "x-api-key"`."""
    if not is_natural_text(value):
        return False
    if " " in value:
        return kind == _KEY or bool(compile_pattern(r"(?i)password|secret|[.:?] ?\Z").search(value))
    letters, name_letters = (
        compile_pattern(r"[\W_]").sub("", part).lower() for part in (value, name)
    )
    is_constant_name = value.isupper() and "_" in value
    return is_constant_name or letters in name_letters or (kind == _KEY and len(value) < 16)


def find_cookie_values(text: str, start: int) -> Iterator[Span]:
    """Yield the value of each `name=value` in the cookie list at `start`."""
    if quote := compile_pattern(QUOTE).match(text, start):
        start = quote.end()
    for _ in range(64):
        if not (pair := compile_pattern(_COOKIE_PAIR).match(text, start)):
            return
        value = pair["value"]
        is_setting = len(value) < 16 and is_natural_text(value)
        if not (is_setting or pair["name"].lower() in _COOKIE_ATTRIBUTES or is_placeholder(value)):
            yield pair.span("value")
        start = pair.end()


NAME_RULE = Rule(
    [*_KEYWORDS.split(), *(stem + end for stem in ("sig", "_pat") for end in "=:\"'\\ \t]>|?")],
    _TRIGGER,
    _find_named_secrets,
)
