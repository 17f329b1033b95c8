"""Readers beside a live writer, and one buffer in many threads."""

import multiprocessing
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import numpy as np
import pytest

import diskreplay as dr
from diskreplay import health
from diskreplay.view import store_of
from tests.stores import SCHEMA, add_rounds, assert_right, ticks_in
from tests.support import fingerprint, python
from tools.crash_loop.workload import STREAMS, values

pytestmark = [
    pytest.mark.usefixtures("tiny"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]


def read_while_it_changes(path, refreshes):
    newest = set()
    with dr.open(path, "r") as reader:
        while len(newest) < 15:
            assert_right(batch := reader.sample(16))
            assert batch.ids.tolist() == batch["tick"].tolist()
            if refreshes:
                reader.refresh()
                newest.add(int(reader.ids()[-1]))
            else:  # A stale reader finds its shards gone, and a new one finds commits gone.
                with dr.open(path, "r") as fresh:
                    assert_right(fresh.sample(4))
                    newest.add(int(fresh.ids()[-1]))


@pytest.mark.parametrize("rule", ["fifo", "thinned"])
def test_readers_in_other_processes_get_right_data_while_the_writer_evicts(rule, path):
    with dr.open(path, schema=SCHEMA, capacity=48, flush_every=None) as buffer:
        add_rounds(buffer, 0, 16)
        assert_right(buffer.sample(4))
        buffer.flush()
        process = multiprocessing.get_context("fork").Process
        readers = [process(target=read_while_it_changes, args=(path, each)) for each in (0, 1)]
        for reader in readers:
            reader.start()
        for first in count(16, 4):
            add_rounds(buffer, first, 4)
            if rule == "thinned":
                buffer.delete(buffer.ids()[::3])
            buffer.flush()
            if not any(reader.is_alive() for reader in readers):
                break
    assert [reader.exitcode for reader in readers] == [0, 0]


def test_a_reader_whose_shards_are_gone_catches_up_by_itself(path):
    with dr.open(path, schema=SCHEMA, capacity=30, flush_every=None) as buffer:
        add_rounds(buffer, 0, 10)
        buffer.compact()
        reader = dr.open(path, "r")
        add_rounds(buffer, 10, 20)
        buffer.flush()
        assert_right(batch := reader.sample(64))
        assert batch.ids.min() >= 60


def test_a_reader_keeps_its_own_priorities_and_gives_new_steps_the_highest(path):
    with dr.open(path, capacity=40, flush_every=None) as buffer:
        buffer.extend({"x": range(20)})
        buffer.flush()
        reader = dr.open(path, "r", sampler=dr.Prioritized(alpha=1, beta=1, eps=0), seed=0)
        expected = dict.fromkeys(range(20), 1.0)
        for turn in range(20):
            newest = max(expected)
            expected |= {newest: 5.0 + turn, newest - 1: 0.5}
            reader.update_priorities([newest, newest - 1], [5.0 + turn, 0.5])
            expected |= dict.fromkeys(buffer.extend({"x": range(7)}).tolist(), 5.0 + turn)
            buffer.compact() if turn % 7 == 3 else buffer.flush()
            reader.refresh()
            ids, batch = buffer.ids().tolist(), reader.sample(200)
            assert reader.priorities(ids).tolist() == [expected[i] for i in ids]
            np.testing.assert_allclose(batch.weights, [0.5 / expected[i] for i in batch.ids], 1e-6)


def test_a_reader_changes_no_file_even_of_a_crashed_store(path):
    buffer = dr.open(path, schema=SCHEMA, flush_every=None)
    add_rounds(buffer, 0, 10)
    buffer.checkpoint("here")
    store_of(buffer).close(commit=False)
    before = fingerprint(path)
    for checkpoint in (None, "here"):
        with dr.open(path, "r", checkpoint=checkpoint, sampler=dr.Prioritized()) as reader:
            reader.update_priorities(reader.sample(8).ids, 5.0)
            reader.refresh()
    assert health.verify(path).ok
    assert fingerprint(path) == before


@pytest.fixture
def busy_switching():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


@pytest.mark.parametrize("seed", range(4))
def test_threads_add_draw_delete_commit_and_close_at_once(seed, path, busy_switching):
    buffer = dr.open(path, schema=SCHEMA, sampler=dr.Prioritized(), flush_every=0.01)
    added, deleted, enough = {}, set(), threading.Event()

    def add(stream):
        for first in count(stream, 5 * STREAMS):
            ticks = range(first, first + 5 * STREAMS, STREAMS)
            added.update(zip(buffer.extend(values(ticks), stream=stream), ticks, strict=True))
            if len(added) > 250:
                enough.set()

    def learn(chance):
        while True:
            with suppress(dr.NotEnoughData):
                assert_right(batch := buffer.sample(8))
                buffer.update_priorities(batch.ids, chance.random())
                buffer.delete(batch.ids[:4])
                deleted.update(batch.ids[:4])

    def maintain(chance):
        while True:
            chance.choice([buffer.flush, buffer.compact, lambda: buffer.checkpoint("a")])()

    def until_closed(work, argument):
        try:
            with pytest.raises(dr.UsageError, match="closed"):
                work(argument)
        finally:
            enough.set()

    jobs = [(add, 0), (add, 1), (learn, random.Random(seed))]
    jobs += [(maintain, random.Random(seed + n)) for n in range(seed % 3)]
    with ThreadPoolExecutor(len(jobs) + 2) as pool:
        results = [pool.submit(until_closed, *job) for job in jobs]
        enough.wait()
        for result in [pool.submit(buffer.close), pool.submit(buffer.close), *results]:
            result.result()
    assert ticks_in(path) == {i: tick for i, tick in added.items() if i not in deleted}
    assert health.verify(path).ok


def test_a_connector_may_close_the_buffer_while_the_timer_waits_for_it(path):
    buffer = dr.open(path, flush_every=0.01)

    def close(batch):
        buffer.add(x=np.int64(2))
        threading.Event().wait(0.05)
        buffer.close()
        return batch

    buffer.add(x=1)
    buffer.use(close)
    with pytest.raises(dr.UsageError, match="closed"):
        buffer.sample(1)
    with dr.open(path) as buffer:
        assert len(buffer) == 2


BATCHES_ACROSS_A_FORK = """
import os, signal, sys
import numpy as np
import diskreplay as dr

buf = dr.open(sys.argv[1], seed=0)
buf.extend({"x": np.arange(100_000)})
buf.flush()
sources = [buf, buf.view(last=90_000), dr.open_many(sys.argv[1]), dr.mix([buf, buf.view()])]
streams = [source.batches(8) for source in sources]
for stream in streams:
    next(stream)
child = os.fork()
signal.alarm(60)
if child:
    assert os.waitpid(child, 0)[1] == 0
for stream in streams:
    for _ in range(5):
        print(*next(stream)["x"], flush=True)
if not child:
    os._exit(0)
"""


def test_batches_go_on_in_a_forked_child_with_draws_of_its_own(path):
    batches = python(BATCHES_ACROSS_A_FORK, path).splitlines()
    assert len(set(batches)) == len(batches) == 40


EXIT_WHILE_READING_AHEAD = """
import signal, sys
import numpy as np
import diskreplay as dr

buf = dr.open(path := sys.argv[1], seed=0)
buf.extend({"x": np.arange(1000)})
buf.flush()
server = buf.serve()
sources = [buf, buf.view(last=900), dr.open(path, "r"), dr.open_many(path), dr.connect(path)]
sources.append(dr.mix([dr.open(path, "r"), dr.open(path, "r")]))
streams = [source.batches(200_000, prefetch=50) for source in sources]
print(*(len(next(stream)["x"]) for stream in streams))
signal.alarm(60)
"""


def test_a_program_exits_while_its_batches_are_being_read_ahead(path):
    assert python(EXIT_WHILE_READING_AHEAD, path).split() == ["200000"] * 6
