"""Read a value from text, and distinguish a literal from code, prose and placeholders."""

from colibri.core.masking.scanner import MASK, Span, compile_pattern

NOT_PLACEHOLDER = r"(?!\$[{(]|\$[A-Z_][A-Z_0-9]*\b|[<{*]|%[(sv]|\[masked\])"

_PLACEHOLDER = (
    r"\$[{(]|\$(?:env:)?[A-Z_][A-Z_0-9]*\Z|\$[a-z_][a-zA-Z_]*\Z|\$[0-9]\Z|\$\w+(?:->|\[)"
    r"|-?0x[0-9a-fA-F]{1,8}\Z|#?\{[\w{. ]*[}\[(!:]|<[\w .|-]+>"
    r"|%[(]|%[-+#.0-9]*[a-z](?![A-Za-z0-9])|%\w+%|[*.]{3}|-----|\[masked\]|[\W_]+\Z"
    r"|(?:~|\.{1,2})/|/(?:run|etc|var|home|usr|tmp|opt|dev|path|Users)/|(?:https?|op|file)://"
    r"|.{0,40}(?:\.\.\.|…|\*\*\*)\W*\Z|(?i:[\w-]{0,12}x{3,}\Z|(?:\w+[_-])?your[_ -]|\W?redacted)"
    r"|my[_-][a-z]+[_-](?:secret|key|token)\Z|[0-9]+(?:\.[0-9]+){2,}\Z"
    r"|[\w.:-]{0,24}(?:\$?\{[\w.]*\}|%s|\$\()"
)
# After an operator, a command or a parameter starts; other text continues a password.
_COMMAND = (
    r"""[\s"'\\;&|./~$({`]|\Z|[\w-]{1,32}=|[\w.-]{1,32} +[^\s#]"""
    r"""|(?:[a-z_-]{1,32}+[0-9]{0,3}+|[A-Z][a-z]+-\w+)(?:[./]\w+)*+(?![^\s;&|<>)"'\\])"""
)
SHELL_OPERATOR = rf"(?:\$[({{]|[&;,|<>](?:{_COMMAND}))"
BARE_CHAR = rf"""(?:(?!{SHELL_OPERATOR})(?:[^\s"'`\\]|\\(?=[A-Zac-mopqsvwyz1-9])))"""
"""One character of an unquoted value, which ends before a shell operator or a substitution."""
_QUOTED = r"""[bru@]?(?P<quote>\\{0,7}["'`])(?P<value>(?:(?!(?<!\\)(?P=quote))[^\n])*+)"""
_EXPRESSION = (
    r"[&*!@-]{0,2}[A-Za-z_$][\w$]*+(?:[(\[<{]|(?:\??\.|::|->)[A-Za-z_])|[(\[{|>]|[A-Z_]+[)\]}]*\Z"
    r"|[&*!@:][A-Za-z_]+[)\]}]*\Z"
)
_CALL = (
    r"[a-z_][a-z_.]*[(\[](?:[A-Za-z_.]*(?:\Z|[,=(\[]|[)\]]+(?:\Z|[.,]))|[0-9]+[)\]]\Z)"
    r"|(?:os|process|self|settings|env|config)\."
)
TYPE_NAME = r"[\w.]*(?:Key|Token|Secret|Password|Str|Bytes|Types?|(?:Key|Token)T)"
_KEYWORDS = (
    "none null nil undefined true false yes no on off required optional await new not lambda the "
    "a an if in is or and of to for with as from that str string bytes bool boolean int number any "
    "unknown object text function callable list dict tuple inherit include omit return foo bar"
)
_CODE_WORDS = frozenset(_KEYWORDS.split())


def is_placeholder(value: str) -> bool:
    """Return whether `value` is a variable, a template, a path, a keyword or an elision."""
    return (
        not value
        or value.lower().rstrip("?.") in _CODE_WORDS
        or bool(compile_pattern(_PLACEHOLDER).match(value))
    )


def is_natural_text(value: str) -> bool:
    """Return whether `value` is only words, like `STRING_LITERAL` or `<|endoftext|>`."""
    return bool(
        compile_pattern(
            r"[\W_]*+(?:(?:[A-Z]?[a-z]{2,15}+(?![a-z])|[A-Z]{2,15}+(?![A-Z]))[\W_]*+){1,8}+"
        ).fullmatch(value)
    )


def is_random(text: str) -> bool:
    """Return whether `text` is probably random, unlike words in camelCase or snake_case."""
    sample = text[:128]
    word_chars = sum(map(len, compile_pattern(r"[A-Z]?[a-z]{3,}|[A-Z]{5,}").findall(sample)))
    part_count = len(compile_pattern(r"[A-Z]?[a-z]+|[A-Z]+|[0-9]+").findall(sample))
    return len(set(sample)) >= 8 and (
        word_chars < len(sample) * 0.6 or part_count > len(sample) * 0.3
    )


def read_value(text: str, start: int) -> tuple[Span, bool] | None:
    """Return the span of the value at `start` and whether it is quoted, or None without a value.

    An unquoted value is cut at 128 characters: `extend_bare_value` reads the rest.
    """
    if quoted := compile_pattern(_QUOTED).match(text, start):
        value, quote = quoted["value"], quoted["quote"]
        has_syntax = compile_pattern(r"[\s;&|`<>]|\$\(").search(value)
        line = text[max(0, start - 256) : start].rpartition("\n")[2]
        if quote == "`" and (has_syntax or not line.endswith(" ")):  # a command substitution
            return None
        is_closing_quote = (line.count(quote) - line.count("\\" + quote)) % 2 == 1
        if value[:1] in " ,;)+:" or (is_closing_quote and (has_syntax or value[0] in "]}.%")):
            return None
        has_substitution = compile_pattern(r"\$\(.*\)|`.*`").search(value, 0, 512)
        is_literal = not has_substitution or (quote[-1] == "'" and " " not in value)
        if is_literal and text.startswith(quote, quoted.end()):
            return quoted.span("value"), True
        start = quoted.start("value")
    bare = compile_pattern(BARE_CHAR + "{1,128}+").match(text, start)
    return (bare.span(), False) if bare and not text.startswith(MASK, start) else None


def extend_bare_value(text: str, span: Span) -> Span:
    """Return the whole unquoted value that starts with `span`, without enclosing brackets."""
    rest = compile_pattern(BARE_CHAR + "++").match(text, span[1])
    start, end = span[0], rest.end() if rest else span[1]
    value = text[start:end]
    if not compile_pattern(r"[(\[{]").search(value):
        end = start + len(value.rstrip(")]}"))
    return start, end


def is_code(value: str, following: str, name: str, operator: str) -> bool:
    """Return whether the unquoted `value` is an expression or prose, not shell or YAML data.

    `following` is the text after `value`, and `operator` is the text between `name` and `value`.
    """
    word = value.rstrip(")]}:.")
    if word.lower() in _CODE_WORDS or (word.lstrip("-").isdigit() and len(word) < 4):
        return True
    if value[0] == "-" and (name[0] == "-" or len(value) < 8):  # the next flag, or an item
        return True
    if operator == "=" and (name.isupper() or name[0] == "-"):  # the environment, or a flag
        is_argument = following[:1] == "," or word != value
        is_name = name[0] == "-" and word.isupper() and is_natural_text(word)  # --token TOKEN
        return bool(
            compile_pattern(_CALL).match(value)
            or is_name
            or (is_argument and is_natural_text(word))
        )
    if compile_pattern(TYPE_NAME).fullmatch(word):
        return True
    digit_count = sum(map(str.isdigit, word))
    if compile_pattern(_EXPRESSION).match(value) and (
        digit_count < 3 or compile_pattern(r"[\w.:>&*!@$-]*[(\[{]").match(value)
    ):
        return True
    is_sentence = bool(compile_pattern(r" [\w(|=]").match(following))
    if not word.isidentifier():
        return is_sentence and operator != "=" and is_natural_text(word)
    if operator == ":" and word.isalpha():  # a path of names, as in passwd:uid
        return True
    if digit_count >= (3 if "_" in word else 2) and not compile_pattern(
        r"(?i)[a-z_]*(?:int|sha|base|utf|x|rsa|aes|ed)[0-9]+[a-z_]*"
    ).fullmatch(word):
        return False
    # A single identifier is a variable if its name or its context indicates code.
    has_secret_stem = compile_pattern(r"(?i)pass|pw|secret|key|token|cred|auth").search(word)
    is_reference = word.lower() in (name.lower(), "pw", "pwd", "key", "token", "password") or (
        has_secret_stem and "_" in word
    )
    has_spaced_operator = operator.strip() != ":" and operator != "="
    is_continued = following[:1] == ";" or (is_sentence and is_natural_text(word))
    is_word = not digit_count and (len(word) < 20 or is_natural_text(word))
    return bool(
        is_reference
        or (has_spaced_operator and (is_word or "_" in word or len(word) < 8))
        or (is_word and (word != value or following[:1] == ","))
        or (is_continued and operator != "=")
    )
