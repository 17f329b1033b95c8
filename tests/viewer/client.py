"""Asking a viewer what its page asks."""

import http.client
import json
import time
from urllib.parse import urlencode, urlsplit


def request(url, path, method="GET", headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", urlsplit(url).port, timeout=60)
    try:
        connection.request(method, path, headers=headers or {})
        response = connection.getresponse()
        return response.status, response.headers, response.read()
    finally:
        connection.close()


def ask(viewer, name, expect=200, **parameters):
    status, headers, body = request(viewer.url, f"/api/{name}?{urlencode(parameters)}")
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
