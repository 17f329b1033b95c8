"""A loopback proxy in front of a server: it counts requests, slows them and breaks them."""

import http.client
import re
import socket
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

_ERRORS = {403: "AccessDenied", 409: "ConditionalRequestConflict", 501: "NotImplemented"}
_ERRORS |= {429: "TooManyRequests", 500: "InternalError", 502: "BadGateway", 503: "SlowDown"}


def options_for(endpoint):
    return {"endpoint_url": endpoint, "key": "testing", "secret": "testing-secret"}


class Request(NamedTuple):
    """`path` includes the query. `at_once` counts the requests under way, with this one.

    `signed` names the headers that its signature covers.
    """

    method: str
    path: str
    at_once: int
    signed: str


@dataclass
class Fault:
    action: object
    method: str | None
    path: str
    times: float
    skip: int
    after: bool
    once_each: bool
    just_hit: set = field(default_factory=set)
    hits: int = 0
    reached: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)


class Proxy(ThreadingHTTPServer):
    """Use it in a `with` block. It lists `requests`, and counts the bytes `received` and `sent`.

    `refuse(request, body)` may give a status, an S3 error code and any headers to answer with.
    """

    request_queue_size = 512

    def __init__(self, upstream, latency=0.0, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.refuse = lambda request, body: None
        self.upstream = urlsplit(upstream).netloc
        self.latency = latency
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.options = options_for(self.endpoint)
        self.requests = []
        self.sent = self.received = self.under_way = 0
        self.turn = threading.Lock()
        self._faults = []
        self._rate, self._free_at = None, 0.0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.heal()
        self.shutdown()
        self.server_close()

    def inject(
        self, action, method=None, path="", *, times=1, skip=0, after=False, once_each=False
    ):
        """Break `times` requests (or math.inf) whose path matches a pattern, after `skip` of them.

        With `after`, the server carries the request out first. With `once_each`, a request passes
        when it is made again. `action` is one of these, or a list of them to take in turn:
            a status such as 503: answer with that error.
            "drop": close the connection.
            "hang": never answer.
            "hold": carry on once the returned fault's `released` is set, or at `heal`.
            "cut": send half of the reply's body.
            "unconditional": leave out the condition of a create.
            "whole": leave out the range.
        """
        self._faults.append(fault := Fault(action, method, path, times, skip, after, once_each))
        return fault

    def throttle(self, rate):
        """Make request bodies share a link of so many bytes a second. Call it before any come."""
        self._rate = rate
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**13)

    def receive(self, stream, size):
        if not self._rate:
            return stream.read(size)
        body = bytearray()
        while piece := stream.read(min(size - len(body), 2**13)):
            body += piece
            time.sleep(self._turn_on_link(len(piece)))
        return bytes(body)

    def _turn_on_link(self, size):
        """How long until these bytes have passed, after those that are already waiting."""
        with self.turn:
            self._free_at = max(self._free_at, time.monotonic()) + size / self._rate
            return max(self._free_at - time.monotonic(), 0)

    def heal(self):
        faults, self._faults = self._faults, []
        for fault in faults:
            fault.released.set()

    def count(self, method=None, path=""):
        return sum(_matches(request, method, path) for request in self.requests)

    def handle_error(self, request, client_address):
        """Clients hang up, and are killed, on purpose."""

    def admit(self, method, path, size, signed):
        """Note a request, and return the fault that it is due."""
        with self.turn:
            self.under_way += 1
            self.received += size
            self.requests.append(request := Request(method, unquote(path), self.under_way, signed))
            for fault in self._faults:
                if fault.hits < fault.times and _matches(request, fault.method, fault.path):
                    fault.skip -= 1
                    fault.just_hit ^= {(method, path)}
                    if fault.skip < 0 and ((method, path) in fault.just_hit or not fault.once_each):
                        fault.hits += 1
                        turns = fault.action if isinstance(fault.action, list) else [fault.action]
                        return replace(fault, action=turns[(fault.hits - 1) % len(turns)])
        return None


def _matches(request, method, path):
    return method in (None, request.method) and re.search(path, request.path) is not None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        size = int(self.headers.get("Content-Length", 0))
        body = self.server.receive(self.rfile, size)
        if self.headers["Transfer-Encoding"] == "chunked":  # As botocore uploads over TLS.
            del self.headers["Transfer-Encoding"]
            size = len(body := b"".join(self._chunks()))
        if len(body) < size:  # The client died while sending.
            self.close_connection = True
            return
        # A deletion names its keys in its body, so mark the ones that only renew a lease.
        is_renewal = self.command == "POST" and b"_log/lease" in body
        signed = self.headers.get("Authorization", "").partition("SignedHeaders=")[2].split(",")[0]
        self.path = self.path.removeprefix(f"http://{self.server.upstream}")  # As a web proxy.
        fault = self.server.admit(self.command, self.path + "#renewal" * is_renewal, size, signed)
        try:
            time.sleep(self.server.latency)
            if refusal := self.server.refuse(self, body):
                reply = self._error(*refusal)
            else:
                reply = self._broken(fault, body) if fault else self._forward(body)
        finally:
            with self.server.turn:
                self.server.under_way -= 1
        if reply:
            self._send(*reply, cut=bool(fault) and fault.action == "cut")
        else:
            self.close_connection = True

    do_GET = do_PUT = do_POST = do_DELETE = do_HEAD = relay

    def log_message(self, *arguments):
        """Requests are listed in the proxy."""

    def _chunks(self):
        size = None
        while size != 0:
            size = int(self.rfile.readline(), 16)
            yield self.server.receive(self.rfile, size + 2)[:size]

    def _broken(self, fault, body):
        if fault.action == "unconditional":
            del self.headers["If-None-Match"]
            self.path = self.path.replace("ifGenerationMatch", "ignored")
        if fault.action == "whole":
            del self.headers["Range"]
        reply = self._forward(body) if fault.after else None
        fault.reached.set()
        if fault.action in ("hang", "hold"):
            fault.released.wait()
        if fault.action in ("hang", "drop"):
            return None
        if isinstance(fault.action, int):
            return self._error(fault.action, _ERRORS[fault.action])
        return reply or self._forward(body)

    def _error(self, status, code, headers=None):
        """Like S3, it quotes the caller's credentials."""
        about = f"injected for {self.headers.get('Authorization', '').partition('/')[0]}"
        text = f"<Error><Code>{code}</Code><Message>{about}</Message></Error>"
        return (
            status,
            [("Content-Type", "application/xml"), *(headers or {}).items()],
            text.encode(),
        )

    def _forward(self, body):
        del self.headers["Expect"]
        with closing(http.client.HTTPConnection(self.server.upstream)) as connection:
            connection.request(self.command, self.path, body, dict(self.headers))
            reply = connection.getresponse()
            return reply.status, reply.getheaders(), reply.read()

    def _send(self, status, headers, body, cut):
        self.send_response_only(status)
        sizes = [value for name, value in headers if name.lower() == "content-length"]
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", sizes[0] if sizes else len(body))
        with self.server.turn:
            self.server.sent += len(body)
        self.close_connection |= cut
        with suppress(OSError):
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body[: len(body) // 2] if cut else body)
