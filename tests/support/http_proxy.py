"""A TCP proxy in front of a test's own HTTP server, which cuts responses."""

import asyncio
import logging
from contextlib import asynccontextmanager

logger = logging.getLogger(__name__)


class CuttingProxy:
    def __init__(self, upstream_port):
        self.cuts = []
        """For each of the next responses, the bytes to forward before the connection is closed."""
        self.cut_count = 0
        self._upstream_port, self._tasks = upstream_port, set()

    async def _handle_client(self, client, to_client):
        self._tasks.add(asyncio.current_task())
        server, to_server = await asyncio.open_connection("127.0.0.1", self._upstream_port)
        remaining_bytes = None

        async def forward_requests():
            nonlocal remaining_bytes
            while data := await client.read(1 << 16):
                if data.startswith(b"POST "):
                    remaining_bytes = self.cuts.pop(0) if self.cuts else None
                to_server.write(data)

        async def forward_responses():
            nonlocal remaining_bytes
            while data := await server.read(1 << 16):
                to_client.write(data[:remaining_bytes])
                if (
                    remaining_bytes is not None
                    and (remaining_bytes := remaining_bytes - len(data)) < 0
                ):
                    self.cut_count += 1
                    return

        tasks = [*map(asyncio.create_task, (forward_requests(), forward_responses()))]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            logger.debug("The proxy stopped with an open connection.")
        finally:
            for task in tasks:
                task.cancel()
            to_client.close()
            to_server.close()
            await asyncio.gather(*tasks, return_exceptions=True)


@asynccontextmanager
async def start_cutting_proxy(upstream_port):
    proxy = CuttingProxy(upstream_port)
    async with await asyncio.start_server(proxy._handle_client, "127.0.0.1", 0) as server:
        proxy.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        try:
            yield proxy
        finally:
            for task in proxy._tasks:
                task.cancel()
            await asyncio.gather(*proxy._tasks, return_exceptions=True)
