"""A loopback relay that delays each request and counts the traffic, for any HTTP client.

It has a process of its own and parses nothing, so it takes little from what is measured.
"""

import asyncio
import multiprocessing
from urllib.parse import urlsplit

_PORT, _REQUESTS, _BYTES = range(3)


class Link:
    """Use it in a `with` block, and send requests to `endpoint`."""

    def __init__(self, upstream, latency):
        context = multiprocessing.get_context("spawn")
        self._numbers, self._ready = context.RawArray("q", 3), context.Event()
        arguments = urlsplit(upstream), latency, self._numbers, self._ready
        self._process = context.Process(target=_serve, args=arguments, daemon=True)

    def __enter__(self):
        self._process.start()
        self._ready.wait()
        self.endpoint = f"http://127.0.0.1:{self._numbers[_PORT]}"
        return self

    def __exit__(self, *error):
        self._process.kill()
        self._process.join()

    def traffic(self):
        """The GET requests so far, and the bytes of all replies."""
        return self._numbers[_REQUESTS], self._numbers[_BYTES]


class _End(asyncio.Protocol):
    """One side of a relayed connection. `on_data` hands what arrives to the other."""

    def __init__(self, on_data):
        self._on_data, self.other = on_data, None

    def connection_made(self, transport):
        self.transport = transport
        transport.pause_reading()

    def data_received(self, data):
        self._on_data(self.other.transport, data)

    def connection_lost(self, error):
        if self.other:
            self.other.transport.close()


def _serve(upstream, latency, numbers, ready):
    loop, joining = asyncio.new_event_loop(), set()

    def ask(transport, data):
        numbers[_REQUESTS] += data.startswith(b"GET ")
        loop.call_later(latency, transport.write, data)

    def answer(transport, data):
        numbers[_BYTES] += len(data)
        transport.write(data)

    async def join(near):
        _, far = await loop.create_connection(
            lambda: _End(answer), upstream.hostname, upstream.port
        )
        near.other, far.other = far, near
        near.transport.resume_reading()
        far.transport.resume_reading()

    def accept():
        joining.add(loop.create_task(join(near := _End(ask))))
        return near

    server = loop.run_until_complete(loop.create_server(accept, "127.0.0.1", 0, backlog=1024))
    numbers[_PORT] = server.sockets[0].getsockname()[1]
    ready.set()
    loop.run_forever()
