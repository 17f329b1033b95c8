"""A call that fails in one connector leaves no trace in those that ran before it."""

from copy import deepcopy

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.connectors import (
    CountCuriosity,
    EuclideanCuriosity,
    HindsightGoals,
    NormalizeObservations,
)
from tests.connectors.data import goal_walk
from tests.connectors.test_chain import DRAWS, WRITES
from tests.support import episode


class Tally:
    """Counts, in place, the batches and the episodes that it is given."""

    def __init__(self):
        self.counts = {"batches": 0, "episodes": 0}

    def __call__(self, batch):
        self.counts["batches"] += 1
        return batch

    def observe(self, episode):
        self.counts["episodes"] += 1

    def state_dict(self):
        return self.counts

    def load_state_dict(self, state):
        self.counts = state


class Fuse:
    """Raises once in the method that `blows` names."""

    blows = None

    def __call__(self, batch):
        self.test("call")
        return batch

    def observe(self, episode):
        self.test("observe")

    def test(self, method):
        if self.blows == method:
            self.blows = None
            raise RuntimeError("blown")


def assert_undone(call, fuse, method, connectors):
    """The call fails and changes no state. Made again, it changes them all."""
    before, fuse.blows = deepcopy([each.state_dict() for each in connectors]), method
    with pytest.raises(RuntimeError, match="blown"):
        call()
    np.testing.assert_equal([each.state_dict() for each in connectors], before)
    call()
    for connector, state in zip(connectors, before, strict=True):
        with pytest.raises(AssertionError):
            np.testing.assert_equal(connector.state_dict(), state)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["call", "observe"])
@pytest.mark.parametrize("write", WRITES)
def test_a_failed_add_is_undone_in_memory_and_in_the_store(path, write, method):
    with dr.open(path) as buf:
        kinds = CountCuriosity, EuclideanCuriosity, NormalizeObservations
        learners = [buf.use(Tally(), "add"), *(buf.use(kind()) for kind in kinds)]
        fuse = buf.use(Fuse(), "add")
        buf.extend(episode(0, 3))
        assert_undone(lambda: WRITES[write](buf, episode(10, 1)), fuse, method, learners)
        assert buf.get(buf.ids())["action"].tolist() == [0, 1, 2, 10]
    with dr.open(path) as buf:
        assert buf.use(Tally(), "add").counts == {"batches": 2, "episodes": 2}


def test_a_failed_end_of_an_episode_is_undone(path):
    with dr.open(path) as buf:
        learners, fuse = [buf.use(Tally()), buf.use(CountCuriosity())], buf.use(Fuse())
        buf.extend(episode(0, 3, "open"))
        assert_undone(buf.end_episode, fuse, "observe", learners)


@pytest.mark.parametrize("draw", sorted(DRAWS.keys() - {"prefetched"}))
def test_a_failed_draw_is_undone(path, draw):
    with dr.open(path) as buf:
        buf.extend(episode(0, 6))
        tally, fuse = buf.use(Tally()), buf.use(Fuse())
        assert_undone(lambda: DRAWS[draw](buf), fuse, "call", [tally])


def test_a_failure_in_a_mixs_connector_is_undone_in_its_sources(tmp_path):
    with dr.open(tmp_path / "a") as a, dr.open(tmp_path / "b") as b:
        for buf in (a, b):
            buf.add_episode(goal_walk(np.arange(9)))
            buf.flush()
        with dr.open_many([b.url]) as many:
            mixed = dr.mix([a, many])
            earlier = [a.use(HindsightGoals()), many.use(HindsightGoals()), mixed.use(Tally())]
            assert_undone(lambda: mixed.sample(4), mixed.use(Fuse()), "call", earlier)
