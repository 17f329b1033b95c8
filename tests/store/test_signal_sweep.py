"""A handler that checkpoints or closes, at every function entry and return of each public call.

A signal is sent at every one of them in a single run, which shows where the handler gets to run.
Then each of those places is tried alone, on a fresh store. Where a call has very many,
DISKREPLAY_SIGNAL_PLACES sets about how many are tried.
"""

import copy
import os
import pickle
import shutil
import signal
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import diskreplay as dr
from diskreplay import health
from tests.support import episode

pytestmark = pytest.mark.usefixtures("tiny")

SCHEMA = {"score": dr.Field((), "float32", mutable=True)}
NUMBER = dr.Field((), "float32")
NEXT = episode(1000, 40)
PLACES = int(os.environ.get("DISKREPLAY_SIGNAL_PLACES", "150"))


def row(t):
    return {name: column[t] for name, column in NEXT.items()}


def rows(start, stop):
    return {name: column[start:stop] for name, column in NEXT.items()}


CALLS = {
    "add": lambda s: s.buf.add(row(3), stream="open"),
    "add to a new stream": lambda s: s.buf.add(row(9), stream="new", priority=2),
    "extend": lambda s: s.buf.extend(rows(3, 40), stream="open"),
    "add_batch": lambda s: s.buf.add_batch(rows(10, 14), autoreset="next_step"),
    "add_episode": lambda s: s.buf.add_episode(episode(2000, 5), metadata={"a": 1}),
    "end_episode": lambda s: s.buf.end_episode("open", metadata={"a": 1}),
    "update": lambda s: s.buf.update(s.ids, score=1.0),
    "annotate": lambda s: s.buf.annotate("double", lambda each: each["reward"] * 2),
    "add_field": lambda s: s.buf.add_field("twice", NUMBER, fill=lambda each: each["reward"] * 2),
    "add a constant field": lambda s: s.buf.add_field("one", NUMBER, fill=1),
    "rename_field": lambda s: s.buf.rename_field("score", "value"),
    "drop_field": lambda s: s.buf.drop_field("score"),
    "update_episodes": lambda s: s.buf.update_episodes(s.episode, {"a": 1}),
    "trim": lambda s: s.buf.trim(s.episode, 1, -1),
    "discard_episode": lambda s: s.buf.discard_episode("open"),
    "find": lambda s: s.buf.episodes.find("return>800"),
    "statistics": lambda s: s.buf.statistics("reward"),
    "update_priorities": lambda s: s.buf.update_priorities(s.ids, 3.0),
    "priorities": lambda s: s.buf.priorities(s.ids),
    "delete": lambda s: s.buf.delete(s.ids),
    "delete_episodes": lambda s: s.buf.delete_episodes([s.episode]),
    "expire": lambda s: s.buf.expire("reward", below=290),
    "clear": lambda s: s.buf.clear(),
    "resize": lambda s: s.buf.resize(5),
    "compact": lambda s: s.buf.compact(),
    "use": lambda s: s.buf.use(copy.copy) and None,
    "checkpoint": lambda s: s.buf.checkpoint("other"),
    "delete_checkpoint": lambda s: s.buf.delete_checkpoint("first"),
    "checkpoints": lambda s: s.buf.checkpoints["first"],
    "settings": lambda s: [s.buf.capacity, s.buf.sampler, s.buf.max_uses, list(s.buf.schema)],
    "stats": lambda s: s.buf.stats()["raw_bytes"],
    "flush": lambda s: s.buf.flush(),
    "refresh": lambda s: s.buf.refresh(),
    "close": lambda s: s.buf.close(),
    "len": lambda s: len(s.buf),
    "ids": lambda s: s.buf.ids(),
    "sample": lambda s: s.buf.sample(8, stack=2, n_step=2),
    "get": lambda s: s.buf.get(s.ids),
    "sample_sequences": lambda s: s.buf.sample_sequences(3, 2),
    "sample_groups": lambda s: s.buf.sample_groups(2, "action"),
    "sample_episodes": lambda s: s.buf.sample_episodes(3),
    "batches": lambda s: next(s.buf.batches(4, prefetch=0)),
    "episodes[id]": lambda s: s.buf.episodes[s.episode],
    "iter(episodes)": lambda s: list(s.buf.view(last=7).episodes),
    "episodes.table": lambda s: s.buf.episodes.table(),
    "view": lambda s: s.buf.view(episodes=[s.episode]).sample(4),
    "pickle": lambda s: pickle.loads(pickle.dumps(s.buf)).get(s.ids),
    "mix": lambda s: dr.mix([s.buf, s.buf.view(last=9)]).sample_episodes(4),
}


@pytest.fixture
def fresh(tmp_path):
    """Opens another copy of a store that is due to drop dead episodes, and has adds pending."""
    made = []
    with dr.open(tmp_path / "model", capacity=24, schema=SCHEMA, sampler=dr.Prioritized()) as buf:
        buf.extend(episode(0, 3))
        buf.checkpoint("first", metadata=1)

    def open_copy():
        path = shutil.copytree(tmp_path / "model", tmp_path / str(len(made)))
        made.append(buf := dr.open(path, flush_every=None))
        steps = episode(260, 39) | {"terminated": np.arange(39) % 3 == 2}
        buf.extend(steps)
        found = SimpleNamespace(buf=buf, path=path, ids=buf.ids()[-9::2])
        found.episode = int(buf.episodes.ids()[-2])
        for t in range(3):
            buf.add(row(t), stream="open")
        return found

    yield open_copy
    for buf in made:
        buf.close()


def plain(value):
    if isinstance(value, dr.Batch):
        return plain(dict(value) | {"ids": value.ids, "weights": value.weights})
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    return (
        [plain(each) for each in value] if isinstance(value, list) else np.asarray(value).tolist()
    )


def contents(store, checkpoint=None):
    with dr.open(store.path, "r", checkpoint=checkpoint) as reader:
        table, ids = reader.episodes.table(), reader.ids()
        return plain([reader.get(ids), reader.priorities(ids), table, reader.capacity])


def signalled(call, store, handler, is_due):
    """The call's result, and the events at which a signal was sent that the handler then got."""
    events, sent, handled = 0, [], []

    def watch(frame, event, argument):
        nonlocal events
        if not handling:
            events += 1
            if is_due(events):
                sent.append(events)
                signal.raise_signal(signal.SIGUSR1)

    def handle(number, frame):
        nonlocal handling
        if not handling:
            handling = True
            handled.extend(sent[:1])
            sent.clear()
            try:
                handler(store.buf)
            finally:
                handling = False

    handling, usual = False, signal.signal(signal.SIGUSR1, handle)
    try:
        sys.setprofile(watch)
        try:
            result = call(store)
        finally:
            sys.setprofile(None)
        assert signal.getsignal(signal.SIGUSR1) is handle
        return result, handled
    finally:
        signal.signal(signal.SIGUSR1, usual)


def checkpoint(buf):
    if "closed" not in repr(buf):
        buf.checkpoint("signal")


def outcome(fresh, call):
    store = fresh()
    result = plain(call(store))
    store.buf.close()
    return result, contents(store)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_checkpoints_everywhere_change_no_result(fresh, name):
    expected, store = outcome(fresh, CALLS[name]), fresh()
    result, handled = signalled(CALLS[name], store, checkpoint, lambda event: True)
    store.buf.close()
    assert len(handled) > 2
    assert (plain(result), contents(store)) == expected
    assert contents(store, "signal") == expected[1]
    assert health.verify(store.path).ok


@pytest.mark.slow
@pytest.mark.parametrize("handler", [checkpoint, dr.Buffer.close], ids=["checkpoint", "close"])
@pytest.mark.parametrize("name", CALLS)
def test_one_signal_anywhere_finds_the_call_done_or_not_begun(fresh, name, handler):
    call, before = CALLS[name], outcome(fresh, lambda store: None)[1]
    expected, after = outcome(fresh, call)
    _, places = signalled(call, fresh(), lambda buf: None, lambda event: True)
    half = PLACES // 2
    for place in [*places[:half], *places[half :: max(len(places) // half, 1)]]:
        store = fresh()
        try:
            result, _ = signalled(call, store, handler, place.__eq__)
        except dr.UsageError as error:
            assert handler is not checkpoint and "closed" in str(error)
            assert contents(store) == before, place
            continue
        store.buf.close()
        assert (plain(result), contents(store)) == (expected, after), place
        if handler is checkpoint and "signal" in dr.open(store.path, "r").checkpoints:
            assert contents(store, "signal") in (before, after), place


def test_a_handler_that_adds_never_spoils_the_step_being_added(fresh):
    def on_the_short_path():
        store = fresh()
        store.buf.add(row(3), stream="open")  # It turns the tail over.
        return store

    def call(store):
        return store.buf.add(row(4), stream="open")

    _, places = signalled(call, on_the_short_path(), lambda buf: None, lambda event: True)
    refusals = 0
    for place in places:
        store, added = on_the_short_path(), []

        def add(buf, added=added):
            nonlocal refusals
            try:
                added.append(buf.add(row(20), stream="other"))
            except dr.UsageError:
                refusals += 1

        step_id, _ = signalled(call, store, add, place.__eq__)
        assert store.buf.get([step_id, *added])["action"].tolist() == [1004, 1020][: 1 + len(added)]
    assert 0 < refusals < len(places)


@pytest.mark.parametrize("number", [signal.SIGALRM, signal.SIGXCPU, signal.SIGTERM])
def test_a_set_of_stores_may_be_closed_by_a_handler_during_a_draw(fresh, number):
    store = fresh()
    store.buf.close()
    many = dr.open_many(store.path)
    many.use(lambda batch: signal.raise_signal(number) or batch)
    usual = signal.signal(number, lambda *_: many.close())
    try:
        batch = many.sample(8)
    finally:
        signal.signal(number, usual)
    assert (batch["obs"][:, 0] == batch["action"]).all()
    assert "closed" in repr(many)
