"""Find the sessions that created a commit or wrote its lines."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

import msgspec

from colibri.core.diffs import compute_fingerprint, split_lines
from colibri.core.errors import InvalidParams, NotFound
from colibri.core.limits import check_count
from colibri.projections.path_tokens import make_commit_token
from colibri.projections.reader import LogReader
from colibri.query.change_search import ANY_TIME, ChangeIndex, FileChanges
from colibri.query.checkouts import MAX_TRACED_FILES, MAX_TRACED_LINES, CommitFile, LocalCommit
from colibri.query.line_tracing import FileTracer
from colibri.query.recorded_changes import PathResolver, load_observations
from colibri.query.turns import Position


class CommitSession(msgspec.Struct, kw_only=True):
    session_id: str
    agent_id: str
    committed: bool = False
    """Whether the commit was created during one of its turns, by the agent or by a person."""
    line_count: int = 0
    """The commit's added lines that it wrote."""
    observed_line_count: int = 0
    """The part of `line_count` that Git observed during a turn; a person may have written it."""
    files: list[str] = []
    prompts: list[str] = []
    verified: bool = True


class CommitHistory(msgspec.Struct, kw_only=True):
    commit: str
    subject: str
    sessions: list[CommitSession]
    added_line_count: int | None
    """None if the repository does not have the commit, so that no line was traced."""
    is_truncated: bool = False
    """Whether the commit is too large for all its lines to be traced."""
    unread_count: int


def find_commit_sessions(
    reader: LogReader, revision: str, commit: LocalCommit | None, reads_files: bool
) -> CommitHistory:
    """Without `commit`, `revision` must be the id of a commit that a session observed."""
    resolver = PathResolver(reads_files=reads_files)
    if commit:
        check_count("The number of files", len(commit.files), 0, MAX_TRACED_FILES)
        line_count = sum(len(file.added_indexes) for file in commit.files)
        check_count("The number of lines", line_count, 0, MAX_TRACED_LINES)
        for worktree in commit.checkout.worktrees:
            resolver.add_worktree(worktree, commit.checkout.project)
    return _CommitSearch(ChangeIndex(reader, resolver)).find_sessions(revision, commit)


class _CommitSearch:
    def __init__(self, index: ChangeIndex) -> None:
        self._index = index
        self._sessions: dict[str, CommitSession] = {}
        self._turns: dict[str, set[tuple[Position, str | None]]] = defaultdict(set)

    def find_sessions(self, revision: str, commit: LocalCommit | None) -> CommitHistory:
        recorded = dict(self._find_recorded_commits(commit.id if commit else revision.lower()))
        if not (commit or recorded):
            raise NotFound(f"Neither this repository nor the log has a commit {revision!r:.80}.")
        if len(recorded) > 1:
            raise InvalidParams(f"Several commits start with {revision!r}; use a longer prefix.")
        if commit:
            for file in commit.files:
                self._attribute_lines(commit, file)
        for session_id, turns in self._turns.items():
            conversation = self._index.conversations.get_conversation(session_id)
            session = self._sessions[session_id]
            for position, prompt_id in sorted(turns, key=lambda turn: turn[0]):
                turn = conversation.find_turn(position, prompt_id, position)
                session.verified &= turn.verified
                if turn.prompt and turn.prompt not in session.prompts:
                    session.prompts.append(turn.prompt)
        id, subject = (commit.id, commit.subject) if commit else next(iter(recorded.items()))
        return CommitHistory(
            commit=id,
            subject=subject,
            sessions=sorted(self._sessions.values(), key=lambda session: -session.line_count),
            added_line_count=commit.added_line_count if commit else None,
            is_truncated=bool(commit and commit.is_truncated),
            unread_count=self._index.count_unread_actions(),
        )

    def _get_session(self, session_id: str, agent_id: str) -> CommitSession:
        id = self._index.conversations.get_conversation(session_id).session_ids[0]
        return self._sessions.setdefault(id, CommitSession(session_id=id, agent_id=agent_id))

    def _find_recorded_commits(self, prefix: str) -> Iterator[tuple[str, str]]:
        """Yield the id and subject of the observed commits that start with `prefix`."""
        if not re.fullmatch("[0-9a-f]{7,64}", prefix):
            return
        actions = self._index.find_actions([make_commit_token(prefix)])
        for action, observation, verified in load_observations(self._index.reader, actions):
            if not observation:
                self._index.unread_seqs.add(action.seq)
                continue
            for commit in (c for c in observation.commits if c.id.startswith(prefix)):
                yield commit.id, commit.subject
                if observation.is_during_turn:
                    session = self._get_session(action.session_id, action.agent_id)
                    session.committed, session.verified = True, session.verified and verified
                    position = observation.since or "", action.seq
                    self._turns[session.session_id].add((position, None))

    def _attribute_lines(self, commit: LocalCommit, file: CommitFile) -> None:
        locate_path, context = self._index.resolver.locate_path, {"cwd": commit.checkout.root}
        old_names = {locate_path(name, context).project_path: ANY_TIME for name in file.old_paths}
        changes = FileChanges(self._index, locate_path(file.path, context), old_names)
        texts = split_lines(file.text)
        lines = list(map(compute_fingerprint, texts))
        tracer = FileTracer(changes, lines, texts, checks_removal=False)
        results = (tracer.trace_line(index, commit.timestamp) for index in file.added_indexes)
        counts = Counter((result.change, result.command or result.change) for result in results)
        for (source, change), line_count in counts.items():
            if not (source and change):
                continue
            session = self._get_session(change.action.session_id, change.action.agent_id)
            session.line_count += line_count
            session.observed_line_count += line_count if source.file else 0
            session.verified &= source.verified
            session.files = sorted({*session.files, file.path})
            prompt_id = change.context.get("prompt_id")
            turn = change.start_position, prompt_id if isinstance(prompt_id, str) else None
            self._turns[session.session_id].add(turn)
