"""The `output` of a `file_change` action: a Git working tree at a turn boundary."""

from typing import Any

import msgspec

TURN = "turn"
"""From a prompt to the end of its turn."""
OPEN_TURN = "open_turn"
"""The start or the end of the turn was not observed, so the period may extend beyond it."""
BETWEEN_TURNS = "between_turns"
TURN_END_EVENTS = ("Stop", "stop", "StopFailure", "AfterAgent", "Interrupt")
REGULAR_MODE = "100644"


class ObservedFile(msgspec.Struct, kw_only=True, omit_defaults=True):
    path: str
    """Relative to the working tree, with forward slashes."""
    status: str
    """`added`, `modified`, `deleted` or `renamed`."""
    old_path: str | None = None
    old_mode: str = REGULAR_MODE
    mode: str = REGULAR_MODE
    diff: str | None = None
    """Unified hunks."""
    omitted: str | None = None
    """Why `diff` is absent: `between_turns`, `checkout`, `binary`, `filter`, `size`, `time` or
    `unavailable`."""
    is_inexact: bool = False
    """Whether masking or decoding hides a difference, or altered a line of `diff`."""
    old_fingerprints: str | None = None
    fingerprints: str | None = None
    """The concatenated fingerprints of the masked lines."""


class ObservedCommit(msgspec.Struct):
    id: str
    subject: str
    operation: str
    """The command that created it, such as `commit`, `rebase` or `cherry-pick`."""


class Observation(msgspec.Struct, kw_only=True, omit_defaults=True):
    root: str
    project: str | None = None
    """The main repository, if `root` is a linked worktree."""
    head: str | None = None
    branch: str | None = None
    period: str | None = None
    """TURN, OPEN_TURN or BETWEEN_TURNS. None in a session's first observation of `root`."""
    since: str | None = None
    """The time of the previous observation."""
    previous_head: str | None = None
    previous_branch: str | None = None
    commits: list[ObservedCommit] = []
    files: list[ObservedFile] = []
    limits: list[str] = []
    """The limits that were reached: `time`, `size`, `file_count` or `commit_count`."""
    error: str | None = None

    @property
    def is_during_turn(self) -> bool:
        return self.period in (TURN, OPEN_TURN)

    def format_summary(self) -> str:
        """Return one line: HEAD, the new commits, the changed files and any limit or error."""
        label = "observed during the turn" if self.is_during_turn else "observed between turns"
        paths = ", ".join(file.path for file in self.files)
        parts = (
            self.head and f"{self.branch or 'HEAD'} at {self.head[:12]}",
            *(f"commit {commit.id[:12]} {commit.subject}" for commit in self.commits),
            paths and f"{label}: {paths}",
            *(f"{limit} limit reached" for limit in self.limits),
            self.error,
        )
        return "; ".join(filter(None, parts))

    def list_changed_files(self) -> list[ObservedFile]:
        """Return the files that changed during a turn, other than by a checkout or a merge."""
        return [file for file in self.files if self.is_during_turn and file.omitted != "checkout"]


def parse_observation(output: Any) -> Observation | None:
    """Return the observation in an action's `output`, or None if it has another shape."""
    try:
        return msgspec.convert(output, Observation)
    except msgspec.ValidationError:
        return None
