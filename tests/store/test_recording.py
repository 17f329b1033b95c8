"""What must not hold up a recording's next step."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import diskreplay as dr
from diskreplay.store.writing.committer import Committer
from diskreplay.store.writing.sealer import Sealer
from tests.support import need, python


def test_a_seal_that_begins_just_before_a_commit_stops_no_add(path, tiny, monkeypatch):
    may_write, is_waiting = threading.Event(), threading.Event()
    write, wait = Sealer.write, Sealer.wait

    def slow_write(*arguments):
        may_write.wait()
        return write(*arguments)

    def noted_wait(sealer):
        is_waiting.set()
        wait(sealer)

    def begin_a_seal(committer, kind):  # Between the commit's first wait and its capture.
        monkeypatch.setattr(Committer, "_write_pages", lambda *_: None)
        buffer.extend({"tick": np.arange(1, 16)})
        monkeypatch.setattr(Sealer, "wait", noted_wait)

    with dr.open(path, flush_every=None) as buffer, ThreadPoolExecutor(2) as threads:
        buffer.add(tick=0)
        monkeypatch.setattr(Sealer, "write", slow_write)
        monkeypatch.setattr(Committer, "_write_pages", begin_a_seal)
        try:
            flushing = threads.submit(buffer.flush)
            assert is_waiting.wait(30)
            threads.submit(buffer.add, tick=16).result(30)
        finally:
            may_write.set()
        flushing.result()
        with dr.open(path, "r") as reader:
            assert reader.get(reader.ids())["tick"].tolist() == list(range(17))


def test_no_add_after_the_first_starts_a_thread_or_imports_a_module(path):
    need("av")
    need("imagecodecs")
    step = {"camera": np.zeros((32, 32, 3), np.uint8), "far": np.zeros((32, 32), np.uint16)}
    with dr.open(path, compression={"camera": "h264", "far": "depth"}) as buffer:
        buffer.add(step)
        threads, modules = set(threading.enumerate()), set(sys.modules)
        for _ in range(40):
            buffer.add(step)
        assert set(threading.enumerate()) <= threads
        buffer.flush()
        assert sys.modules.keys() == modules


FIRST_ADD = """
import sys
import numpy as np
import diskreplay as dr

step = {"camera": np.zeros((32, 32, 3), np.uint8), "far": np.zeros((32, 32), np.uint16)}
with dr.open(sys.argv[1], compression={"camera": "h264", "far": "depth"}) as buffer:
    modules = set(sys.modules)
    buffer.add(step, reward=1.0)
    print(len(buffer), *set(sys.modules) - modules)
"""


def test_the_codecs_that_open_names_are_loaded_before_the_first_add(path):
    need("av")
    need("imagecodecs")
    assert python(FIRST_ADD, path).split() == ["1"]
