"""Edit a JSON or TOML settings file in place, preserving its comments, key order and formatting."""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from difflib import unified_diff
from functools import reduce
from operator import delitem, getitem, setitem
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit
from tomlkit.exceptions import TOMLKitError

from colibri.core.errors import Conflict, InvalidParams
from colibri.core.masking import mask_secrets
from colibri.store.files import make_private_directory, translate_file_errors, write_atomically

JsonPath = tuple[str | int, ...]

_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENTS = re.compile(rf"({_STRING})|//[^\r\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_TRAILING_COMMAS = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])")
_SEPARATORS = re.compile(r"[\s,:]*")
_BOM = "\ufeff"


class _Item(NamedTuple):
    """An object member or array element, with its character offsets."""

    key: str | int
    start: int
    value_start: int
    end: int


def _blank_matches(text: str, pattern: re.Pattern[str]) -> str:
    """Replace matches of `pattern` outside strings with spaces, preserving all offsets."""
    return pattern.sub(lambda match: match[1] or re.sub(r"[^\r\n]", " ", match[0]), text)


class SettingsFile(ABC):
    """A host's settings. Edits stay in memory until `save`."""

    data: dict[str, Any]
    _text: str
    _object_term: str

    def __init__(self, path: Path) -> None:
        self.path = path
        self.original_text = self._read_text()
        text = self.original_text.removeprefix(_BOM)
        self._bom = _BOM * self.original_text.startswith(_BOM)
        self._newline = "\r\n" if "\r\n" in text else "\n"
        self._parse_original(text)
        self._original_data = self.data

    @abstractmethod
    def _parse_original(self, text: str) -> None:
        """Set `data` and `_text` from the file's text, which is empty for a missing file."""

    @abstractmethod
    def set_value(self, json_path: JsonPath, value: Any) -> None:
        """Set `json_path` to `value`, creating missing parents. An index past the end appends."""

    @abstractmethod
    def remove_value(self, json_path: JsonPath) -> None:
        """Remove the value at `json_path`, which must exist."""

    @property
    def edited_text(self) -> str:
        return self.original_text if self.data == self._original_data else self._bom + self._text

    @property
    def is_modified(self) -> bool:
        return self.edited_text != self.original_text

    def format_diff(self) -> str:
        """Return only the changed lines, masked, because settings hold other programs' secrets."""
        old, new = (mask_secrets(t).splitlines() for t in (self.original_text, self.edited_text))
        return "\n".join(list(unified_diff(old, new, n=0, lineterm=""))[2:])

    def get_container(self, json_path: JsonPath, expected_type: type[Any]) -> Any:
        """Return the container at `json_path`, empty if missing. Reject any other type."""
        if not json_path:
            return self.data
        parent, key = self.get_parent(json_path), json_path[-1]
        value = parent.get(key) if isinstance(parent, dict) else parent[key]
        if value is not None and not isinstance(value, expected_type):
            raise InvalidParams(
                f"In {self.path}, {'.'.join(map(str, json_path))} must be "
                f"{self._object_term if expected_type is dict else 'an array'}; fix it. "
                "No file was modified."
            )
        return value or expected_type()

    def get_parent(self, json_path: JsonPath) -> Any:
        return self.get_container(json_path[:-1], dict if isinstance(json_path[-1], str) else list)

    def get_value(self, keys: tuple[str, ...]) -> Any:
        """Return the value under the nested `keys`, or None if it is missing."""
        return self.get_parent(keys).get(keys[-1])

    def save(self) -> None:
        """Replace the file atomically, preserving its mode and any symbolic link to it."""
        if not self.is_modified:
            return
        target = Path(os.path.realpath(self.path))
        with translate_file_errors(f"write {self.path}"):
            make_private_directory(target.parent)
            if self._read_text() != self.original_text:
                raise Conflict(f"{self.path} was modified concurrently; run the command again.")
            mode = target.stat().st_mode if target.exists() else None
            write_atomically(target, [self.edited_text.encode()])
            if mode:
                target.chmod(mode)

    def _read_text(self) -> str:
        with translate_file_errors(f"read {self.path}"):
            try:
                return self.path.read_bytes().decode() if self.path.exists() else ""
            except UnicodeDecodeError:
                raise InvalidParams(f"{self.path} is not UTF-8 text; save it as UTF-8.") from None


class JsonSettings(SettingsFile):
    """A JSON file that may contain comments and trailing commas."""

    _object_term = "a JSON object"

    def _parse_original(self, text: str) -> None:
        if not _blank_matches(text, _COMMENTS).strip():
            text = (text.rstrip() + self._newline).lstrip() + "{}" + self._newline
        self._load_text(text)
        indent = re.search(r'\n([ \t]+)"', self._strict_json)
        self._indent = indent[1] if indent else "  "

    def set_value(self, json_path: JsonPath, value: Any) -> None:
        parent, key, depth = self._find_item(json_path[:-1]), json_path[-1], len(json_path)
        if parent is None or self._strict_json.startswith("null", parent.value_start):
            self.set_value(json_path[:-1], {key: value} if isinstance(key, str) else [value])
        elif not (item := self._find_item(json_path)):
            label = f"{json.dumps(key)}: " if isinstance(key, str) else ""
            self._append_item(parent, label + self._format_value(value, depth), depth)
        elif json.loads(self._strict_json[item.value_start : item.end]) != value:
            self._replace_span(item.value_start, item.end, self._format_value(value, depth))

    def _append_item(self, parent: _Item, item_text: str, depth: int) -> None:
        text, bracket, siblings = self._text, parent.end - 1, self._list_items(parent)
        offset = len(text[:bracket].rstrip())  # after any comment on the last item
        suffix = "" if "\n" in text[offset:bracket] else self._format_line_break(depth - 1)
        last_end = siblings[-1].end if siblings else offset
        has_trailing_comma = "," in self._uncommented[last_end:bracket]
        prefix = "," * (bool(siblings) and not has_trailing_comma) + text[last_end:offset]
        line = self._format_line_break(depth) + item_text + "," * has_trailing_comma
        self._replace_span(last_end, offset, prefix + line + suffix)

    def remove_value(self, json_path: JsonPath) -> None:
        """Remove the value at `json_path`, with its comma and its line."""
        parent, item = self._find_item(json_path[:-1]), self._find_item(json_path)
        assert parent
        assert item
        text, bracket = self._text, parent.end - 1
        start = len(text[: item.start].rstrip())
        follows_comment = text[start - 1] != self._uncommented[start - 1]
        if follows_comment and "\n" not in text[item.end : bracket]:
            start = item.start  # keep the line break that terminates the comment
        if comma := re.compile(r"\s*,").match(self._uncommented, item.end):
            if follows_comment and not text[comma.end() :].lstrip(" \t").startswith(("\r", "\n")):
                start = item.start
            self._replace_span(start, comma.end(), text[item.end : comma.end() - 1])
        elif len(items := self._list_items(parent)) > 1:
            comma_offset = self._uncommented.index(",", items[-2].end)
            self._replace_span(comma_offset, item.end, text[comma_offset + 1 : start])
        elif text[parent.value_start + 1 : start].strip() or text[item.end : bracket].strip():
            self._replace_span(start, item.end, "")
        else:
            self._replace_span(start, bracket, "")

    def _load_text(self, text: str) -> None:
        self._text, self._uncommented = text, _blank_matches(text, _COMMENTS)
        self._strict_json = _blank_matches(self._uncommented, _TRAILING_COMMAS)
        try:
            self.data = json.loads(self._strict_json)
        except (ValueError, RecursionError) as error:
            raise InvalidParams(
                f"{self.path} is not valid JSON ({error}); fix it. No file was modified."
            ) from None
        if not isinstance(self.data, dict):
            raise InvalidParams(f"{self.path} must contain a JSON object. No file was modified.")

    def _replace_span(self, start: int, end: int, replacement: str) -> None:
        self._load_text(self._text[:start] + replacement + self._text[end:])

    def _find_item(self, json_path: JsonPath) -> _Item | None:
        if not json_path:
            start = self._strict_json.index("{")
            return _Item("", start, start, self._strict_json.rindex("}") + 1)
        parent = self._find_item(json_path[:-1])
        return parent and {item.key: item for item in self._list_items(parent)}.get(json_path[-1])

    def _list_items(self, parent: _Item) -> list[_Item]:
        text, decode = self._strict_json, json.JSONDecoder().raw_decode
        items: list[_Item] = []
        end, bracket = parent.value_start + 1, text[parent.value_start]
        while bracket in "{[" and (start := self._skip_separators(end)) < parent.end - 1:
            key, end = decode(text, start) if bracket == "{" else (len(items), start)
            end = decode(text, value_start := self._skip_separators(end))[1]
            items.append(_Item(key, start, value_start, end))
        return items

    def _skip_separators(self, offset: int) -> int:
        match = _SEPARATORS.match(self._strict_json, offset)
        return match.end() if match else offset

    def _format_line_break(self, depth: int) -> str:
        return self._newline + self._indent * depth

    def _format_value(self, value: Any, depth: int) -> str:
        return json.dumps(value, indent=self._indent).replace("\n", self._format_line_break(depth))


class TomlSettings(SettingsFile):
    """A TOML file. Only the keys of tables can be edited, not the elements of arrays."""

    _object_term = "a table"

    def _parse_original(self, text: str) -> None:
        try:
            self._text, self.data = text, tomlkit.parse(text).unwrap()
        except (TOMLKitError, RecursionError) as error:
            raise InvalidParams(
                f"{self.path} is not valid TOML ({error}); fix it. No file was modified."
            ) from None

    def set_value(self, json_path: JsonPath, value: Any) -> None:
        if len(json_path) > 1 and json_path[-2] not in self.get_parent(json_path[:-1]):
            self.set_value(json_path[:-1], {json_path[-1]: value})
        elif self.get_parent(json_path).get(json_path[-1]) != value:
            # Under dotted keys, a new table's header would capture the keys that follow it.
            forms = [value, tomlkit.item([0, value])[1]]  # the second is an inline table
            self._apply_edit(json_path, [lambda t, k, f=form: setitem(t, k, f) for form in forms])

    def remove_value(self, json_path: JsonPath) -> None:
        ending = self._text[len(self._text.rstrip("\r\n")) :]
        self._apply_edit(json_path, [delitem])
        # A removed last table would leave the blank line that preceded it.
        self._text = (text := self._text.rstrip("\r\n")) and text + ending

    def _apply_edit(self, json_path: JsonPath, edits: list[Callable[..., None]]) -> None:
        """Apply the first of the equivalent `edits` whose text changes only `json_path`."""
        *table_keys, key = json_path
        expected: Any = deepcopy(self.data)
        edits[0](reduce(getitem, table_keys, expected), key)
        for edit in edits:
            document: Any = tomlkit.parse(self._text.replace(self._newline, "\n"))
            with suppress(TOMLKitError, ValueError):  # this form is not valid here
                edit(reduce(getitem, table_keys, document), key)
                text = document.as_string().replace("\n", self._newline)
                if tomlkit.parse(text).unwrap() == expected:
                    self._text, self.data = text, expected
                    return
        raise InvalidParams(
            f"Cannot edit {'.'.join(map(str, json_path))} in {self.path} without changing other "
            "settings; give its table a [header]. No file was modified."
        )


def open_settings(path: Path) -> SettingsFile:
    """Read the settings at `path`, as TOML if its name ends in `.toml` and otherwise as JSON."""
    return TomlSettings(path) if path.suffix.lower() == ".toml" else JsonSettings(path)
