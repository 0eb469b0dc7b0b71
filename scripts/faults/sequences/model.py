"""What Colibri acknowledged, and the operations of an honest user that change it."""

import json
import random
from dataclasses import dataclass, field

import colibri
from colibri.projections.search_index import update_index
from faults.sequences.database import Database

TASKS = "t1", "t2"
COMMON_WORD = "deploy"
BOUNDS = colibri.ZoneBounds(2, 5)
_SHARED_TEXT = "".join(f"line {number} of a file that is read twice\n" for number in range(60))


@dataclass
class Record:
    seq: int
    task_id: str
    session_id: str | None
    text: str
    """A thought's content, or an action's input."""
    entry: bytes
    may_be_erased: bool = False
    is_erasure_forbidden: bool = False
    """A hold applied. If an edit hid it and the content is gone, verification must fail."""


@dataclass
class Model:
    records: dict[str, Record] = field(default_factory=dict)
    session_tasks: dict[str, str] = field(default_factory=dict)
    seals: dict[str, str] = field(default_factory=dict)
    """The root hash of each sealed session."""
    holds: dict[str, tuple[int, bytes]] = field(default_factory=dict)
    """The `seq` and entry of the hold on each held task."""
    losses: dict[int, bytes] = field(default_factory=dict)
    """The entry of each acknowledgement, by `seq`."""
    lost_ids: set[str] = field(default_factory=set)
    """The records whose loss was acknowledged."""
    forged_entries: set[bytes] = field(default_factory=set)
    write_count: int = 0
    is_edited: bool = False
    is_schema_edited: bool = False
    """Whether open connections may fail, because they have cached the schema version."""
    is_index_edited: bool = False
    """Whether a write could now link to the wrong event."""
    is_recoverable: bool = True
    """Whether `acknowledge` and `replay` must make the store valid."""


class User:
    """Each operation updates the model only after Colibri has acknowledged it."""

    def __init__(self, model: Model, rng: random.Random) -> None:
        self.model, self.rng = model, rng
        self.log: colibri.Log
        self.database: Database

    def _make_text(self) -> str:
        self.model.write_count += 1
        self.model.is_recoverable &= not self.model.is_index_edited
        suffix = _SHARED_TEXT if self.rng.random() < 0.3 else ""
        return f"Do not {COMMON_WORD} build {self.model.write_count}. {suffix}"

    def _add_record(self, id: str, seq: int, task: str, session: str | None, text: str) -> None:
        assert id not in self.model.records, "a new record was taken for a retry"
        entry = self.database.read_entries()[seq]
        self.model.records[id] = Record(seq, task, session, text, entry)

    def _choose_open_session(self) -> str:
        session_ids = [s for s in self.model.session_tasks if s not in self.model.seals]
        return self.rng.choice(session_ids or ["absent"])

    async def record_thought(self, session_probability: float = 0.3) -> None:
        task_id, text = self.rng.choice(TASKS), self._make_text()
        session_id = (
            self._choose_open_session() if self.rng.random() < session_probability else None
        )
        record = await self.log.record_thought(
            type="plan", task_id=task_id, agent_id="a1", content=text, session_id=session_id
        )
        self._add_record(record.id, record.seq, task_id, session_id, text)

    async def record_action(self) -> None:
        session_id, text = self._choose_open_session(), self._make_text()
        action = await self.log.record_action(
            session_id=session_id,
            agent_id="a1",
            tool="sh",
            input=text,
            idempotency_key=str(self.model.write_count),
        )
        task_id = self.model.session_tasks[session_id]
        self._add_record(action.id, action.seq, task_id, session_id, text)

    async def start_session(self) -> None:
        session_id, task_id = f"s{self.model.write_count}", self.rng.choice(TASKS)
        await self.log.start_session(self._make_text(), session_id=session_id, task_id=task_id)
        self.model.session_tasks[session_id] = task_id

    async def seal_session(self) -> None:
        self.model.is_recoverable &= not self.model.is_index_edited
        seal = await self.log.merkle_finalize(session_id := self._choose_open_session())
        self.model.seals[session_id] = seal.root_hash

    async def change_hold(self) -> None:
        if (task_id := self.rng.choice(TASKS)) in self.model.holds:
            await self.log.release(task_id=task_id, reason="the audit ended")
            del self.model.holds[task_id]
        else:
            seq = (await self.log.hold(task_id=task_id, reason="an audit")).seq
            self.model.holds[task_id] = seq, self.database.read_entries()[seq]

    async def erase_record(self) -> None:
        id, record = self.rng.choice([*self.model.records.items()])
        is_allowed = record.may_be_erased and not record.is_erasure_forbidden
        record.is_erasure_forbidden = not is_allowed and record.task_id in self.model.holds
        record.may_be_erased = True  # an erasure that raises may have been logged
        await self.log.erase(id, reason="asked to")

    async def retain_content(self) -> None:
        await self.log.retain()

    async def index_records(self) -> None:
        async for _ in self.log.runtime.run_job(update_index, write=True):
            pass

    async def replay_projections(self) -> None:
        await self.log.replay()
        self.model.is_index_edited = False

    async def acknowledge_loss(self) -> None:
        model = self.model
        model.is_recoverable &= not model.is_index_edited
        try:
            result = await self.log.acknowledge("investigated", new_key=self.rng.random() < 0.2)
        except colibri.NotAnchored as error:
            if "--new-key" not in str(error):
                raise
            result = await self.log.acknowledge("investigated", new_key=True)
        entries = self.database.read_entries()
        if loss_seqs := [n.seq for n in result.logged if n.kind == "loss"]:
            lost = {id for id, r in model.records.items() if entries.get(r.seq) != r.entry}
            for loss in (json.loads(entries[seq]) for seq in loss_seqs):
                for start, end in loss.get("invalid_ranges", ()):  # their content is logged as lost
                    lost |= {id for id, r in model.records.items() if start <= r.seq < end}
            model.lost_ids |= lost
            model.losses = {s: e for s, e in model.losses.items() if entries.get(s) == e}
            model.losses |= {seq: entries[seq] for seq in loss_seqs}
            model.holds = {t: h for t, h in model.holds.items() if entries.get(h[0]) == h[1]}
            model.seals = {
                session_id: root
                for session_id, root in model.seals.items()
                if any(root.encode() in entry for entry in entries.values())
            }
