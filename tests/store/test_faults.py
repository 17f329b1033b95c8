"""Each allocation and each file operation of a writing call fails in turn.

DISKREPLAY_FAULT_PLACES sets how many places of each call to try. 0 is all of them.
"""

import os
import random
import resource
import shutil
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import diskreplay as dr
from diskreplay import health
from diskreplay.index.table import Table
from diskreplay.storage.ledger import Ledger
from diskreplay.storage.pages import Directory
from diskreplay.view import store_of
from tests.faults import Fuse, failing
from tests.stores import SCHEMA, add_rounds, assert_right, ticks_in
from tests.support import python
from tools.crash_loop.workload import STREAMS, values

PLACES = int(os.environ.get("DISKREPLAY_FAULT_PLACES", "6"))
ROUNDS = 45
NEXT = (ROUNDS + 4) * STREAMS  # The first tick that `opened` has not added.

STORES = {
    "fifo": {"capacity": 120, "sampler": dr.Prioritized()},
    "small": {"capacity": 12, "sampler": dr.Prioritized()},
    "reservoir": {"capacity": 120, "eviction": dr.Reservoir("episode")},
    "max_bytes": {"max_bytes": 2**16},
}


def one_step(tick):
    return {name: column[0] for name, column in values([tick]).items()}


def adding(ticks, call):
    """The ids that a call returns, with the tick that each must name."""
    steps, ticks = values(np.ravel(ticks)), np.ravel(ticks).tolist()
    return lambda buffer: (call(buffer, steps), ticks)


def as_rollout(buffer, steps):
    return buffer.add_rollout(ROLLOUT, autoreset="next_step")


def editing(call, *arguments, **options):
    return lambda buffer: (getattr(buffer, call)(*arguments, **options), None)


ROLLOUT = {
    name: np.reshape(column, (8, STREAMS, *np.shape(column)[1:]))
    for name, column in values(NEXT + np.arange(8 * STREAMS)).items()
}
SOME_IDS = np.arange(NEXT - 100, NEXT - 1)
CALLS = {
    "add": adding([NEXT], lambda buffer, steps: buffer.add(STEP, priority=5.0)),
    "extend": adding(NEXT + STREAMS * np.arange(70), lambda b, steps: b.extend(steps, priority=3)),
    "add_batch": adding(NEXT + np.arange(STREAMS), lambda buffer, steps: buffer.add_batch(steps)),
    "add_rollout": adding(NEXT + np.arange(8 * STREAMS), as_rollout),
    "add_episode": editing("add_episode", values(NEXT + STREAMS * np.arange(7)), metadata={"a": 1}),
    "end_episode": editing("end_episode", 1, metadata={"b": 2}),
    "discard_episode": editing("discard_episode", 1),
    "update": editing("update", SOME_IDS, score=7),
    "update_priorities": editing("update_priorities", SOME_IDS, 9.0),
    "delete": editing("delete", SOME_IDS),
    "expire": editing("expire", "score", below=2 * NEXT - 40),
    "clear": editing("clear"),
    "resize": editing("resize", 5),
    "trim": lambda buffer: (buffer.trim(buffer.longest, 1, -1), None),
    "update_episodes": lambda buffer: (buffer.update_episodes([buffer.longest], {"c": 3}), None),
    "annotate": editing("annotate", "score", lambda episode: episode["tick"]),
    "annotate anew": editing("annotate", "new", lambda episode: episode["tick"]),
    "add_field": editing("add_field", "new", dr.Field((), "int64"), fill=lambda e: e["tick"]),
    "add a mutable field": editing("add_field", "new", dr.Field((), "i8", mutable=True), fill=4),
    "drop_field": editing("drop_field", "score"),
    "rename_field": editing("rename_field", "score", "new"),
    "checkpoint": editing("checkpoint", "here"),
    "flush": editing("flush"),
    "compact": editing("compact"),
}
STEP = one_step(NEXT)


def opened(original, path):
    """With pages that are not loaded, a tree, steps in the tail, and a short episode on 1."""
    shutil.rmtree(path, ignore_errors=True)
    buffer = dr.open(shutil.copytree(original, path), flush_every=None)
    add_rounds(buffer, ROUNDS, 4)
    buffer.add(one_step(3000 * STREAMS + 1), stream=1)
    buffer.sample(1)
    last = buffer.episodes.table()
    buffer.longest = int(last["id"][last["length"].argmax()])
    return buffer


def contents(buffer, is_reopened=False):
    ids = buffer.ids()
    assert_right(steps := buffer.get(ids)) if len(ids) else (steps := {})
    episodes = {name: column.tolist() for name, column in buffer.episodes.table().items()}
    return {
        "ids": ids.tolist(),
        "fields": {
            name: steps[name].tolist() for name in ("tick", "score", "new") if name in steps
        },
        "schema": list(buffer.schema),
        "priorities": buffer.priorities(ids).tolist(),
        "episodes": episodes,
        "settings": (buffer.capacity, buffer.checkpoints),
    }


def attempt(buffer, call, kind, fuse):
    with failing(kind, fuse):
        try:
            return call(buffer), None
        except dr.Error as error:
            return (None, None), error


def check_going_on(buffer, expected):
    """What the buffer shows is what it commits, and it can still be drawn from."""
    try:
        buffer.flush()
    except dr.StorageError as error:  # Nothing can be trusted after a sync has failed.
        assert "could not sync" in str(error)
        return
    with dr.open(buffer.url, "r") as reader:
        assert contents(reader) == expected
    if len(buffer):
        assert_right(buffer.sample(8))


@pytest.mark.slow
@pytest.mark.usefixtures("tiny")
@pytest.mark.filterwarnings("ignore:episodes keep starting|most steps")
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("kind", ["memory", "files"])
@pytest.mark.parametrize("name", CALLS)
def test_a_call_that_meets_a_fault_takes_effect_whole_or_not_at_all(name, kind, tmp_path):
    chance, call, path = random.Random(name), CALLS[name], tmp_path / "copy"
    for store in chance.sample(sorted(STORES), 2 if PLACES else len(STORES)):
        with dr.open(original := tmp_path / store, schema=SCHEMA, seed=0, **STORES[store]) as made:
            add_rounds(made, 0, ROUNDS)
        with opened(original, path) as buffer:
            before = contents(buffer)
        with opened(original, path) as buffer:
            counter = Fuse(0)
            assert attempt(buffer, call, kind, counter)[1] is None
            after = contents(buffer)
        places = range(1, counter.count + 1)
        for at in chance.sample(places, min(PLACES or len(places), len(places))):
            buffer, lasts = opened(original, path), chance.random() < 0.5
            (ids, ticks), error = attempt(buffer, call, kind, Fuse(at, lasts))
            where = f"{store}, at {at} of {len(places)}, {lasts=}: {error!r}"
            found = contents(buffer)
            is_adding = name.startswith(("add", "extend")) and "field" not in name
            if error is None or "kept this call's steps" in str(getattr(error, "__notes__", "")):
                assert found == after, where
            else:
                assert found == before or (found == after and not is_adding), where
            known = ticks_in(buffer)
            for step_id, tick in zip(np.ravel(ids), ticks, strict=True) if ticks else ():
                assert known.get(step_id, tick) == tick, where
            check_going_on(buffer, found)
            with suppress(dr.StorageError):
                store_of(buffer).close(commit=False)
            assert health.verify(path).ok, where


@pytest.mark.usefixtures("tiny")
def test_nothing_is_allocated_once_a_page_file_is_listed(path, monkeypatch):
    """A failure there would have the file listed again, and so deleted as if it were replaced."""
    fuse, listed_at, later = Fuse(0), {}, []
    put, install = Directory.put, Table.install

    def noting_put(directory, group, file):
        put(directory, group, file)
        listed_at[file] = fuse.count

    def noting_install(table, draft, file, **options):
        if unloaded := install(table, draft, file, **options):
            later.append(fuse.count - listed_at[file])
        return unloaded

    monkeypatch.setattr(Directory, "put", noting_put)
    monkeypatch.setattr(Table, "install", noting_install)
    with dr.open(path, schema=SCHEMA, flush_every=None) as buffer, failing("memory", fuse):
        add_rounds(buffer, 0, 2 * ROUNDS)
    assert set(later) == {0}


def test_a_commit_is_sound_after_a_failure_to_note_that_the_last_one_was_durable(path):
    with dr.open(path, schema=SCHEMA, flush_every=None) as buffer:
        add_rounds(buffer, 0, 2)
        buffer.flush()
        add_rounds(buffer, 2, 2)
        failure = mock.patch.object(Ledger, "confirm", side_effect=MemoryError)
        with failure, pytest.raises(dr.StorageError, match="out of memory"):
            buffer.flush()
        check_going_on(buffer, contents(buffer))


SHORT_OF_MEMORY = """
import sys
from tests.store.test_faults import add_until_memory_runs_out
add_until_memory_runs_out(sys.argv[1], int(sys.argv[2]))
"""


def add_until_memory_runs_out(path, size):
    buffer, given, failures = dr.open(path, sampler=dr.Prioritized(), flush_every=None), [], 0
    ticks, obs = np.arange(size), np.zeros((size, 4), "float32")

    def add():
        first = len(given) * size
        if size == 1:
            return [buffer.add(tick=first, obs=obs[0], priority=2.0)]
        return buffer.extend({"tick": ticks + first, "obs": obs}, priority=2.0)

    while len(given) * size < 300_000:  # So that all that adding needs is loaded.
        given.append(add()[0])
    buffer.flush()
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    first_ids = np.append(given, np.zeros(3_000_000 // size, int))
    given = range(len(given))
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 15 * 2**20, limits[1]))
    while len(given) < len(first_ids) and not failures:
        try:
            first_ids[len(given)] = add()[0]
            given = range(len(given) + 1)
        except dr.Error:
            failures += 1
    resource.setrlimit(resource.RLIMIT_AS, limits)
    assert failures
    first_ids[len(given)] = add()[0]
    count = len(given) + 1
    buffer.close()
    with dr.open(path, "r") as reader:
        assert len(reader) == count * size
        assert (reader.get(first_ids[:count])["tick"] == size * np.arange(count)).all()


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 70_000])
def test_running_out_of_address_space_loses_no_step_and_reuses_no_id(path, size):
    python(SHORT_OF_MEMORY, path, size)


NO_ROOM_FOR_A_THREAD = """
import faulthandler, resource, time
from diskreplay.native.threads import in_background

faulthandler.dump_traceback_later(30, exit=True)
in_background("first", list).join()
time.sleep(0.5)  # The next thread takes over its stack, and so gets as far as its first frame.
with open("/proc/self/statm") as file:
    in_use, done = int(file.read().split()[0]) * resource.getpagesize(), []
limits = resource.getrlimit(resource.RLIMIT_AS)
resource.setrlimit(resource.RLIMIT_AS, (in_use, limits[1]))
in_background("second", lambda: done.append(True))
resource.setrlimit(resource.RLIMIT_AS, limits)
print(done)
"""


def test_background_work_does_not_hang_when_a_thread_could_get_no_memory():
    assert python(NO_ROOM_FOR_A_THREAD) == "[True]\n"
