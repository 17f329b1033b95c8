"""A folder served on loopback, as a web site and as the Hugging Face data set `user/data`."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class Site(ThreadingHTTPServer):
    """Use it in a `with` block."""

    request_queue_size = 256

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.endpoint = folder, f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, query = urlsplit(self.path)[2:4]
        if found := re.fullmatch(r"/api/datasets/user/data/tree/main/?(.*)", unquote(path)):
            self._tree(self.server.folder / found[1], "recursive=true" in query.lower())
        elif path.startswith("/api/"):
            self._send(200, b'{"id": "user/data"}')
        else:
            name = unquote(path).removeprefix("/datasets/user/data/resolve/main").strip("/")
            self._file(self.server.folder / name)

    do_HEAD = do_GET

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        paths = json.loads(body)["paths"] if body.startswith("{") else parse_qs(body)["paths"]
        found = [self.server.folder / name for name in paths]
        self._send(200, json.dumps([self._entry(each) for each in found if each.exists()]).encode())

    def log_message(self, *arguments):
        """A proxy lists the requests, where a test wants them."""

    def _tree(self, folder, is_recursive):
        if not folder.is_dir():
            return self._send(404, b"", {"X-Error-Code": "EntryNotFound"})
        found = folder.rglob("*") if is_recursive else folder.iterdir()
        return self._send(200, json.dumps([self._entry(each) for each in found]).encode())

    def _entry(self, file):
        content = file.read_bytes() if file.is_file() else b""
        return {
            "type": "file" if file.is_file() else "directory",
            "path": str(file.relative_to(self.server.folder)),
            "size": len(content),
            "oid": hashlib.sha1(content).hexdigest(),
        }

    def _file(self, file):
        if file.is_dir():
            base = "/" + str(file.relative_to(self.server.folder))
            names = (each.name + "/" * each.is_dir() for each in file.iterdir())
            links = "".join(f'<a href="{base}/{name}">.</a>' for name in names)
            return self._send(200, links.encode(), {"Content-Type": "text/html"})
        if not file.exists():
            return self._send(404, b"", {"X-Error-Code": "EntryNotFound"})
        content = file.read_bytes()
        if found := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            part = content[int(found[1]) : int(found[2]) + 1]
            where = f"bytes {found[1]}-{int(found[1]) + len(part) - 1}/{len(content)}"
            return self._send(206, part, {"Content-Range": where})
        return self._send(200, content)

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
