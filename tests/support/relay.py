"""A TCP relay in front of a test's own cluster, which can disconnect at a commit."""

import asyncio
from contextlib import asynccontextmanager, suppress


class Relay:
    def __init__(self, port):
        self.upstream = port
        self.disconnect_at = None
        """`before` or `after`: on which side of the next commit of events to disconnect."""
        self.reject_after_disconnect = self.rejecting = False
        self.disconnect_count = 0
        self._tasks = set()

    def rewrite_address(self, db):
        return db.replace(f":{self.upstream}/", f":{self.port}/")

    async def _handle_client(self, client, to_client):
        self._tasks.add(asyncio.current_task())
        server, to_server = await asyncio.open_connection("127.0.0.1", self.upstream)
        forwarder = asyncio.create_task(self._forward_responses(server, to_client))
        try:
            appending = False
            while not self.rejecting and (data := await client.read(1 << 16)):
                appending |= b'"kind":"thought"' in data
                if appending and self.disconnect_at and b"COMMIT\0" in data:
                    side, self.disconnect_at, self.rejecting = (
                        self.disconnect_at,
                        None,
                        self.reject_after_disconnect,
                    )
                    self.disconnect_count += 1
                    forwarder.cancel()
                    await asyncio.wait([forwarder])
                    if side == "after":
                        to_server.write(data)
                        assert b"COMMIT" in await server.read(1 << 16)
                    break
                to_server.write(data)
        except (ConnectionError, asyncio.CancelledError):
            pass
        finally:
            forwarder.cancel()
            to_server.close()
            to_client.close()

    async def _forward_responses(self, server, to_client):
        with suppress(ConnectionError):
            while data := await server.read(1 << 16):
                to_client.write(data)
        to_client.close()


@asynccontextmanager
async def start_relay(cluster):
    relay = Relay(cluster.port)
    async with await asyncio.start_server(relay._handle_client, "127.0.0.1", 0) as server:
        relay.port = server.sockets[0].getsockname()[1]
        try:
            yield relay
        finally:
            for task in relay._tasks:
                task.cancel()
            await asyncio.gather(*relay._tasks, return_exceptions=True)
