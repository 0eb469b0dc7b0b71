"""Resource subscriptions: polling the log for changes by any process, and notifying clients."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager

import mcp_types as types
from mcp.server.connection import Connection
from mcp.server.session import ServerSession
from mcp.server.subscriptions import (
    InMemorySubscriptionBus,
    ListenHandler,
    ResourcesListChanged,
    ResourceUpdated,
    ServerEvent,
)
from mcp.shared.exceptions import MCPError

from colibri.api.log import Log
from colibri.api.serving import LogPosition, read_changes, read_position
from colibri.core.errors import ColibriError
from colibri.server.mcp.context import Context, bind_context, get_principal
from colibri.server.mcp.resources import CHECKPOINT_URI, SESSION_PREFIX, TASK_PREFIX, split_uri

_POLL_INTERVAL_SECONDS = 0.2
"""Writes within one interval produce one notification."""
_MAX_SUBSCRIPTIONS = 1000
_MAX_URI_CHARS = 4096

logger = logging.getLogger("colibri.server")


def get_connection(session: ServerSession) -> Connection:
    """Return the connection of `session`. This is the only use of a private name of the SDK."""
    return session._connection


class Subscriptions:
    """The handlers of `subscriptions/listen`, `resources/subscribe` and `resources/unsubscribe`."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._watchers: dict[str | None, _ChangeWatcher] = {}
        """One watcher per restricted agent, and one shared by principals with full read access."""

    def _get_watcher(self, context: Context) -> "_ChangeWatcher":
        log, owner = bind_context(self._log, context), get_principal(context).owner
        if owner not in self._watchers:
            self._watchers[owner] = _ChangeWatcher(log)
        return self._watchers[owner]

    def close_streams(self) -> None:
        """Make each open `subscriptions/listen` request send its closing result."""
        for watcher in self._watchers.values():
            watcher.listen_handler.close()

    async def listen_for_changes(
        self, context: Context, params: types.SubscriptionsListenRequestParams
    ) -> types.SubscriptionsListenResult:
        uris = params.notifications.resource_subscriptions or []
        _check_limits(uris)
        watcher = self._get_watcher(context)
        async with watcher.watch_uris(uris):
            return await watcher.listen_handler(context, params)

    async def subscribe_resource(
        self, context: Context, params: types.SubscribeRequestParams
    ) -> types.EmptyResult:
        await (await self.ensure_subscriber(context)).add_uri(params.uri)
        return types.EmptyResult()

    async def unsubscribe_resource(
        self, context: Context, params: types.UnsubscribeRequestParams
    ) -> types.EmptyResult:
        await (await self.ensure_subscriber(context)).remove_uri(params.uri)
        return types.EmptyResult()

    async def ensure_subscriber(self, context: Context) -> "_Subscriber":
        """Get or create the subscriber of a stateful connection. It closes with the connection."""
        connection = get_connection(context.session)
        subscriber: _Subscriber | None = connection.state.get(__name__)
        if subscriber is None:
            subscriber = connection.state[__name__] = _Subscriber(
                self._get_watcher(context), context.session
            )
            connection.exit_stack.push_async_callback(subscriber.close)
            await subscriber.add_uri("")  # watches the resource list only
        return subscriber


class _ChangeWatcher:
    """Poll the log while at least one client is subscribed, and publish changes on `bus`."""

    def __init__(self, log: Log) -> None:
        self.bus = InMemorySubscriptionBus()
        self.listen_handler = ListenHandler(self.bus)
        self._log = log
        self._uri_counts: Counter[str] = Counter()
        self._watch_count = 0
        self._task: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def watch_uris(self, uris: Iterable[str]) -> AsyncIterator[None]:
        """Publish every later change to `uris` or to the resource list, until exit."""
        position, requested = await read_position(self._log), Counter(uris)
        if self._task is None:
            self._task = asyncio.create_task(self._poll_changes(position), name="colibri watcher")
        self._watch_count += 1
        self._uri_counts += requested
        try:
            yield
        finally:
            self._uri_counts -= requested
            self._watch_count -= 1
            if not self._watch_count:
                self._task.cancel()
                self._task = None

    async def _poll_changes(self, position: LogPosition) -> None:
        while True:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            try:
                changes = await read_changes(self._log, position)
            except ColibriError as error:
                logger.debug("Cannot read changes; retrying. %s", error)
                continue
            if changes.position == position:
                continue
            changed = {(TASK_PREFIX, id) for id in changes.task_ids}
            changed |= {(SESSION_PREFIX, id) for id in changes.session_ids}
            if changes.position.checkpoint != position.checkpoint:
                changed.add((CHECKPOINT_URI, ""))
            position = changes.position
            for uri in list(self._uri_counts):
                if changes.all_changed or split_uri(uri) in changed:
                    await self.bus.publish(ResourceUpdated(uri))
            if changes.listing_changed:
                await self.bus.publish(ResourcesListChanged())


class _Subscriber:
    """One connection's subscriptions. Its own task sends, so a slow client delays only itself."""

    def __init__(self, watcher: _ChangeWatcher, session: ServerSession) -> None:
        self._watcher, self._session = watcher, session
        self._watches: dict[str, AsyncExitStack] = {}
        self._pending_events: set[ServerEvent] = set()
        self._send_task: asyncio.Task[None] | None = None
        self._unsubscribe = watcher.bus.subscribe(self._on_event)

    async def add_uri(self, uri: str) -> None:
        if uri not in self._watches:
            _check_limits([*filter(None, self._watches), uri])
            watch = self._watches[uri] = AsyncExitStack()
            await watch.enter_async_context(self._watcher.watch_uris([uri]))
            if self._watches.get(uri) is not watch:  # removed concurrently
                await watch.aclose()

    async def remove_uri(self, uri: str) -> None:
        if watch := self._watches.pop(uri, None):
            await watch.aclose()

    async def close(self) -> None:
        self._unsubscribe()
        if self._send_task:
            self._send_task.cancel()
        for uri in list(self._watches):
            await self.remove_uri(uri)

    def _on_event(self, event: ServerEvent) -> None:
        if isinstance(event, ResourcesListChanged) or getattr(event, "uri", None) in self._watches:
            self._pending_events.add(event)
            if self._send_task is None or self._send_task.done():
                self._send_task = asyncio.create_task(self._send_events())

    async def _send_events(self) -> None:
        while self._pending_events:
            if isinstance(event := self._pending_events.pop(), ResourceUpdated):
                await self._session.send_resource_updated(event.uri)
            else:
                await self._session.send_resource_list_changed()


def _check_limits(uris: list[str]) -> None:
    if len(uris) > _MAX_SUBSCRIPTIONS or any(len(uri) > _MAX_URI_CHARS for uri in uris):
        raise MCPError(
            types.INVALID_PARAMS,
            f"The limit is {_MAX_SUBSCRIPTIONS:,} subscriptions, "
            f"and {_MAX_URI_CHARS:,} characters per URI.",
        )
