"""The diff of one action, for the viewer and the CLI."""

from colibri.query.call_diffs import FileDiff, get_call_diffs

__all__ = ["FileDiff", "get_call_diffs"]
