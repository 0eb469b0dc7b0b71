"""Record a `file_change` action for each of a session's working trees that changed."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from colibri.core.logs import get_logger
from colibri.core.observations import BETWEEN_TURNS, OPEN_TURN, TURN, TURN_END_EVENTS, Observation
from colibri.core.times import format_timestamp, get_time_ms
from colibri.ingest.events import sanitize_event
from colibri.ingest.exclusions import Exclusions
from colibri.ingest.factory import HOOK, EventFactory, is_valid_path
from colibri.ingest.git.comparison import Comparison
from colibri.ingest.git.reflog import get_reflog_size, get_unix_seconds, read_reflog
from colibri.ingest.git.snapshots import FileCopies, Snapshot, TooManyFiles, create_snapshot
from colibri.ingest.hosts import Payload
from colibri.ingest.recorder import Recorder
from colibri.ingest.transcripts.files import make_state_name, save_state
from colibri.store import files, spool
from colibri.store.git import GitError, GitTimeout, Repository

TIMEOUT_SECONDS = 2.0
"""Time limit for all working trees in one hook. Codex allows three seconds at a session's end."""
_MAX_WORKING_TREES = 4
_MAX_OPEN_TURN_SECONDS = 3600
"""The timeout after which changes are no longer attributed to a turn that never ended."""
_MAX_IDLE_SECONDS = 7 * 86400
_PROMPT_EVENTS = ("UserPromptSubmit", "BeforeAgent", "beforeSubmitPrompt")
_LOCK_NAME = "lock"

logger = get_logger("ingest")


class _SessionState(msgspec.Struct):
    session_id: str
    """Lets an erasure of the session select this state."""
    snapshots: dict[str, Snapshot | None] = {}
    """Keyed by working tree, most recently used last. None if the tree could not be observed."""
    turn_started_at: str | None = None


def observe_working_trees(
    recorder: Recorder, exclusions: Exclusions, payload: Payload, timeout: float = TIMEOUT_SECONDS
) -> None:
    """Observe the working tree of `payload.cwd`, and those that the session used before."""
    if not payload.events or any(map(exclusions.contains_event, payload.events)):
        return
    state_root = spool.get_observation_directory(recorder.store)
    directory = state_root / make_state_name(f"{recorder.sink.name}/{payload.session_id}")
    has_cwd = payload.cwd and is_valid_path(payload.cwd) and os.path.isabs(payload.cwd)
    root = files.find_working_tree(payload.cwd or "") if has_cwd else None
    if not directory.is_dir():
        if not root:
            return
        _remove_idle_states(state_root)
        files.make_private_directory(directory)
    with files.lock_file(directory / _LOCK_NAME, timeout, "another hook of the session"):
        _Observer(recorder, exclusions, payload, directory, timeout).observe_session(root)
    if any(event.seals for event in payload.events):
        _remove_state(directory)


def _remove_state(directory: Path) -> None:
    with files.log_suppressed(f"remove {directory}", OSError):
        for path in directory.iterdir():
            path.unlink()
        directory.rmdir()


def _remove_idle_states(state_root: Path) -> None:
    """Remove the state of sessions that were killed."""
    for directory in state_root.glob("*"):
        with files.log_suppressed(f"check {directory}", OSError):
            if time.time() - directory.stat().st_mtime > _MAX_IDLE_SECONDS:
                _remove_state(directory)


class _Observer:
    def __init__(
        self,
        recorder: Recorder,
        exclusions: Exclusions,
        payload: Payload,
        directory: Path,
        timeout: float,
    ) -> None:
        self._recorder, self._exclusions, self._payload = recorder, exclusions, payload
        self._directory, self._deadline = directory, time.monotonic() + timeout
        self._copies, self._state = FileCopies(directory), _SessionState(payload.session_id)
        state_path = directory / spool.OBSERVATION_STATE_NAME
        self._is_state_lost = state_path.exists()
        with files.log_suppressed("load the last observation", OSError, msgspec.DecodeError):
            self._state = msgspec.json.decode(state_path.read_bytes(), type=_SessionState)
            self._is_state_lost = False
        name = payload.event_name
        self._is_subagent = name.lower().startswith("subagent") or any(
            "subagent" in event.context for event in payload.events
        )
        self._starts_turn = name in _PROMPT_EVENTS and not self._is_subagent
        self._ends_turn = name in TURN_END_EVENTS and not self._is_subagent
        self._ends_session = any(event.seals for event in payload.events)

    def observe_session(self, current_root: str | None) -> None:
        state = self._state
        is_boundary = self._starts_turn or self._ends_turn or self._ends_session
        if state.turn_started_at and not is_boundary and not self._is_turn_abandoned():
            return  # a subagent or a compaction within the turn
        roots = [root for root in state.snapshots if root != current_root]
        roots = ([*roots, current_root] if current_root else roots)[-_MAX_WORKING_TREES:]
        roots = [root for root in roots if os.path.lexists(os.path.join(root, ".git"))]
        snapshots = {
            root: self._observe_tree(root)
            for root in reversed(roots)
            if is_valid_path(root) and not self._exclusions.contains_directory(root)
        }
        started_at = format_timestamp(get_time_ms()) if self._starts_turn else None
        state = _SessionState(state.session_id, dict(reversed(snapshots.items())), started_at)
        save_state(self._directory, spool.OBSERVATION_STATE_NAME, state)
        self._copies.remove_unused_copies([snapshot for snapshot in snapshots.values() if snapshot])

    def _is_turn_abandoned(self) -> bool:
        started_at = self._state.turn_started_at
        return not started_at or time.time() - get_unix_seconds(started_at) > _MAX_OPEN_TURN_SECONDS

    def _observe_tree(self, root: str) -> Snapshot | None:
        """Record what changed in `root`, and return the snapshot to compare with next time."""
        is_first = root not in self._state.snapshots
        old = self._make_initial_snapshot(root) if is_first else self._state.snapshots[root]
        project, new = files.find_main_repository(root), None
        observation = Observation(root=root, project=None if project == root else project)
        if old:
            observation.period, observation.since = self._get_period(old), old.timestamp
            observation.previous_head, observation.previous_branch = old.head, old.branch
        elif self._is_state_lost:
            observation.error = "The previous observation was erased or is unreadable."
        try:
            repository = Repository(root, self._deadline - time.monotonic())
            is_excluded = self._make_exclusion_check(root)
            new = create_snapshot(repository, old, self._copies, is_excluded)
            new.is_in_turn = self._starts_turn
            observation.head, observation.branch = new.head, new.branch
            observation.limits += ["file_count"] if new.omits_untracked else []
            if old:
                Comparison(repository, old, new, self._copies, observation).add_changes(is_excluded)
        except GitTimeout:
            observation.limits.append("time")
        except TooManyFiles:
            observation.limits.append("file_count")
        except (GitError, OSError) as error:
            observation.error = str(error)
        is_unchanged = old and new and (old.head, old.branch) == (new.head, new.branch)
        details = observation.files, observation.commits, observation.limits, observation.error
        if any(details) or not is_unchanged:
            self._record_observation(observation, new)
        if old and not new and self._starts_turn:
            old.is_in_turn = False  # the turn's changes cannot be told from earlier ones
        return new or old

    def _get_period(self, old: Snapshot) -> str:
        if self._ends_turn:
            return TURN if old.is_in_turn and self._state.turn_started_at else OPEN_TURN
        is_open = self._is_subagent or (old.is_in_turn and not self._is_turn_abandoned())
        return OPEN_TURN if is_open else BETWEEN_TURNS

    def _make_initial_snapshot(self, root: str) -> Snapshot | None:
        """Return the clean state of a worktree that this turn created; None for any other tree."""
        started_at = self._state.turn_started_at
        if not started_at or files.find_main_repository(root) == root:
            return None
        moves = read_reflog(root, 0, get_reflog_size(root))
        if not moves or moves[0].old or moves[0].unix_seconds < get_unix_seconds(started_at):
            return None
        return Snapshot(timestamp=started_at, reflog_offset=0, head=moves[0].new, is_in_turn=True)

    def _make_exclusion_check(self, root: str) -> Callable[[str], bool]:
        """Return a predicate for paths in excluded directories and the store's own files."""
        store, main_root = self._recorder.store, files.find_main_repository(root)
        directories = store.anchor_dir, store.archive_dir, store.spool_dir
        own_paths = (*(f"{directory}{os.sep}" for directory in directories), store.address)

        def is_excluded(path: str) -> bool:
            parents = (os.path.join(tree, os.path.dirname(path)) for tree in {root, main_root})
            return os.path.normpath(os.path.join(root, path)).startswith(own_paths) or any(
                map(self._exclusions.contains_directory, parents)
            )

        return is_excluded

    def _record_observation(self, observation: Observation, snapshot: Snapshot | None) -> None:
        trigger = self._payload.events[0]
        source, root = trigger.source or "", observation.root
        factory = EventFactory(source, source, HOOK, self._payload.session_id, root)
        factory.context["event"] = self._payload.event_name
        factory.occurred_at = snapshot.timestamp if snapshot else factory.occurred_at
        event = factory.make_file_change(msgspec.to_builtins(observation))
        event.intent, event.agent_id = trigger.intent, trigger.agent_id
        event.status = "error" if observation.error else "ok"
        self._recorder.record_events([sanitize_event(event)])
