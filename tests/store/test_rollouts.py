"""`add_rollout`, steps as records, and episodes that never happened."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.batch import leaves, map_leaves
from tests.support import episode

pytestmark = pytest.mark.filterwarnings("ignore:most steps do not", "ignore:episodes keep")


def contents(buffer):
    batch = buffer.get(buffer.ids())
    values = {path: array.tolist() for path, array in leaves(batch)}
    return values, batch.episode_ids.tolist(), buffer.priorities(batch.ids).tolist()


@pytest.mark.parametrize("autoreset", [None, "next_step", "same_step"])
@pytest.mark.parametrize("masked", [False, True])
def test_a_rollout_is_an_add_batch_for_each_moment(tmp_path, autoreset, masked):
    rng, schema = np.random.default_rng(0), {"tokens": dr.Field((None,), "int64")}
    with (
        dr.open(tmp_path / "a", schema=schema) as whole,
        dr.open(tmp_path / "b", schema=schema) as each,
    ):
        for length in (7, 1, 0, 12, 2, 2, 2, 9):
            frames = rng.integers(2, size=(length + 1, 3))
            steps = {
                "obs": {"x": frames[:-1]},
                "next_obs": {"x": frames[1:]},
                "terminated": rng.random((length, 3)) < 0.4,
                "tokens": [[[7] * int(rng.integers(3)) for _ in range(3)] for _ in range(length)],
            }
            options = {"priority": rng.random((length, 3))}
            options |= {"mask": rng.random((length, 3)) < 0.7} if masked else {}
            options |= {"final_obs": {"x": -frames[1:]}} if autoreset == "same_step" else {}
            common = {"streams": ["a", 5, "c"], "autoreset": autoreset}
            ids = whole.add_rollout(steps, **options, **common)
            assert ids.shape == (length, 3)
            for t in range(length):
                step, own = map_leaves(lambda column, t=t: column[t], (steps, options))
                assert each.add_batch(step, **own, **common).tolist() == ids[t].tolist()
        assert contents(whole) == contents(each)


def test_a_bad_rollout_adds_nothing(path):
    good = np.zeros((4, 2))
    with dr.open(path) as buf:
        for steps, options, cause in [
            ({"a": good, "b": good[:3]}, {}, "one length"),
            ({"a": good, "b": np.zeros((4, 3))}, {}, "2 in 'a' and 3 in 'b'"),
            ({"a": good[:, 0]}, {}, r"'a' needs \[time, stream\]"),
            ({"a": good}, {"mask": [True] * 4}, "mask must have shape"),
            ({"a": good}, {"streams": [1, 2, 3]}, "each of the 2"),
            ({"obs": good, "next_obs": good}, {"final_obs": good.T}, "final_obs"),
        ]:
            with pytest.raises(dr.UsageError, match=cause):
                buf.add_rollout(steps, **options)
        assert len(buf) == 0


@dataclass
class Observation:
    position: Any
    pair: Any


class Pair(NamedTuple):
    left: Any
    right: Any


class TupleStep(NamedTuple):
    obs: Observation
    action: Any


@dataclass(slots=True)
class ClassStep:
    obs: Observation
    action: Any


@pytest.mark.parametrize("kind", [TupleStep, ClassStep])
def test_a_step_may_be_a_named_tuple_or_a_dataclass(path, kind):
    def step(value):
        return kind(Observation(value, Pair(value + 1, value + 2)), value)

    with dr.open(path) as buf:
        for count in range(3):
            buf.add(step(np.int64(count)))
        buf.extend(step(np.array([3, 4])))
        buf.add_batch(step(np.array([5])))
        buf.add_rollout(step(np.array([[6], [7]])))
        buf.add_episode(step(np.array([8, 9])))
        assert list(buf.schema) == ["obs/position", "obs/pair/0", "obs/pair/1", "action"]
        assert buf.get(buf.ids())["obs"]["pair"][1].tolist() == list(range(2, 12))
        with pytest.raises(dr.UsageError, match="a named tuple or a dataclass, not tuple"):
            buf.add((1, 2))


REMOVALS = {
    "discard_episode": lambda buf, ids: buf.discard_episode(),
    "delete_episodes": lambda buf, ids: buf.delete_episodes(buf.get(ids[:1]).episode_ids),
    "delete": lambda buf, ids: (buf.delete(ids[:5]), buf.delete(ids[5:])),
}


@pytest.mark.parametrize("removal", REMOVALS)
def test_after_an_open_episode_is_emptied_by_hand_the_next_is_new_and_whole(path, removal):
    with dr.open(path) as buf:
        buf.extend(episode(100, 2, "open"), stream="other")
        REMOVALS[removal](buf, buf.extend(episode(0, 20, "open")))
    with dr.open(path) as buf:
        buf.extend(episode(20, 20))
        buf.discard_episode(), buf.discard_episode("unknown")  # Neither has one open.
        buf.extend(episode(102, 1), stream="other")
        drawn = {tuple(each["action"].tolist()) for each in buf.sample_episodes(50)}
        assert drawn == {(100, 101, 102), tuple(range(20, 40))}


def test_eviction_and_max_uses_end_no_episode(path):
    with dr.open(path, capacity=3, max_uses=1) as buf:
        buf.extend(episode(0, 2, "open"))
        buf.sample(2)
        buf.extend(episode(2, 1, "open"))
        buf.delete(buf.extend(episode(100, 3), stream=1))
        assert buf.get(buf.extend(episode(3, 1))).episode_ids.tolist() == [0]


@pytest.mark.parametrize("mode", ["a", "r"])
def test_a_missing_checkpoint_may_be_passed_over(path, mode):
    with dr.open(path, checkpoint="last", missing_ok=True) as buf:
        buf.extend(episode(0, 2))
    with dr.open(path, mode, checkpoint="last", missing_ok=True) as buf:
        assert len(buf) == 2 and not buf.checkpoints
    with dr.open(path) as buf:
        buf.checkpoint("last")
        buf.extend(episode(2, 2))
    with dr.open(path, mode, checkpoint="last", missing_ok=True) as buf:
        assert len(buf) == 2
