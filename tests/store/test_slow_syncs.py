"""On a busy disk a call takes as long as its longest chain of syncs, each after the one before."""

import os
import stat
import threading
import time
from collections import Counter

import numpy as np
import pytest

import diskreplay as dr
from diskreplay import health


class Rounds:
    """Counts that chain with a logical clock, which threads pass on as they start and are joined.

    A thread's first sync lasts until its starter has begun to sync or to wait, so that it cannot
    take the work of threads that are still to start.
    """

    def __init__(self, monkeypatch):
        self.folders = Counter()
        self._depths, self._starters, self._starting = Counter(), {}, set()
        self._changed = threading.Condition()
        start, join = threading.Thread.start, threading.Thread.join

        def started(thread):
            me = threading.current_thread()
            self._depths[thread], self._starters[thread] = self._depths[me], me
            self._starting.add(me)
            start(thread)

        def joined(thread, timeout=None):
            me = self._stop_starting()
            join(thread, timeout)
            self._depths[me] = max(self._depths[me], self._depths[thread])

        monkeypatch.setattr(threading.Thread, "start", started)
        monkeypatch.setattr(threading.Thread, "join", joined)
        monkeypatch.setattr(os, "fsync", self._sync)

    def of(self, call):
        before = self._depths[threading.current_thread()]
        self.folders.clear()
        call()
        return self._depths[self._stop_starting()] - before

    def _stop_starting(self):
        with self._changed:
            self._starting.discard(me := threading.current_thread())
            self._changed.notify_all()
        return me

    def _sync(self, descriptor):
        me, about = self._stop_starting(), os.fstat(descriptor)
        time.sleep(0.025)  # Quicker syncs are not worth a thread.
        with self._changed:
            self._changed.wait_for(lambda: self._starters.get(me) not in self._starting, 1)
            self._depths[me] += 1
            self.folders[about.st_ino] += stat.S_ISDIR(about.st_mode)


def steps(count, fields):
    values = np.random.default_rng(0).random(count, np.float32)
    return {f"field{number}": values for number in range(fields)}


@pytest.mark.parametrize("fields", [3, 24])
def test_no_call_waits_for_more_syncs_as_fields_are_added(path, monkeypatch, fields):
    rounds = Rounds(monkeypatch)
    buffer = dr.open(path, sampler=dr.Prioritized(), flush_every=None)
    assert rounds.of(lambda: buffer.extend(steps(300, fields))) <= 2
    assert rounds.of(buffer.flush) == 2
    assert rounds.of(lambda: buffer.checkpoint("saved")) == 2
    assert rounds.of(buffer.close) <= 12  # At 200 ms each, that is 2.4 s.
    assert health.verify(path).ok


def test_closing_syncs_the_pages_of_a_large_index_together(path, monkeypatch):
    rounds = Rounds(monkeypatch)
    buffer = dr.open(path, sampler=dr.Prioritized(), flush_every=None)
    buffer.extend(steps(300_000, 3))
    buffer.flush()
    buffer.update_priorities(buffer.ids()[::100], np.full(3000, 2.0))
    assert rounds.of(buffer.close) <= 15  # Pages, and then their fences, take two rounds each.
    assert health.verify(path).ok


def test_a_folder_is_synced_once_for_all_of_its_new_files(path, monkeypatch, tiny):
    rounds = Rounds(monkeypatch)
    buffer = dr.open(path, flush_every=None)
    buffer.extend(steps(160, 1))
    rounds.of(buffer.close)
    assert len(list((path / "_index/id").glob("c.*"))) >= 10
    assert rounds.folders[(path / "_index/id").stat().st_ino] == 2  # The shards, then zarr.json.
