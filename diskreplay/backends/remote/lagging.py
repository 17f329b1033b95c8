"""Replacing an object more often than its server allows: some take one write a second to a key."""

import asyncio
from contextlib import suppress

from diskreplay.backends.remote.client import BucketClient
from diskreplay.backends.remote.driver import Body, Guard
from diskreplay.errors import Error


class LaggingObject:
    """An object that may be out of date. Its coroutines run on the process's loop."""

    def __init__(self, client: BucketClient, key: str) -> None:
        self._client, self._key = client, key
        self._newest: Body | None = None
        self._sender: asyncio.Task[None] | None = None

    async def replace(self, body: Body, guard: Guard) -> None:
        """Wait for one attempt at most. After that, the newest body is sent in the background."""
        self._newest = body
        if self._sender is None or self._sender.done():
            tried = asyncio.Event()
            self._sender = asyncio.create_task(self._send(guard, tried))
            self._sender.add_done_callback(lambda _: tried.set())
            await tried.wait()

    async def drop(self) -> None:
        """Give up on what has not been sent."""
        if self._sender:
            self._sender.cancel()
            await asyncio.wait([self._sender])

    async def _send(self, guard: Guard, tried: asyncio.Event) -> None:
        with suppress(Error):  # A lasting fault is reported by the next write that matters.
            while body := self._newest:
                self._newest = None
                await self._client.replace(self._key, body, guard, on_failure=tried.set)
