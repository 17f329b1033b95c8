"""A bad message closes its own connection, says why, and stores nothing."""

import pickle
import struct

import numpy as np
import pytest

import diskreplay as dr
from tests.server.support import actions, asked, framed, replies, until


def extend(array=("<i8", [2], 0), first=1, name="extend", **arguments):
    steps = ["dict", [["action", ["array", array]]]]
    arguments = {"steps": steps, "stream": 0, "priority": None} | arguments
    call = {"name": name, "first": first, "bytes": 16, "arguments": arguments}
    return framed({"calls": [call], "commit": False, "leave": False}, np.int64([7, 8]).tobytes())


HELLO = framed({"client": "0123456789abcdef"})
LINE = framed({"line": "0123456789abcdef/0"})
BAD = {
    "a pickle": pickle.dumps(list(range(30))),
    "no id": extend(),
    "too much JSON": struct.pack("<4sQQ", b"DRP1", 2**40, 0),
    "too many bytes": HELLO + struct.pack("<4sQQ", b"DRP1", 2, 2**40),
    "not JSON": HELLO + struct.pack("<4sQQ", b"DRP1", 2, 0) + b"\xff{",
    "a list": HELLO + framed([1]),
    "objects": HELLO + extend(("|O", [2], 0)),
    "past the end": HELLO + extend(("<i8", [3], 0)),
    "a negative size": HELLO + extend(("<i8", [-1], 0)),
    "another call": HELLO + extend(name="clear"),
    "another argument": HELLO + extend(capacity=1),
    "no number": HELLO + extend(first="1"),
    "a line with no name": framed({"line": [1]}),
    "adds on a line": LINE + extend(),
    "a call that clients lack": LINE + asked("clear"),
    "a private call": LINE + asked("_store"),
    "a question with no number": LINE + asked("sample", 1, number=None),
    "a number from the past": LINE + asked("stats", number=5) + asked("stats", number=4),
    "objects as ids": LINE + asked("get", ["array", ["|O", [2], 0]]),
    "ids past the end": LINE + asked("get", ["array", ["<i8", [3], 0]]),
    "too many ids": LINE + struct.pack("<4sQQ", b"DRP1", 2, 2**40),
}


def test_bad_messages_close_their_own_connection_alone(path, address, caplog):
    with dr.open(path) as buf, buf.serve(address), dr.connect(address) as out:
        for count, (name, data) in enumerate(BAD.items()):
            out.add(action=count)
            cause = b"an oversized message" if "too m" in name else b"a malformed message"
            assert cause in replies(address, data), name
        out.flush()
        assert actions(buf) == [list(range(len(BAD)))]
    assert caplog.text.count("closed a connection") == len(BAD)


def test_half_a_message_stores_nothing_and_a_repeated_one_is_stored_once(path, address):
    with dr.open(path) as buf, buf.serve(address):
        for size in range(0, len(extend()), 7):
            replies(address, HELLO + extend()[:size])
        assert len(buf) == 0
        replies(address, HELLO + extend() + extend())
        replies(address, HELLO + extend())
        assert actions(buf) == [[7, 8]]
        until(lambda: buf.episodes[0].ended == "cut")


def test_a_question_too_large_for_a_message_is_refused_in_the_client(path, address, monkeypatch):
    monkeypatch.setattr("diskreplay.server.wire.MAX_ARRAY_BYTES", 2**20)
    with dr.open(path) as buf, buf.serve(address), dr.connect(address) as remote:
        buf.add(action=0)
        with pytest.raises(dr.UsageError, match="among several calls"):
            remote.update_priorities(np.arange(2**17), 1.0)
        assert remote.update_priorities(np.arange(2**16), 1.0) == 1


def test_a_call_too_large_for_a_message_is_refused_in_the_actor(path, address, monkeypatch):
    monkeypatch.setattr("diskreplay.server.wire.MAX_ARRAY_BYTES", 2**23)
    with dr.open(path) as buf, buf.serve(address), dr.connect(address) as out:
        with pytest.raises(dr.UsageError, match="among several calls"):
            out.extend({"obs": np.zeros((1100, 1000))})
        out.extend({"obs": np.zeros((400, 1000))})
        out.flush()
        assert len(buf) == 400
