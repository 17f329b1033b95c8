"""Asking a viewer what its page asks."""

import http.client
import json
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.parse import urlencode, urlsplit


@contextmanager
def command(*arguments):
    """A process that runs `diskreplay view`, and the address that it prints."""
    line = [sys.executable, "-m", "diskreplay", "view", *map(str, arguments), "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    hear_interrupts = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(line, preexec_fn=hear_interrupts, **pipes) as process:
        try:
            yield process, re.search(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.kill()


def request(url, path, method="GET", headers=None, body=None):
    connection = http.client.HTTPConnection("127.0.0.1", urlsplit(url).port, timeout=60)
    try:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.headers, response.read()
    finally:
        connection.close()


def ask(viewer, name, expect=200, **parameters):
    status, headers, body = request(viewer.url, f"/api/{name}?{urlencode(parameters, doseq=True)}")
    assert status == expect, body
    if headers["Content-Type"] != "application/json":
        return body
    return json.loads(body, parse_constant=_refuse)


def until(look, holds):
    deadline = time.monotonic() + 60
    while not holds(seen := look()):
        assert time.monotonic() < deadline, seen
        time.sleep(0.02)
    return seen


def settled(viewer, **expected):
    """The summary, once it has these values and every return is read."""
    wanted = {"pending": 0, **expected}.items()
    return until(lambda: ask(viewer, "summary"), lambda summary: wanted <= summary.items())


def column(viewer, name, **parameters):
    return [row[name] for row in ask(viewer, "episodes", **parameters)["rows"]]


def _refuse(constant):
    raise AssertionError(f"browsers cannot parse {constant}")
