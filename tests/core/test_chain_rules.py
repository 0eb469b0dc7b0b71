"""The per-event and per-segment link checks agree, and gaps are accepted only on request."""

import random

import pytest

from colibri.core.chain import ZERO_HASH
from colibri.core.chain_rules import LinkChecker, build_segments
from colibri.core.entries import Seal, SessionStart, Thought


def make_session_events():
    """Return a session start, four chained thoughts and a seal."""
    common = {"timestamp": "", "session_id": "s", "content_hash": ZERO_HASH}
    fields = {"id": "i", "type": "plan", "task_id": "t", "agent_id": "a", **common}
    hashes = [ZERO_HASH, *"abcd"]
    thoughts = [
        Thought(seq=i + 1, chain_index=i, step_index=i, prev_hash=hashes[i], hash=hash, **fields)
        for i, hash in enumerate(hashes[1:])
    ]
    seal = Seal(seq=5, root_hash="", action_count=4, thought_count=4, **common)
    return [SessionStart(seq=0, **common), *thoughts, seal]


def find_broken_seqs(entries, allow_gap=False):
    links, broken_seqs = LinkChecker(), set()
    for entry in entries:
        is_valid = links.add_session_event(entry, allow_gap)
        if type(entry) is Thought:
            is_valid &= links.add_thought(
                entry.task_id, entry.chain_index, entry.prev_hash, entry.hash, allow_gap
            )
        if not is_valid:
            broken_seqs.add(entry.seq)
    return broken_seqs


def test_event_and_segment_checks_agree():
    rng, events = random.Random(0), make_session_events()
    for _ in range(200):
        entries = rng.sample(events, rng.randint(1, len(events)))
        links, split_index = LinkChecker(), rng.randint(0, len(entries))
        broken_seqs = {
            seq
            for chunk in (entries[:split_index], entries[split_index:])
            for seq in links.join_segments(*build_segments(chunk))
        }
        assert broken_seqs == find_broken_seqs(entries)


@pytest.mark.parametrize(
    ("seqs", "strict_result", "gap_result"),
    [
        ([0, 1, 2, 3, 4, 5], set(), set()),
        ([0, 1, 3, 5], {3, 5}, set()),
        ([2, 3], {2}, set()),
        ([0, 1, 1], {1}, {1}),
        ([0, 3, 2], {2, 3}, {2}),
        ([0, 5, 4], {4, 5}, {4}),
        ([1, 0], {0, 1}, {0}),
    ],
)
def test_allow_gap_accepts_omissions_but_not_reordering(seqs, strict_result, gap_result):
    entries = [make_session_events()[seq] for seq in seqs]
    assert find_broken_seqs(entries) == strict_result
    assert find_broken_seqs(entries, allow_gap=True) == gap_result
