"""Detect secrets by position: in the arguments of a command, or in a known file format."""

import re
from collections.abc import Iterator
from functools import partial

from colibri.core.masking.names import find_cookie_values
from colibri.core.masking.scanner import NEWLINE, QUOTE, Rule, Span, compile_pattern, make_finder
from colibri.core.masking.values import (
    BARE_CHAR,
    NOT_PLACEHOLDER,
    extend_bare_value,
    is_natural_text,
    is_placeholder,
    read_value,
)

# Any arguments of the same command, including continuation lines.
_ARGUMENTS = r"(?:[^\s|;&\\]{1,512}+|[ \t]{1,64}+|\\{1,4}\r?\n|\\{3,6}n|\\(?!n)){0,96}?(?<=\s)"
_LOGIN_COMMANDS = "docker podman nerdctl buildah skopeo oras registry az oc cf"
_USER = rf"""{QUOTE}?[^\s:"']{{0,64}}+:"""
_PASSWORD_OPTIONS = (
    ("|".join(f"{command} login" for command in _LOGIN_COMMANDS.split()), "-p[ =]?+"),
    ("mysql|mysqldump|mysqladmin|mariadb|7z|unrar", "-p"),
    ("mongo|mongosh|mongodump|mongorestore|twine upload|useradd", "-p "),
    ("redis-cli|valkey-cli", "-a "),
    ("sqlcmd|zip|mosquitto_pub|mosquitto_sub|ipmitool", "-P "),
    ("ldapsearch|ldapadd|ldapmodify|ldapwhoami", "-w "),
    ("ssh-keygen", "-[NP] "),
    ("curl", rf"(?:-[a-zA-Z]{{0,4}}u ?|--(?:proxy-)?user[ =]){_USER}"),
    ("smbclient", rf"-U {QUOTE}?[^\s%]{{1,64}}+%"),
    ("openssl", rf"(?:-k |-pass(?:in|out|word)? {QUOTE}?pass:)"),
    ("gh secret set", "(?:-b|--body)[ =]"),
    ("htpasswd", r"-[a-zA-Z]{0,4}b[a-zA-Z]{0,4} (?:-\w )*+(?:[^\s;&|]{1,128} ){1,2}(?=[^\s;&|])"),
    ("lftp", r"-u [^\s,]{1,64}+,"),
    ("mysqladmin|nmcli", "password "),
    ("rabbitmqctl", r"(?:add_user|change_password) [\w.-]{1,64}+ "),
    ("net user|net use", r"(?:(?<=user )[\w.-]{1,64}+|/user:[^\s;&|]{1,64}+) (?![/*])"),
    ("mc alias set", r"https?://[^\s;&|]{1,128}+ [\w-]{1,64}+ "),
    ("wandb login", r"(?=[0-9a-f]{40}\b)"),
    ("vault login", r"(?![\w-]+=|-)(?=\S*[0-9])"),
)
"""Commands, and the option that precedes their password."""

_LITERAL_NEXT = f"(?={QUOTE})"
_VALUE_PREFIXES = {
    "sshpass -p": " ?",
    "machine ": r"\S{1,256}+\s{1,16}login \S{1,256}+\s{1,16}password ",  # .netrc
    "IDENTIFIED ": rf"(?:WITH \w+ )?BY {_LITERAL_NEXT}",
    "identified by ": rf"(?={QUOTE}\S{{1,128}}{QUOTE}(?:;| with|\Z))",
    " PASSWORD ": _LITERAL_NEXT,
    "with password ": _LITERAL_NEXT,
    "ConvertTo-SecureString ": f"(?:-String )?{_LITERAL_NEXT}",
    "password is generated for ": r"\S{1,64}: ",
    "storePassword ": _LITERAL_NEXT,  # Gradle
    "keyPassword ": _LITERAL_NEXT,
    "SecureString": rf"{QUOTE},(?:\s|{NEWLINE}){{0,64}}+{QUOTE}Value{QUOTE}: ?{_LITERAL_NEXT}",
    "#password": rf"{QUOTE}(?:, ?|\)\.(?:fill|type)\(){_LITERAL_NEXT}",  # browser automation
    "Unseal Key ": r"[0-9]{1,2}: ",
    "Recovery Key ": r"[0-9]{1,2}: ",
}
"""Literal text, and the pattern between it and a secret."""
_SECRET_ARGUMENT_INDEXES = {
    "auth=": 1,
    "auth = ": 1,
    "BasicAuth": 1,
    "DigestAuth": 1,
    ".login": 1,
    "Credential": 1,
    "Credentials": 1,
    "jwt.encode": 1,
    "jwt.decode": 1,
    "jwt.sign": 1,
    "jwt.verify": 1,
    "Fernet": 0,
    "getConnection": 2,
    "mysqli": 2,
    "mysqli_connect": 2,
    "PDO": 2,
}
"""The end of a function's name, and the index of its secret argument."""
_STDIN_READER = (
    r"\| ?(?:sudo -S|(?:sudo )?chpasswd|gh auth login --with-token|(?:[\w-]+ ){1,2}login )"
)
_ECHO = rf"(?:echo(?: -n)?|printf(?: {QUOTE}?%s{QUOTE}?)?) (?:{QUOTE}?\w{{1,32}}:(?=.*chpasswd))?"
_CSV_COLUMN = r"(?i:password|secret|secret[ _]access[ _]key|api[ _]?key|token)"
_CSV_FIELD = r"""(?:"[^"\n]{0,1024}+"|[^,\r\n"\\]{0,1024}+)"""
_CSV_HEADER = (
    r"""(?:\A|(?<=[\n\t"\ufeff])|(?<=\\n))((?:"?\w[\w -]{0,40}+"?,){0,24}+"?[\w -]{0,40})\Z"""
)
_SECRET_DATA = r"(?m)^(?:stringData|data):\r?\n((?:[ ]+[^\n]*+\n?)++)"
_MAX_MANIFEST_CHARS = 8192


def _find_value(prefix: str, text: str, offset: int) -> Iterator[Span]:
    """Yield the literal after `prefix`, a pattern that starts a word at `offset`."""
    starts_word = (
        not text[offset - 1 : offset].isalnum()
        or text[offset] in " ."
        or (text[offset - 2 : offset] == "\\n")
    )
    if starts_word and (match := compile_pattern(prefix).match(text, offset)):
        yield from _find_literal(text, match.end())


def _find_literal(text: str, start: int) -> Iterator[Span]:
    if found := read_value(text, start):
        span, is_quoted = found
        value = text[slice(*span)]
        if not (is_placeholder(value) or value[0] == "-" or value.lower() == "password"):
            yield span if is_quoted else extend_bare_value(text, span)


def _find_piped_password(text: str, offset: int) -> Iterator[Span]:
    """Yield the argument of an `echo` that is piped to a command that reads a password."""
    start = max(0, offset - 2048)
    start = max(start, text.rfind("echo ", start, offset), text.rfind("printf ", start, offset))
    reader = text[offset : offset + 300].partition("\n")[0]
    if " login " in reader and not ("-stdin" in reader or "--with-token" in reader):
        return
    if echo := compile_pattern(_ECHO).match(text, start, offset + 20):
        for span in _find_literal(text, echo.end()):
            if compile_pattern(rf"{QUOTE}? ?").fullmatch(text, span[1], offset):
                yield span


def _find_call_password(argument_index: int, text: str, offset: int) -> Iterator[Span]:
    arguments = rf"[^(]++\((?:[^,()\n]{{1,256}}+, ?){{{argument_index}}}(?=b?{QUOTE})"
    if match := compile_pattern(arguments).match(text, offset):
        for span in _find_literal(text, match.end()):
            if not is_natural_text(text[slice(*span)]):
                yield span


def _find_curl_cookies(text: str, offset: int) -> Iterator[Span]:
    if match := compile_pattern(rf"curl {_ARGUMENTS}(?:-b|--cookie) ").match(text, offset):
        yield from find_cookie_values(text, match.end())


def _find_csv_column(text: str, offset: int) -> Iterator[Span]:
    """Yield the fields of the column whose name follows the comma at `offset`."""
    header = compile_pattern(_CSV_HEADER).search(text, max(0, offset - 300), offset)
    rest = compile_pattern(rf'((?:,"?\w[\w -]{{0,40}}+"?){{1,24}}+)(?={NEWLINE})').match(
        text, offset
    )
    if not (header and header[1] and rest):
        return
    row_pattern = compile_pattern(
        rf"{NEWLINE}(?:{_CSV_FIELD},){{{header[1].count(',') + 1}}}(?P<field>{_CSV_FIELD})"
        rf"""(?:,{_CSV_FIELD}){{{rest[1].count(",") - 1}}}(?={NEWLINE}|\\*"|\Z)"""
    )
    row = rest
    while next_row := row_pattern.match(text, row.end()):
        row, value = next_row, next_row["field"].strip('"')
        if compile_pattern(_CSV_COLUMN).fullmatch(value):  # the next header
            return
        if " " not in value and not is_placeholder(value):
            start = row.start("field") + row["field"].startswith('"')
            yield start, start + len(value)


def _find_manifest_values(text: str, offset: int) -> Iterator[Span]:
    """Yield the values of the Kubernetes Secret whose `kind` is at `offset`."""
    start, end = max(0, offset - _MAX_MANIFEST_CHARS), offset + _MAX_MANIFEST_CHARS
    for boundary in ("\n---", "kind: "):
        start = max(start, text.rfind(boundary, start, offset))
        end = index if (index := text.find(boundary, offset + 1, end)) >= 0 else end
    for block in compile_pattern(_SECRET_DATA).finditer(text, start, end):
        for key in compile_pattern(r"(?m)^ +[\w.-]+: (?=\S+\r?$)").finditer(text, *block.span(1)):
            yield from _find_literal(text, key.end())


def _find_web_key_member(text: str, offset: int) -> Iterator[Span]:
    if '"kty' in text[max(0, offset - 4096) : offset + 4096]:
        yield from make_finder(r'"\w+\W+(?P<secret>[\w-]+)')(text, offset)


CONTEXT_RULES = (
    *(
        Rule(
            [f"{command} " for command in commands.split("|")],
            f"(?:{commands}) ",
            partial(_find_value, f"(?:{commands}) {_ARGUMENTS}{option}"),
        )
        for commands, option in _PASSWORD_OPTIONS
    ),
    *(
        Rule([text.lower()], text, partial(_find_value, text + pattern))
        for text, pattern in _VALUE_PREFIXES.items()
    ),
    Rule(["curl "], "curl ", _find_curl_cookies),
    Rule(["sudo -s", "chpasswd", "login "], _STDIN_READER, _find_piped_password),
    *(
        Rule([f"{name.lower()}("], re.escape(f"{name}("), partial(_find_call_password, index))
        for name, index in _SECRET_ARGUMENT_INDEXES.items()
    ),
    Rule(["pass", "secret", "key", "token"], rf',"?{_CSV_COLUMN}"?[,\r\n\\]', _find_csv_column),
    Rule(["kind: secret"], r"kind: Secret\s", _find_manifest_values),
    Rule(
        ["bearer "],
        r"Bearer [\w.~+/-]{16}",
        make_finder(r"Bearer (?=[\w.~+/-]{0,64}[0-9])(?P<secret>[\w.~+/-]{16,}=*)"),
    ),
    Rule(  # .pgpass
        [":543", ":643", ":*:"],
        r":(?:[56]43[0-9]|\*):[\w*-]",
        make_finder(
            rf"(?<=[\w*]):[0-9*]+:[\w*-]{{1,64}}:[\w*.@-]{{1,64}}:{NOT_PLACEHOLDER}"
            rf"(?P<secret>{BARE_CHAR}++)"
        ),
    ),
    Rule(  # the private members of a JSON Web Key
        ["kty"],
        r'"(?:k|d|p|q|dp|dq|qi)\\?": ?\\?"[\w-]{40}',
        _find_web_key_member,
    ),
    Rule(
        ["jdbc:oracle:"],
        "jdbc:oracle:",
        make_finder(rf"jdbc:oracle:\w+:\w+/{NOT_PLACEHOLDER}(?P<secret>[^\s@]{{1,128}}+)@"),
    ),
    Rule(  # a password hash in /etc/shadow or .htpasswd
        [":$"],
        r":\$(?:[156y]|2[aby]|apr1)\$",
        make_finder(r":(?P<secret>\$\w+\$[\w$./=]{20,})"),
    ),
)
