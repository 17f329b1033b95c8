"""The web server: on loopback, and for its own page alone."""

import json
import re
import socketserver
import sys
import threading
import warnings
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from typing import Any, Self

import numpy as np

from diskreplay.base import checks, conditions
from diskreplay.base.checks import ArrayLike
from diskreplay.errors import Error, NoSuchEpisode, UsageError
from diskreplay.multi.discovery import Addresses, Options
from diskreplay.viewer.api import Api, Query
from diskreplay.viewer.editor import Editor
from diskreplay.viewer.peers import is_stranger
from diskreplay.viewer.stores import Stores
from diskreplay.viewer.tracker import Choice
from diskreplay.viewer.watcher import Watcher

# Any port, since a tunnel may forward another one. A rebound DNS name is what must not pass.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE)
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_PROBE_BYTES = 2**14
_MAX_EDIT_BYTES = 2**16


class Viewer:
    """Serves a web page that browses and plays episodes, until it is closed.

    It listens on 127.0.0.1, answers from background threads, and without `edit` only reads. It
    waits for a store that does not exist yet, and leaves out one whose fields differ from the
    others'.

    Args:
        stores: a store's path or URL, a folder of stores, a glob, or a list of these.
        port: 0 takes any free one.
        storage_options: passed to fsspec, as in `open`.
        episodes: show only the episodes that have these ids in their own stores.
        where: show only the episodes that meet these conditions, as in `episodes.find`.
        checkpoint: show each store as it was at the checkpoint with this name.
        edit: let the page at `url` tag, trim and label the episodes of a single store.

    Raises: `UsageError` if the port is taken, a condition is malformed, no store has one of the
    episodes, or `edit` comes with a checkpoint or without a single store; `StorageError` or
    `CorruptionError` if no store that is found can be read.
    """

    def __init__(
        self,
        stores: Addresses,
        *,
        port: int = 0,
        storage_options: Options = None,
        episodes: ArrayLike | None = None,
        where: str | Iterable[str] | None = None,
        checkpoint: str | None = None,
        edit: bool = False,
    ) -> None:
        if edit and checkpoint is not None:
            raise UsageError("a checkpoint cannot be edited; rewind the store to it first")
        if checks.whole("port", port, least=0) > 65535:
            raise UsageError(f"port must be at most 65535, not {port}")
        choice = Choice(
            None if episodes is None else checks.id_array("episodes", episodes),
            () if where is None else conditions.checked(where),
        )
        try:
            self._server = _Server(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise UsageError(
                f"cannot listen on port {port} ({error.strerror}); port 0 takes any free one"
            ) from error
        with ExitStack() as undo:
            undo.callback(self._server.server_close)
            self._stores = Stores(stores, storage_options, choice, checkpoint)
            undo.callback(self._stores.close)
            _check_choice(self._stores, choice)
            watcher = Watcher(self._stores)
            undo.callback(watcher.stop)
            self._server.api = Api(self._stores, watcher)
            if edit:
                address = self._stores.lone_address()
                self._server.editor = Editor(address, storage_options, watcher.catch_up)
                undo.callback(self._server.editor.close)
            self._parts = undo.pop_all()
        threading.Thread(target=self._server.serve_forever, args=[0.1], daemon=True).start()

    @property
    def url(self) -> str:
        """The address at which a browser finds the page. With `edit`, it holds the secret."""
        query = f"?secret={editor.secret}" if (editor := self._server.editor) else ""
        return f"http://127.0.0.1:{self._server.server_address[1]}/{query}"

    def close(self) -> None:
        """Stop serving, and close the stores. Calling it again does nothing."""
        self._server.is_closed = True
        self._server.shutdown()
        self._parts.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _check_choice(stores: Stores, choice: Choice) -> None:
    if (unknown := choice.episodes) is not None:
        for tracker in stores.shown.values():
            unknown = np.setdiff1d(unknown, tracker.reader.episodes.ids())
        if len(unknown):
            raise NoSuchEpisode(f"there is no episode {unknown[0]}")
    if doubt := stores.doubt_about(choice.where):
        warnings.warn(doubt, stacklevel=3)


class _Server(socketserver.ThreadingTCPServer):
    """Not `HTTPServer`, which asks DNS for the machine's name."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 64
    is_closed = False
    api: Api
    editor: Editor | None = None

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # Browsers hang up all the time.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    """Other methods than these are answered with 501."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 60
    server: _Server

    def setup(self) -> None:
        super().setup()
        self._is_stranger = is_stranger(self.client_address, self.connection.getsockname())

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if self._is_welcome(wants_data := path.startswith("/api/")):
            if wants_data:
                self._answer(self.server.api.routes, path.removeprefix("/api/"), query)
            else:
                self._send_file(path.removeprefix("/") or "index.html")

    do_HEAD = do_GET

    def do_POST(self) -> None:
        self.close_connection = True  # A body that is refused is left unread.
        editor, size = self.server.editor, self.headers.get("Content-Length", "0")
        if not self._is_welcome(wants_data=True):
            return
        if editor is None:
            self._refuse(HTTPStatus.NOT_IMPLEMENTED, "the viewer was started without --edit")
        elif not editor.admits(self.headers.get("X-Secret", "")):
            self._refuse(HTTPStatus.FORBIDDEN, "open the address that the command printed")
        elif not re.fullmatch("[0-9]{1,9}", size) or int(size) > _MAX_EDIT_BYTES:
            self._refuse(HTTPStatus.BAD_REQUEST, f"an edit takes at most {_MAX_EDIT_BYTES:,} bytes")
        elif len(body := self.rfile.read(int(size))) == int(size):
            self._answer(editor.routes, self.path.removeprefix("/edit/"), body.decode("latin-1"))

    def _is_welcome(self, wants_data: bool) -> bool:
        """A request that is not has been refused."""
        hosts = self.headers.get_all("Host", [])
        site = self.headers.get("Sec-Fetch-Site", "none")
        if self.server.is_closed:
            self.close_connection = True
        elif self._is_stranger:
            self._refuse(HTTPStatus.FORBIDDEN, "the viewer answers only to the user who started it")
        elif len(hosts) != 1 or not _OWN_HOST.fullmatch(hosts[0]):
            self._refuse(HTTPStatus.FORBIDDEN, "the viewer answers only to 127.0.0.1 and localhost")
        elif wants_data and site not in ("none", "same-origin"):
            self._refuse(HTTPStatus.FORBIDDEN, "the viewer answers only to its own page")
        else:
            return True
        return False

    def log_message(self, format: str, *args: Any) -> None:
        """The page asks every second, which is not worth a line in the terminal."""

    def _send_file(self, name: str) -> None:
        known = {file.name: file for file in (files("diskreplay.viewer") / "static").iterdir()}
        kind = _TYPES.get(name.rpartition(".")[2])
        if name in known and kind:
            self._send(HTTPStatus.OK, f"{kind}; charset=utf-8", known[name].read_bytes())
        else:
            self._refuse(HTTPStatus.NOT_FOUND, "there is no such page")

    def _answer(self, routes: Mapping[str, Callable[[Query], Any]], name: str, query: str) -> None:
        route = routes.get(name)
        if route is None:
            return self._refuse(HTTPStatus.NOT_FOUND, "there is no such page")
        try:
            result = route(Query(query))
        except KeyError as error:
            return self._refuse(HTTPStatus.GONE, str(error.args[0]))
        except UsageError as error:
            return self._refuse(HTTPStatus.BAD_REQUEST, str(error))
        except (Error, OSError, MemoryError) as error:
            return self._refuse(HTTPStatus.INTERNAL_SERVER_ERROR, str(error) or "out of memory")
        if isinstance(result, bytes):
            return self._send(HTTPStatus.OK, "application/octet-stream", result)
        body = json.dumps(result, allow_nan=False, separators=(",", ":")).encode()
        return self._send(HTTPStatus.OK, "application/json", body)

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        self._send(status, "application/json", json.dumps({"error": message}).encode())

    def _send(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        headers = {**_HEADERS, "Content-Type": kind}
        if "deflate" in self.headers.get("Accept-Encoding", "") and _shrinks(body):
            body, headers["Content-Encoding"] = zlib.compress(body, 1), "deflate"
        if self.close_connection:
            headers["Connection"] = "close"
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def _shrinks(body: bytes) -> bool:
    """Game frames compress quickly and well, which helps through a tunnel. Photographs do not."""
    probe = body[len(body) // 2 :][:_PROBE_BYTES]
    return len(probe) == _PROBE_BYTES and len(zlib.compress(probe, 1)) < _PROBE_BYTES // 4
