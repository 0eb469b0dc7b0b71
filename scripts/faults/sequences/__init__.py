"""Sequences of coordinated SQL edits, mixed with honest operations and restarts.

After each, every verification and read must agree with an independent model or report a fault.
"""

import asyncio
import copy
import logging
import os
import random
import shutil
from collections import Counter
from contextlib import AsyncExitStack, ExitStack, suppress
from pathlib import Path

import colibri
from faults.sequences.checks import Checker
from faults.sequences.database import SQL_ERRORS, Database
from faults.sequences.edits import Editor
from faults.sequences.model import BOUNDS, TASKS, Model, User
from tests.support import postgres

_POSTGRES_INTERVAL = 10
"""Every tenth sequence runs on PostgreSQL, if it is installed."""
_COPY_PROBABILITY = 0.2
_STEP_WEIGHTS = {
    "append_rows": 14,
    "truncate_log": 4,
    "relabel_event": 4,
    "corrupt_tree": 1,
    "revert_edits": 6,
    "replay_mac": 2,
    "hide_event": 4,
    "edit_projection": 2,
    "edit_search_index": 2,
    "edit_content": 3,
    "reset_schema_version": 2,
    "record_thought": 8,
    "record_action": 10,
    "start_session": 1,
    "seal_session": 3,
    "change_hold": 2,
    "erase_record": 3,
    "retain_content": 2,
    "index_records": 1,
    "replay_projections": 2,
    "acknowledge_loss": 8,
    "restart_log": 6,
    "check_results": 3,
}
_INITIAL_STEPS = (
    *("start_session", "record_action", "record_thought", "record_action", "seal_session"),
    *("record_thought",) * 12,
    *("erase_record", "start_session", "record_action", "retain_content", "change_hold"),
    *("record_action", "record_thought", "index_records", "restart_log"),
)


class Sequence:
    def __init__(self, address: str, model: Model, rng: random.Random, scratch: Path) -> None:
        self.address, self.model, self.rng, self.scratch = address, model, rng, scratch
        self.user = User(model, rng)
        self.history: list[str] = []
        self._open_log = AsyncExitStack()

    async def restart_log(self) -> None:
        await self._open_log.aclose()
        self.model.is_schema_edited = False
        try:
            opening = colibri.open_log(self.address, bounds=BOUNDS)
            self.user.log = await self._open_log.enter_async_context(opening)
        except colibri.ColibriError:
            if self.model.is_recoverable:
                raise
            opening = colibri.open_log(self.address, read_only=True)
            self.user.log = await self._open_log.enter_async_context(opening)

    async def _run_maintenance(self) -> None:
        """Do now what a writer does within a second: detect a rollback, sign, save projections."""
        if not (runtime := self.user.log.runtime).store.read_only:
            await runtime._run_maintenance()

    async def check_results(self) -> bool:
        """Run the checks, and return whether the store is valid."""
        await (self.restart_log() if self.model.is_schema_edited else self._run_maintenance())
        rng, checker = (
            self.rng,
            Checker(self.user.log, self.user.database, self.model, self.scratch),
        )
        task_id, session_id = rng.choice(TASKS), rng.choice([*self.model.session_tasks])
        await checker.check_store()
        await checker.check_task(task_id)
        await checker.check_session(session_id)
        await checker.check_report(*rng.choice([("task", task_id), ("session", session_id)]))
        await checker.check_reads()
        await checker.check_bundle(rng.choice([None, task_id]))
        if checker.is_valid and rng.random() < _COPY_PROBABILITY:
            await checker.check_copies()
        return checker.is_valid

    async def _run_step(self, name: str, editor: Editor) -> None:
        self.history.append(name)
        if hasattr(editor, name):
            self.model.is_edited = True
            with suppress(*SQL_ERRORS):  # a constraint, or a column that another edit dropped
                getattr(editor, name)()
        elif hasattr(self, name):
            await getattr(self, name)()
        else:
            try:
                await getattr(self.user, name)()
            except colibri.ColibriError as error:
                self.history.append(f"  raised {error!r:.200}")
            if self.rng.random() < 0.8:
                await self._run_maintenance()

    async def run_steps(self, names: tuple[str, ...]) -> str:
        """Run the steps `names` and the checks, and return a description of the result."""
        with ExitStack() as stack:
            try:
                await self.restart_log()
                database = self.user.database = Database(self.address, stack)
                editor = Editor(database, self.model, self.rng)
                for name in names:
                    await self._run_step(name, editor)
                if await self.check_results():
                    return "valid, and right by the model"
                if not self.model.is_recoverable:
                    return "reported a fault"
                for name in "replay_projections", "acknowledge_loss":
                    await self._run_step(name, editor)
                await self.user.record_thought(session_probability=0)
                if not await self.check_results():
                    findings = (await self.user.log.verify()).findings
                    raise AssertionError(f"acknowledge and replay leave {findings}")
                return "reported a fault, and valid after acknowledge and replay"
            except Exception as error:
                error.add_note("\n".join(["after these steps:", *self.history]))
                raise
            finally:
                await self._open_log.aclose()


def _choose_steps(rng: random.Random) -> tuple[str, ...]:
    return tuple(rng.choices([*_STEP_WEIGHTS], [*_STEP_WEIGHTS.values()], k=rng.randint(3, 9)))


async def _run_sequences(
    scratch: Path, seeds: list[int], cluster: postgres.Cluster | None
) -> Counter[str]:
    template, directory, initial_model = scratch / "template", scratch / "store", Model()
    sequence = Sequence(str(template / "trail.db"), initial_model, random.Random(0), scratch)
    await sequence.run_steps(_INITIAL_STEPS)
    os.environ["XDG_DATA_HOME"] = str(directory)  # has a PostgreSQL store's anchor and archives
    counts: Counter[str] = Counter()
    for index, seed in enumerate(seeds, 1):
        rng = random.Random(seed)
        shutil.rmtree(directory, ignore_errors=True)
        try:
            if cluster and index % _POSTGRES_INTERVAL == 0:
                sequence = Sequence(address := cluster.make_address(), Model(), rng, scratch)
                result = await sequence.run_steps(_INITIAL_STEPS + _choose_steps(rng))
                cluster.execute(f"DROP SCHEMA {postgres.get_schema(address)} CASCADE")
                counts[f"PostgreSQL: {result}"] += 1
            else:
                shutil.copytree(template, directory)
                model = copy.deepcopy(initial_model)
                sequence = Sequence(str(directory / "trail.db"), model, rng, scratch)
                counts[f"SQLite: {await sequence.run_steps(_choose_steps(rng))}"] += 1
        except Exception as error:
            error.add_note(f"in sequence {index}")
            raise
    return counts


def run_campaign(scratch: Path, rng: random.Random, count: int) -> Counter[str]:
    seeds = [rng.getrandbits(64) for _ in range(count)]
    logging.getLogger("colibri.query").setLevel(logging.CRITICAL)  # logs each failed check
    with ExitStack() as stack:
        has_postgres = count >= _POSTGRES_INTERVAL and postgres.find_bin_directory()
        cluster = stack.enter_context(postgres.run_cluster()) if has_postgres else None
        return asyncio.run(_run_sequences(scratch, seeds, cluster))
