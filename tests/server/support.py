import json
import socket
import struct
import threading
import time
from concurrent.futures import Future

from tests.support import episode


def step(count, **changes):
    """The step that `episode` has at a count."""
    return {name: column[0] for name, column in episode(count, 1, "open").items()} | changes


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.005)


def in_thread(call, *arguments):
    future = Future()

    def run():
        try:
            future.set_result(call(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def actions(buffer):
    return [each["action"].tolist() for each in buffer.episodes]


def endings(buffer):
    return buffer.episodes.table()["ended"].tolist()


def framed(header, data=b""):
    text = json.dumps(header).encode()
    return struct.pack("<4sQQ", b"DRP1", len(text), len(data)) + text + data


def asked(call, *arguments, number=1):
    stamp = b"" if number is None else struct.pack("<qd", number, 0)
    return framed({"call": call, "arguments": arguments, "options": ["dict", []]}, stamp)


def replies(address, data):
    """All that the server says to some bytes."""
    with socket.socket(socket.AF_UNIX) as raw:
        raw.settimeout(30)
        raw.connect(address)
        raw.sendall(data)
        raw.shutdown(socket.SHUT_WR)
        return raw.makefile("rb").read()
