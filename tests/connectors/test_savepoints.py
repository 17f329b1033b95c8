"""`atomic` gives connectors their state back when its block fails."""

import pickle
from contextlib import contextmanager

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.connectors import (
    CountCuriosity,
    EuclideanCuriosity,
    HindsightGoals,
    NormalizeObservations,
)
from diskreplay.store.connectors import Link, atomic
from tests.connectors.data import goal_walk


class Journal:
    """Changes its state in place, and hands out that very state."""

    def __init__(self):
        self.seen = []

    def __call__(self, batch):
        return batch

    def observe(self, episode):
        self.seen.append(len(episode["obs"]))

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class CountingEpisodes(CountCuriosity):
    episodes = 0

    def observe(self, episode):
        super().observe(episode)
        self.episodes += 1

    def state_dict(self):
        return {"counts": super().state_dict(), "episodes": self.episodes}

    def load_state_dict(self, state):
        super().load_state_dict(state["counts"])
        self.episodes = state["episodes"]


BUILT_IN = [CountCuriosity, EuclideanCuriosity, NormalizeObservations]
LEARNERS = [*BUILT_IN, Journal, CountingEpisodes]


def links(*connectors):
    return [Link(each, "sample", str(at)) for at, each in enumerate(connectors)]


@contextmanager
def failing(*connectors):
    with pytest.raises(KeyboardInterrupt), atomic(links(*connectors)):
        yield
        raise KeyboardInterrupt


def show(connector, *starts):
    for start in starts:
        connector.observe({"obs": np.array([[start], [start + 1.0], [start]])})
    return connector


def assert_alike(connector, twin):
    np.testing.assert_equal(connector.state_dict(), twin.state_dict())
    np.testing.assert_equal(*(dict(each({"obs": np.c_[:9.0]})) for each in (connector, twin)))


@pytest.mark.parametrize("before", [(), (0, 1)])
@pytest.mark.parametrize("kind", LEARNERS)
def test_a_failed_block_is_undone_and_a_good_one_is_kept(kind, before):
    connector = show(kind(), *before)
    with failing(connector, print, connector):
        show(connector, 1, 7)({"obs": np.zeros((1, 1))})
    assert_alike(connector, show(kind(), *before))
    with atomic(links(connector)):
        show(connector, 3)
    assert_alike(connector, show(kind(), *before, 3))


@pytest.mark.parametrize("kind", LEARNERS)
def test_blocks_nest_and_undo_a_loaded_state(kind):
    connector = show(kind(), 0)
    with failing(connector):
        with atomic(links(connector)):
            show(connector, 1)
        with failing(connector):
            show(connector, 2)
        assert_alike(connector, show(kind(), 0, 1))
        connector.load_state_dict(show(kind(), 5).state_dict())
        show(connector, 0)
    assert_alike(connector, show(kind(), 0))


def test_hindsight_chooses_again_as_in_the_failed_block(path):
    with dr.open(path) as buf:
        buf.add_episode(goal_walk(np.arange(50)))
        hindsight = buf.use(HindsightGoals())
        with failing(hindsight):
            first = hindsight(buf.get(buf.ids()))["obs/desired_goal"].tolist()
        again, later = (hindsight(buf.get(buf.ids()))["obs/desired_goal"].tolist() for _ in "12")
    assert first == again != later


@pytest.mark.parametrize("kind", [*BUILT_IN, HindsightGoals])
def test_a_built_in_is_saved_without_a_copy_of_its_state(kind, monkeypatch):
    calls = []
    monkeypatch.setattr(kind, "state_dict", calls.append)
    with failing(kind()):
        pass
    assert calls == []


def test_counts_keep_no_record_of_blocks_that_have_ended():
    connector, sizes = show(CountCuriosity(), 0), []
    for _ in range(20):
        with atomic(links(connector)):
            show(connector, 0)
        sizes.append(len(pickle.dumps(connector)))
    assert len(set(sizes)) == 1


def test_a_connector_that_cannot_be_restored_does_not_stop_the_others():
    first, broken, last = Journal(), Journal(), Journal()
    broken.load_state_dict = lambda state: 1 / 0
    with pytest.raises(ZeroDivisionError), atomic(links(first, broken, last)):
        show(first, 0), show(last, 0)
        raise RuntimeError
    assert first.seen == last.seen == []
