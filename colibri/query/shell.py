"""Parse a shell script into its simple commands with tree-sitter-bash. Nothing is executed.

Every branch and function body counts as executed. Scripts passed to `sh -c` or `eval`, and the
commands of `find -exec`, are included.
"""

import posixpath
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from colibri.core.file_edits import get_script as get_script
from colibri.core.file_edits import is_shell as is_shell

if TYPE_CHECKING:
    from tree_sitter import Language, Node

SHELLS = frozenset({"sh", "bash", "zsh", "dash", "ksh", "fish"})

_MAX_NESTED_SCRIPTS = 8
_MAX_VALUE_CHARS = 4096
"""A variable or directory over this length is treated as unknown, since each use copies it."""
_MAX_VARIABLES = 256
_MAX_PIPES = 5000
_MAX_RESCANNED_CHARS = 300_000_000
"""The grammar takes quadratic time in a pipeline's length, and rescans a line at each `$`."""
_WRAPPER_VALUE_OPTIONS = {
    "sudo": ("-u", "-g", "-h", "-p", "-C", "-D", "-R", "-T", "-U", "--user", "--group"),
    "doas": ("-u", "-C"),
    "env": ("-u", "-C", "--unset", "--chdir"),
    "nice": ("-n",),
    "timeout": ("-k", "-s", "--signal", "--kill-after"),
    "xargs": ("-a", "-d", "-E", "-I", "-L", "-n", "-P", "-s"),
    **dict.fromkeys(("builtin", "command", "exec", "nohup", "setsid", "stdbuf", "time"), ()),
}
"""Programs that run their arguments as a command, and their options that take a value."""
_SUBSTITUTIONS = ("command_substitution", "process_substitution")
_REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")
_ASSIGNMENT = re.compile(r"\w+=")
_VARIABLE = re.compile(r"\$\{?(\w+)\}?")
_ESCAPE = re.compile(r"\\\n|\\(.)")
_QUOTED_ESCAPE = re.compile(r'\\\n|\\([$`"\\])')
_ESCAPED_CODE_POINT = re.compile(r"\+u((?:0[0-9a-f]|10)[0-9a-f]{4})")
_NON_ASCII = re.compile(r"[^\x00-\x7f]|\+(?=u[0-9a-f]{6})")
_ABSOLUTE_PATH = re.compile(r"/|~(?:/|\Z)|[A-Za-z]:[/\\]")


class Word(NamedTuple):
    text: str
    """Without quotes. `$HOME` becomes `~`, and a variable that the script set becomes its value."""
    is_literal: bool = True
    """False if `text` still has an expansion, as written. Globs and braces count as literal."""


class Redirection(NamedTuple):
    """A redirection to or from a file. Duplications such as `2>&1` are omitted."""

    operator: str
    target: Word

    @property
    def is_output(self) -> bool:
        return ">" in self.operator


class Command(msgspec.Struct, kw_only=True, eq=False):
    words: list[Word]
    """The program and its arguments, without assignments and wrappers. Empty for `> file`."""
    wrappers: list[str]
    """The programs that run this command, such as `sudo` or `xargs`."""
    redirections: list[Redirection]
    """Includes the redirections of the enclosing compound commands."""
    cwd: str | None
    """The working directory after any earlier `cd`, or None if it is unknown."""
    stdin: str | None
    """The text of a here-document or here-string."""
    piped_from: list["Command"]
    """The commands of the previous pipeline stage."""
    substitutions: list["Command"] = []
    """The commands in its `$(...)` and `<(...)` arguments."""
    is_parsed: bool = True
    """False if this represents a whole script that is too complex to parse. It has no words."""

    @property
    def program(self) -> str:
        return self.words[0].text.rpartition("/")[2] if self.words else ""

    @property
    def arguments(self) -> list[str]:
        return [word.text for word in self.words[1:]]

    def resolve_path(self, word: Word) -> str | None:
        return join_path(self.cwd, word.text) if word.is_literal else None


def join_path(cwd: str | None, path: str) -> str | None:
    """Return `path` normalized against `cwd`, or None if unknown. `~` is not expanded."""
    if not _ABSOLUTE_PATH.match(path):
        if cwd is None:
            return None
        path = posixpath.join(cwd, path)
    return posixpath.normpath(path)


def parse_call(tool: str, input: Any, cwd: str = "") -> list[Command]:
    """Return the commands of a tool call that ran in `cwd`, or [] if it is not a shell call."""
    if not (script := get_script(tool, input)):
        return []
    for field in ("workdir", "dir_path", "directory", "cwd") if isinstance(input, dict) else ():
        if isinstance(directory := input.get(field), str) and directory:
            return parse_script(script, join_path(cwd, directory))
    return parse_script(script, cwd)


@lru_cache(maxsize=1)  # flags and modified paths parse the same script in turn
def parse_script(script: str, cwd: str | None = "") -> list[Command]:
    """Return every simple command of `script` in source order. Syntax errors are skipped.

    With the default `cwd`, directories are relative to the one in which the script starts. Do not
    modify the result, which is cached.
    """
    walker = _ScriptWalker()
    walker.pending += walker.visit_script(script, _Context(_Shell(cwd, {}), [], [], [], []))
    while walker.pending:  # not recursive: `a && b && ...` nests as deep as it is long
        walker.pending += reversed(list(walker.visit_node(*walker.pending.pop())))
    return walker.commands


@cache
def _load_language() -> "Language":
    import tree_sitter_bash
    from tree_sitter import Language

    return Language(tree_sitter_bash.language())


def _parse_tree(script: str) -> "Node":
    from tree_sitter import Parser

    # The grammar's scanner passes code points to C's isdigit, which crashes on large ones.
    escaped = _NON_ASCII.sub(lambda match: f"+u{ord(match[0]):06x}", script)
    return Parser(_load_language()).parse(escaped.encode()).root_node


def _decode_text(data: bytes) -> str:
    if "+u" not in (text := data.decode()):
        return text
    return _ESCAPED_CODE_POINT.sub(lambda match: chr(int(match[1], 16)), text)


def _get_text(node: "Node") -> str:
    return _decode_text(node.text or b"")


class _Shell:
    """The state of one shell process."""

    def __init__(self, cwd: str | None, variables: dict[str, Word]) -> None:
        self.cwd, self.variables = cwd, variables

    def fork_subshell(self) -> "_Shell":
        return _Shell(self.cwd, self.variables.copy())

    def set_variable(self, name: str, value: Word) -> None:
        self.variables.pop(name, None)
        is_known = value.is_literal and len(value.text) <= _MAX_VALUE_CHARS
        if is_known and len(self.variables) < _MAX_VARIABLES:
            self.variables[name] = value

    def change_directory(self, command: Command) -> None:
        operands = [word for word in command.words[1:] if word.text not in ("-L", "-P", "--")]
        target = operands[0] if operands else Word("~")
        is_known = command.program != "popd" and target.text != "-"
        cwd = command.resolve_path(target) if is_known else None
        self.cwd = cwd if cwd and len(cwd) <= _MAX_VALUE_CHARS else None

    def expand_word(self, node: "Node") -> Word:
        if node.type == "concatenation":
            return _join_words([self.expand_word(child) for child in node.children])
        if node.type in _SUBSTITUTIONS:
            return Word("$(...)", False)
        text = _get_text(node)
        if node.type in ("word", "number", "brace_expression") or not node.is_named:
            return Word(_ESCAPE.sub(r"\1", text) if "\\" in text else text)
        if node.type == "raw_string":
            return Word(text[1:-1])
        if node.type == "ansi_c_string":
            return Word(text[2:-1], "\\" not in text)
        if node.type == "string":
            return self._expand_string(node)
        if variable := _VARIABLE.fullmatch(text):
            if variable[1] in self.variables:
                return self.variables[variable[1]]
            if variable[1] == "HOME":
                return Word("~")
            if variable[1] == "PWD" and self.cwd:
                return Word(self.cwd)
        return Word(text[:_MAX_VALUE_CHARS], False)

    def _expand_string(self, node: "Node") -> Word:
        data, offset, parts = node.text or b"", 1, []

        def add_literal(end: int | None) -> None:
            parts.append(Word(_QUOTED_ESCAPE.sub(r"\1", _decode_text(data[offset:end]))))

        for child in node.named_children:
            if child.type != "string_content":
                # The grammar includes the whitespace before an expansion in its node.
                start = child.start_byte - node.start_byte
                add_literal(data.find(b"$", start) if data[start : start + 1].isspace() else start)
                parts.append(self.expand_word(child))
                offset = child.end_byte - node.start_byte
        add_literal(-1 if data.endswith(b'"') else None)
        return _join_words(parts)


def _join_words(parts: list[Word]) -> Word:
    return Word("".join(part.text for part in parts), all(part.is_literal for part in parts))


class _Context(NamedTuple):
    shell: _Shell
    inputs: list[Command]
    outputs: list[Command]
    """Collects the commands that write to one pipe or substitution."""
    redirects: list["Node"]
    """The redirections of the statement that this node ends."""
    inherited: list[Redirection]
    depth: int = 0


_Visit = tuple["Node", _Context]


class _ScriptWalker:
    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.pending: list[_Visit] = []

    def visit_script(self, script: str, context: _Context) -> Iterator[_Visit]:
        rescanned_chars = sum(len(line) * line.count("$") for line in script.split("\n"))
        if (
            context.depth <= _MAX_NESTED_SCRIPTS
            and script.count("|") <= _MAX_PIPES
            and rescanned_chars <= _MAX_RESCANNED_CHARS
        ):
            yield _parse_tree(script), context
        else:
            yield from self._visit_command([], context)
            self.commands[-1].is_parsed = False

    def visit_node(self, node: "Node", context: _Context) -> Iterator[_Visit]:
        """Handle `node`, and yield the nodes to visit next, in order."""
        kind, children = node.type, node.named_children
        if kind == "command":
            yield from self._visit_command(children, context)
        elif kind == "redirected_statement":
            yield from self._visit_redirected(node, context)
        elif kind in ("list", "pipeline", "negated_command"):
            # The grammar attaches the last command's redirections to the whole list or pipeline.
            stage = context
            for child in children:
                is_last = child == children[-1]
                stage = stage._replace(redirects=context.redirects if is_last else [])
                if kind == "pipeline":
                    outputs = context.outputs if is_last else []
                    stage = stage._replace(shell=context.shell.fork_subshell(), outputs=outputs)
                yield child, stage
                if kind == "pipeline":
                    stage = stage._replace(inputs=stage.outputs)
        else:
            shell = context.shell
            if kind == "variable_assignment" and children:
                value = shell.expand_word(children[1]) if children[1:] else Word("")
                is_append = any(child.type == "+=" for child in node.children[:2])
                shell.set_variable(_get_text(children[0]), Word("", False) if is_append else value)
            elif kind == "for_statement" and children:
                shell.set_variable(_get_text(children[0]), Word("", False))
            elif kind in ("subshell", "function_definition", *_SUBSTITUTIONS):
                context = context._replace(shell=shell.fork_subshell())
            if context.redirects:
                redirections = _read_redirects(context.redirects, shell)[0]
                inherited = (context.inherited + redirections)[-_MAX_VARIABLES:]
                children = [*context.redirects, *children]
                context = context._replace(redirects=[], inherited=inherited)
            yield from ((child, context) for child in children if child.child_count)

    def _visit_redirected(self, node: "Node", context: _Context) -> Iterator[_Visit]:
        redirects = [child for child in node.named_children if child.type in _REDIRECTS]
        # The rest of a here-document's first line is a child of its redirection.
        rest = [
            child
            for redirect in redirects
            if redirect.type == "heredoc_redirect"
            for child in redirect.named_children
            if child.type == "pipeline" or child == redirect.child_by_field_name("right")
        ]
        outputs = [] if any(child.type == "pipeline" for child in rest) else context.outputs
        stage = context._replace(redirects=redirects + context.redirects, outputs=outputs)
        if body := node.child_by_field_name("body"):
            yield body, stage
        else:
            yield from self._visit_command([], stage)
        for child in rest:
            inputs = outputs if child.type == "pipeline" else context.inputs
            yield child, context._replace(redirects=[], inputs=inputs)

    def _visit_command(self, children: list["Node"], context: _Context) -> Iterator[_Visit]:
        shell = context.shell
        redirects = [child for child in children if child.type in _REDIRECTS] + context.redirects
        redirections, stdin, trailing_nodes = _read_redirects(redirects, shell)
        word_nodes = [
            child.children[0] if child.type == "command_name" and child.children else child
            for child in children
            if child.type not in (*_REDIRECTS, "variable_assignment", "comment")
        ]
        words, wrappers = _strip_wrappers(list(map(shell.expand_word, word_nodes + trailing_nodes)))
        command = Command(
            words=words,
            wrappers=wrappers,
            redirections=context.inherited + redirections,
            cwd=shell.cwd,
            stdin=stdin,
            piped_from=context.inputs,
        )
        self.commands += [command, *_list_find_commands(command)]
        context.outputs.append(command)
        for node in _find_substitutions([*children, *context.redirects]):
            is_output = node.children[0].type == ">("
            inputs, outputs = ([command], []) if is_output else ([], command.substitutions)
            yield node, _Context(shell.fork_subshell(), inputs, outputs, [], [], context.depth)
        if command.program in ("cd", "pushd", "popd"):
            shell.change_directory(command)
        elif script := _get_nested_script(command):
            shell = shell if command.program == "eval" else shell.fork_subshell()
            nested = context._replace(shell=shell, redirects=[], depth=context.depth + 1)
            yield from self.visit_script(script, nested)


def _read_redirects(
    nodes: list["Node"], shell: _Shell
) -> tuple[list[Redirection], str | None, list["Node"]]:
    """Return the file redirections, the inline input, and the arguments that follow them."""
    redirections, stdin, arguments, nodes = [], None, [], nodes.copy()
    for node in nodes:
        if node.type == "heredoc_redirect":
            nodes += node.children_by_field_name("redirect")
            arguments += node.children_by_field_name("argument")
            stdin = "".join(_get_text(c) for c in node.children if c.type == "heredoc_body")
        elif node.type == "herestring_redirect":
            stdin = shell.expand_word(node.children[-1]).text
        elif targets := node.children_by_field_name("destination"):
            operator = next((child.type for child in node.children if not child.is_named), "")
            if not (operator.endswith("&") and targets[0].type == "number"):
                redirections.append(Redirection(operator, shell.expand_word(targets[0])))
            arguments += targets[1:]
    return redirections, stdin, arguments


def _find_substitutions(nodes: list["Node"]) -> Iterator["Node"]:
    pending = nodes[::-1]
    while pending:
        if (node := pending.pop()).type in _SUBSTITUTIONS:
            yield node
        elif node.type not in ("command", "pipeline", "list", "redirected_statement"):
            pending += node.named_children[::-1]


def _strip_wrappers(words: list[Word]) -> tuple[list[Word], list[str]]:
    """Split `sudo -u me env A=1 rm x` into the words `rm x` and the wrappers `sudo` and `env`."""
    start, wrappers = 0, []
    while start < len(words):
        name, index = posixpath.basename(words[start].text), start + 1
        if name not in _WRAPPER_VALUE_OPTIONS:
            break
        while index < len(words) and (
            words[index].text.startswith("-") or _ASSIGNMENT.match(words[index].text)
        ):
            index += 2 if words[index].text in _WRAPPER_VALUE_OPTIONS[name] else 1
        index += name == "timeout"  # the duration
        is_lookup = name == "command" and index > start + 1  # `command -v rm` runs nothing
        if is_lookup or index >= len(words):
            break
        wrappers.append(name)
        start = index
    return words[start:], wrappers


def _list_find_commands(command: Command) -> Iterator[Command]:
    words: list[Word] | None = None
    for word in command.words if command.program == "find" else ():
        if words is None:
            words = [] if word.text in ("-exec", "-execdir", "-ok") else None
        elif word.text in (";", "+"):
            words, wrappers = _strip_wrappers(words)
            yield msgspec.structs.replace(command, words=words, wrappers=["find", *wrappers])
            words = None
        else:
            words.append(Word(word.text, word.is_literal and "{}" not in word.text))


def _get_nested_script(command: Command) -> str | None:
    arguments = command.arguments
    if command.program == "eval":
        return " ".join(arguments)
    if command.program not in SHELLS:
        return None
    for index, argument in enumerate(arguments[:-1]):
        if re.fullmatch(r"-[a-z]*c[a-z]*", argument[:16]):
            return arguments[index + 1]
    return command.stdin if all(argument.startswith("-") for argument in arguments) else None
