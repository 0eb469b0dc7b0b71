"""Fuzz cases for the hosts' edits, Git observations and unified hunks."""

from colibri.core.diffs import compose_hunks, format_hunks, split_lines
from colibri.query.call_diffs import get_call_diffs
from faults.mutations import Mutator
from faults.parsers.samples import Samples, register_parser

_TEXT = "".join(f"line {number % 7}\n" for number in range(30))
_PATCH = (
    "*** Begin Patch\n*** Update File: a\n*** Move to: b\n@@ def f():\n a\n-b\n+c\n\n"
    "*** End of File\n*** Add File: c\n+d\n*** Delete File: e\n*** End Patch\n"
)
_FILE = {"path": "a", "status": "modified", "diff": "@@ -1 +1 @@\n-a\n+b\n"}
_CALLS = (
    (
        "Edit",
        {"file_path": "a", "old_string": "line 3", "new_string": "x"},
        {"originalFile": _TEXT},
    ),
    ("MultiEdit", {"path": "a", "edits": [{"oldText": "a", "newText": "b"}]}, "Done."),
    ("apply_patch", {"command": _PATCH}, None),
    ("git", None, {"root": "/p", "period": "turn", "files": [_FILE]}),
)


@register_parser(100)
async def fuzz_edits(fixtures: Samples, mutator: Mutator) -> str:
    tool, input, output = mutator.rng.choice(_CALLS)
    diffs = get_call_diffs(tool, mutator.mutate_value(input), mutator.mutate_value(output))
    diffs += get_call_diffs("apply_patch", mutator.mutate_text(_PATCH), None)
    return "read" if diffs else "no edit"


@register_parser(100)
async def fuzz_hunks(fixtures: Samples, mutator: Mutator) -> str:
    old, new = (split_lines(mutator.mutate_text(_TEXT).replace("\0", "")) for _ in range(2))
    hunks, reverse_hunks = format_hunks(old, new), format_hunks(new, old)
    assert compose_hunks([hunks, reverse_hunks], len(old)) == "", "the diffs do not cancel out"
    composed = compose_hunks([hunks, mutator.mutate_text(reverse_hunks)], len(old))
    return "rejected" if composed is None else "composed"
