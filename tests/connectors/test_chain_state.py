"""Connector state in commits, checkpoints, crashes and copies."""

import multiprocessing
import pickle
import signal
import subprocess
import sys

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
from tests.support import ROOT, episode, need


class Holder:
    def __init__(self, state=None):
        self.state = state

    def __call__(self, batch):
        return batch

    def state_dict(self):
        return {"held": self.state}

    def load_state_dict(self, state):
        self.state = state["held"]


def with_all(path, **options):
    buf = dr.open(path, capacity=60, sampler=dr.Prioritized(), seed=0, flush_every=None, **options)
    buf.use(CountCuriosity(bin_size=0.5), on="add")
    buf.use(HindsightGoals())
    buf.use(EuclideanCuriosity(memory=3, field="obs/achieved_goal"))
    buf.use(NormalizeObservations())
    return buf


def play(buf, rounds):
    """All that some rounds of adding and drawing give, but for ids."""
    results = []
    for number in rounds:
        buf.add_episode(goal_walk(np.random.default_rng(number).normal(size=12)))
        batch = buf.sample(16, n_step=2)
        buf.update_priorities(batch.ids, np.abs(batch["reward"]))
        results.append([dict(batch), batch.weights, buf.get(buf.ids())["intrinsic_reward"]])
    return results


@pytest.fixture
def unbroken(tmp_path):
    with with_all(tmp_path / "unbroken") as buf:
        return play(buf, range(8))


def test_reopening_after_every_round_changes_nothing(path, unbroken):
    for number in range(8):
        with with_all(path) as buf:
            np.testing.assert_equal(play(buf, [number]), [unbroken[number]])


def test_a_rewind_takes_the_connectors_back_too(path, unbroken):
    with with_all(path) as buf:
        play(buf, range(3))
        buf.checkpoint("third")
        play(buf, range(20, 25))
    with with_all(path, checkpoint="third") as buf:
        np.testing.assert_equal(play(buf, range(3, 8)), unbroken[3:])


def test_after_a_kill_the_connectors_are_at_the_last_commit(path, unbroken):
    code = """if True:
        import os, signal, sys
        from tests.connectors.test_chain_state import play, with_all
        buf = with_all(sys.argv[1])
        play(buf, range(4))
        buf.flush()
        play(buf, range(20, 25))
        os.kill(os.getpid(), signal.SIGKILL)
    """
    killed = subprocess.run([sys.executable, "-c", code, path], cwd=ROOT, check=False)
    assert killed.returncode == -signal.SIGKILL
    with with_all(path) as buf:
        np.testing.assert_equal(play(buf, range(4, 8)), unbroken[4:])


def test_state_outlives_a_run_that_does_not_use_its_connector(path, tiny):
    with dr.open(path) as buf:
        buf.use(Holder("first"), name="a")
        buf.use(Holder("second"), name="b")
    with dr.open(path) as buf:
        for start in range(0, 400, 10):
            buf.extend(episode(start, 10))
            buf.flush()
        buf.compact()
    with dr.open(path, "r") as buf:
        assert [buf.use(Holder(), name=name).state for name in "bac"] == ["second", "first", None]


def test_state_comes_back_exactly(path):
    torch = need("torch")
    state = {
        1: (2**100, -0.0, float("inf"), float("nan"), None, "é", b"\0"),
        "arrays": [np.arange(6, dtype=">u2").reshape(2, 3).T, np.zeros((0, 2)), np.float16(0.1)],
        "generator": np.random.default_rng(0).bit_generator.state,
    }
    with dr.open(path) as buf:
        buf.use(Holder((state, torch.ones(2, requires_grad=True))))
    with dr.open(path) as buf:
        found, tensor = buf.use(Holder()).state
    assert repr(found) == repr(state) and torch.equal(tensor, torch.ones(2))


def test_a_change_of_state_alone_is_committed(path):
    with dr.open(path, flush_every=None) as buf:
        holder = buf.use(Holder(np.zeros(2)))
        buf.flush()
        holder.state += 1
        buf.flush()
        with dr.open(path, "r") as reader:
            assert reader.use(Holder()).state.tolist() == [1, 1]


def test_state_that_would_need_a_pickle_is_refused(path):
    with dr.open(path) as buf:
        for state in (object(), np.array([None]), {1, 2}):
            with pytest.raises(dr.UsageError, match=r"'Holder'.*cannot be stored"):
                buf.use(Holder(state))


def test_two_connectors_with_state_need_two_names(path):
    with dr.open(path) as buf:
        buf.use(Holder(1))
        with pytest.raises(dr.UsageError, match="another name"):
            buf.use(Holder(2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "connector"),
    [
        ("EuclideanCuriosity", EuclideanCuriosity(memory=2, field="obs/achieved_goal")),
        ("EuclideanCuriosity", EuclideanCuriosity()),
        ("EuclideanCuriosity", CountCuriosity(field="obs/achieved_goal")),
        ("CountCuriosity", CountCuriosity(bin_size=2)),
        ("CountCuriosity", NormalizeObservations()),
        ("NormalizeObservations", NormalizeObservations(field="reward")),
        ("NormalizeObservations", HindsightGoals()),
        ("HindsightGoals", EuclideanCuriosity()),
        ("HindsightGoals", lambda batch: batch),
    ],
)
def test_state_that_does_not_fit_is_an_error_and_is_kept(path, unbroken, name, connector):
    with with_all(path) as buf:
        play(buf, range(4))
    with dr.open(path) as buf, pytest.raises(dr.UsageError, match=f"{name}.*does not fit"):
        buf.use(connector, name=name)
    with with_all(path) as buf:
        np.testing.assert_equal(play(buf, [4]), [unbroken[4]])


def draw_in_child(buf, pipe):
    batch = buf.sample(40)
    pipe.send((batch["obs/achieved_goal"], batch["obs/desired_goal"], batch["intrinsic_reward"]))


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_copy_in_another_process_has_the_connectors_and_reads_for_them(path, method):
    context = multiprocessing.get_context(method)
    with dr.open(path, seed=0) as buf:
        buf.use(HindsightGoals("final"))
        buf.use(EuclideanCuriosity(field="obs/achieved_goal"))
        buf.add_episode(goal_walk([2, 3, 5, 9]))
        buf.sample(1)
        buf.flush()
        ours, theirs = context.Pipe()
        child = context.Process(target=draw_in_child, args=(buf, theirs))
        child.start()
        theirs.close()
        achieved, goals, bonus = ours.recv()
        child.join()
    assert (goals == 9).all() and np.array_equal(bonus, achieved[:, 0] - 2)


def test_a_pickled_copy_has_connectors_of_its_own(path):
    with dr.open(path, seed=0) as buf:
        buf.use(CountCuriosity())
        buf.add(obs=1, terminated=True)
        copy = pickle.loads(pickle.dumps(buf))
        for _ in range(2):
            buf.add(obs=1, terminated=True)
        assert buf.sample(1)["intrinsic_reward"] == 0.5
        assert copy.sample(1)["intrinsic_reward"] == 1 / np.sqrt(2)


def test_a_reader_that_catches_up_gets_the_writers_state(path):
    with dr.open(path) as buf:
        buf.use(CountCuriosity())
        buf.add(obs=1, terminated=True)
        buf.flush()
        with dr.open(path, "r") as reader:
            reader.use(CountCuriosity())
            for _ in range(2):
                buf.add(obs=1, terminated=True)
            buf.flush()
            reader.refresh()
            assert reader.sample(1)["intrinsic_reward"] == 0.5
