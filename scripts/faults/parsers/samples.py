"""The valid inputs that fuzz cases mutate, and the registry of cases."""

import json
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

import colibri
from colibri.core.notes import SigningKey
from colibri.store.anchor import Anchor
from faults.mutations import Mutator
from tests.support.stores import make_complete_store
from tests.support.viewer import Site, run_viewer
from tests.support.wire import Host, start_host


@dataclass
class Samples:
    log: colibri.Log
    """It has every kind of event. Cases may write to it."""
    ids: list[str]
    key: SigningKey
    checkpoint: str
    bundles: list[bytes]
    """The first is of the whole store, and the last of another log with the same records."""
    saved_proofs: list[dict[str, Any]]
    directory: Path
    server: Host
    """A stdio server on the log, past its handshake."""
    viewer: Site

    def write_file(self, data: bytes) -> Path:
        (path := self.directory / "input").write_bytes(data)
        return path

    def make_empty_directory(self) -> Path:
        shutil.rmtree(path := self.directory / "empty", ignore_errors=True)
        path.mkdir()
        return path


Case = Callable[[Samples, Mutator], Awaitable[str]]
PARSERS: dict[Case, int] = {}


def register_parser(share: int) -> Callable[[Case], Case]:
    """Register a fuzz case. `share` is its relative number of runs."""

    def register(case: Case) -> Case:
        PARSERS[case] = share
        return case

    return register


def encode_compact(value: Any) -> bytes:
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return text.encode(errors="backslashreplace")


@asynccontextmanager
async def create_samples(directory: Path) -> AsyncIterator[Samples]:
    db, other, file = directory / "trail.db", directory / "other.db", directory / "bundle"
    ids, _ = await make_complete_store(db), await make_complete_store(other)
    async with colibri.open_log(db) as log, colibri.open_log(other) as other_log:
        head, bundles = await log.checkpoint(), []
        scopes: list[tuple[colibri.Log, dict[str, Any]]] = [
            (log, {}),
            (log, {"tasks": ["t2"], "since_checkpoint": head.checkpoint}),
            (log, {"sessions": ["s1"], "withhold": [ids[5]]}),
            (log, {"since": "1d", "no_content": True}),
            (other_log, {}),
        ]
        for source, scope in scopes:
            await source.export(file, **scope)
            bundles.append(file.read_bytes())
        saved_proofs = msgspec.to_builtins([await log.prove(ids[1]), await log.merkle_attest("s1")])
        keys = Anchor(log.runtime.store.anchor_dir).read_keys()
        key = next(key for key in keys if str(key.verifier) == head.verifier_key)
        stderr = (directory / "stderr").open("w")
        with stderr, start_host(db, stderr=stderr) as server, run_viewer(db) as viewer:
            server.initialize()
            yield Samples(
                log, ids, key, head.checkpoint, bundles, saved_proofs, directory, server, viewer
            )
            server.process.communicate(timeout=30)  # it exits after the last response
            stderr_text = Path(stderr.name).read_text()
            assert server.process.returncode == 0, stderr_text
            assert "Traceback" not in stderr_text, stderr_text
