"""Random histories, compared after every step with a plain model."""

import shutil
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import colibri

BOUNDS = colibri.ZoneBounds(hot=1, warm=3)
ORDER = ["plain", "compressed", "archived", "erased"]
WORDS = ["kiwi", "mango", "papaya", "quince"]
tasks, words, picks = (
    st.sampled_from(["t1", "t2", "t3"]),
    st.sampled_from(WORDS),
    st.integers(0, 99),
)


@dataclass
class Item:
    id: str
    is_thought: bool
    task_id: str | None
    session_id: str | None
    word: str
    state: str = "plain"

    @property
    def scopes(self):
        return {("task_id", self.task_id), ("session_id", self.session_id)}


class StoreMachine(RuleBasedStateMachine):
    def __init__(self, db=None):
        super().__init__()
        self.directory, self.stack = Path(tempfile.mkdtemp()), ExitStack()
        self.db = db or self.directory / "db"
        self.items, self.sessions, self.sealed, self.holds = [], {}, set(), set()
        self.reopen_log()

    def teardown(self):
        self.stack.close()
        shutil.rmtree(self.directory)

    def get_zone(self, item):
        if item.is_thought:
            chain = [i for i in self.items if i.is_thought and i.task_id == item.task_id]
        else:
            chain = [i for i in self.items if i.session_id == item.session_id]
        position = len(chain) - chain.index(item)
        is_sealed = not item.is_thought and item.session_id in self.sealed
        return "cold" if position > 3 else "warm" if position > 1 or is_sealed else "hot"

    def pick_scope(self, pick):
        scopes = sorted({scope for item in self.items for scope in item.scopes if scope[1]})
        return scopes[pick % len(scopes)]

    @initialize(samples=st.lists(st.tuples(tasks, words), min_size=6, max_size=14))
    def record_initial_thoughts(self, samples):
        self.record_thoughts(samples)

    @rule(samples=st.lists(st.tuples(tasks, words), min_size=1, max_size=6))
    def record_thoughts(self, samples):
        new = [colibri.NewThought("plan", task_id, "a1", word) for task_id, word in samples]
        for r in self.log.record_thoughts(new):
            self.items.append(Item(r.id, True, r.task_id, None, r.content))

    @rule(
        pick=picks,
        task_id=st.none() | tasks,
        samples=st.lists(st.tuples(st.none() | tasks, words), min_size=1, max_size=5),
    )
    def record_in_session(self, pick, task_id, samples):
        choices = [*sorted(self.sessions.keys() - self.sealed), f"s{len(self.sessions)}"]
        session_id = choices[pick % len(choices)]
        if session_id not in self.sessions:
            self.log.start_session("work", session_id=session_id, task_id=task_id)
            self.sessions[session_id] = task_id
        common = {"session_id": session_id, "agent_id": "a1"}
        for task, word in samples:
            if task:
                record = self.log.record_thought(type="plan", task_id=task, content=word, **common)
            else:
                record = self.log.record_action(tool="x", input=word, **common)
            owner = task or self.sessions[session_id]
            self.items.append(Item(record.id, bool(task), owner, session_id, word))

    @precondition(lambda self: self.sessions)
    @rule(pick=picks)
    def seal_session(self, pick):
        self.sealed.add(session_id := [*self.sessions][pick % len(self.sessions)])
        self.log.merkle_finalize(session_id)
        assert self.log.merkle_audit(session_id).integrity == "FULL"

    @rule(ignore_zones=st.sampled_from([False, False, False, True]), discard=st.booleans())
    def apply_retention(self, ignore_zones, discard):
        before = [item.state for item in self.items]
        for item in self.items:
            state_index = 2 if ignore_zones else ["hot", "warm", "cold"].index(self.get_zone(item))
            state_index += state_index == 2 and discard and not item.scopes & self.holds
            item.state = ORDER[max(state_index, ORDER.index(item.state))]
        moved = Counter(
            i.state for i, old_state in zip(self.items, before, strict=True) if i.state != old_state
        )
        for dry_run in True, False:
            report = self.log.retain(
                dry_run=dry_run,
                older_than="0s" if ignore_zones else None,
                discard=discard,
                min_age="0s" if discard else None,
            )
            counts = [report.compressed_count, report.archived_count, report.discarded_count]
            assert (counts, report.warnings) == ([moved[state] for state in ORDER[1:]], [])

    @rule(pick=picks)
    def archive_record(self, pick):
        item = self.items[pick % len(self.items)]
        item.state = max(item.state, "archived", key=ORDER.index)
        assert self.log.archive_record(item.id).content_state == item.state

    def erase_items(self, items, **target):
        items = [item for item in items if item.state != "erased"]
        planned = self.log.erase(**target, dry_run=True)
        assert planned.ids == [item.id for item in items]
        # A session's intent may be held too, which the model does not follow.
        if planned.held_count or any(item.scopes & self.holds for item in items):
            assert self.holds
            with pytest.raises(colibri.Forbidden):
                self.log.erase(**target, reason="asked")
            return
        assert self.log.erase(**target, reason="asked").ids == planned.ids
        for item in items:
            item.state = "erased"

    @rule(samples=st.lists(picks, min_size=1, max_size=4))
    def erase_records(self, samples):
        ids = [self.items[pick % len(self.items)].id for pick in samples]
        self.erase_items([item for item in self.items if item.id in ids], ids=ids)

    @rule(pick=picks)
    def erase_scope(self, pick):
        scope = self.pick_scope(pick)
        self.erase_items([item for item in self.items if scope in item.scopes], **dict([scope]))

    @rule(word=words)
    def erase_matching(self, word):
        self.erase_items([item for item in self.items if item.word == word], matching=word)

    @rule(pick=picks)
    def toggle_hold(self, pick):
        scope = self.pick_scope(pick)
        (self.log.release if scope in self.holds else self.log.hold)(**dict([scope]), reason="why")
        self.holds ^= {scope}

    @rule()
    def replay_log(self):
        assert self.log.replay(check=True).valid
        assert self.log.replay().valid

    @rule()
    def reopen_log(self):
        self.stack.close()
        self.log = self.stack.enter_context(colibri.open_log_sync(self.db, bounds=BOUNDS))

    @invariant()
    def check_store_matches_model(self):
        records = self.log.list_records(kind="all", limit=1000).records
        for record, item in zip(records, self.items, strict=True):
            assert (record.content_state, record.zone) == (item.state, self.get_zone(item))
            assert record.content is None if item.state == "erased" else item.word in record.content
        health = self.log.health()
        assert +Counter(health.content_states) == Counter(item.state for item in self.items)
        assert +Counter(health.zones) == Counter(map(self.get_zone, self.items))
        assert (health.hold_count, health.problems) == (len(self.holds), [])
        hits = {hit.id for hit in self.log.search(WORDS[0], kind="all", limit=1000).records}
        assert hits == {i.id for i in self.items if i.word == WORDS[0] and i.state != "erased"}
        assert self.log.verify().findings == []


@pytest.mark.slow
def test_model_matches_sqlite_store():
    run_state_machine_as_test(
        StoreMachine, settings=settings(max_examples=20, stateful_step_count=20)
    )


@pytest.mark.slow
def test_model_matches_postgres_store(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("COLIBRI_ARCHIVE_DIR", str(tmp_path))
    options = settings(max_examples=3, stateful_step_count=20, phases=[Phase.generate])
    run_state_machine_as_test(lambda: StoreMachine(cluster.make_address()), settings=options)
