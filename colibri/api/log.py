"""The Log facade and `open_log`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from colibri.api.evidence import EvidenceMethods
from colibri.api.history import HistoryMethods
from colibri.api.ingestion import IngestionMethods
from colibri.api.reading import ReadingMethods
from colibri.api.remote.facade import RemoteMethods, open_client
from colibri.api.retention import RetentionMethods
from colibri.api.runtime import Runtime
from colibri.api.sessions import SessionMethods
from colibri.api.verification import VerificationMethods
from colibri.api.witnessing import WitnessMethods
from colibri.core.errors import InvalidParams
from colibri.core.zones import ZoneBounds
from colibri.store.connection import LOCK_TIMEOUT_SECONDS
from colibri.store.connection_thread import await_shielded
from colibri.store.files import FilePath
from colibri.store.location import find_server_url, locate_store


class Log(
    SessionMethods,
    ReadingMethods,
    VerificationMethods,
    EvidenceMethods,
    IngestionMethods,
    RetentionMethods,
    HistoryMethods,
    WitnessMethods,
):
    """An open log. Any number of tasks on its event loop may share it."""


class RemoteLog(RemoteMethods, Log):
    """A log on a team server."""


@asynccontextmanager
async def open_log(
    db: FilePath | None = None,
    *,
    read_only: bool = False,
    create: bool = True,
    anchor_dir: FilePath | None = None,
    bounds: ZoneBounds | None = None,
    busy_timeout: float = LOCK_TIMEOUT_SECONDS,
    mask_thoughts: bool = True,
    token: str | None = None,
) -> AsyncIterator[Log]:
    """Open the store or server at `db`, else COLIBRI_DB, else COLIBRI_URL, else the default store.

    A server needs `token`, which defaults to COLIBRI_TOKEN.

    With `read_only`, never create or modify anything. On exit, including cancellation, complete the
    queued writes and save a checkpoint.
    """
    if url := find_server_url(db):
        if anchor_dir or bounds or not mask_thoughts:
            raise InvalidParams(
                "anchor_dir, bounds and mask_thoughts apply to a store; set them on the server."
            )
        connection = open_client(url, token, read_only=read_only, retry_timeout=busy_timeout)
        async with connection as client:
            yield RemoteLog(client)
        return
    if token is not None:
        raise InvalidParams("token applies to a server; pass its URL as db, or set COLIBRI_URL.")
    store = await asyncio.to_thread(
        locate_store, db, anchor_dir=anchor_dir, read_only=read_only, bounds=bounds
    )
    runtime = Runtime(store, busy_timeout, mask_thoughts=mask_thoughts)
    try:
        await runtime.open(create)
        yield Log(runtime)
    finally:
        await await_shielded(runtime.close())
