"""How a draw is cut, and where windows must stop."""

import pickle

import numpy as np
import pytest

import diskreplay as dr
from tests.support import episode


def test_sequences_stay_inside_an_episode_when_the_buffer_wraps(path):
    with dr.open(path, capacity=1000, seed=0) as buf:
        buf.extend(episode(0, 999))
        buf.extend(episode(999, 999))
        batch = buf.sample_sequences(5000, 4)
    assert (np.diff(batch["action"]) == 1).all()
    assert batch["action"].min() == 999


def test_sequences_follow_one_environment(path):
    with dr.open(path, seed=0) as buf:
        for t in range(10):
            buf.add_batch({"env": np.arange(16), "t": np.full(16, t)})
        batch = buf.sample_sequences(2000, 4)
    assert (np.diff(batch["env"]) == 0).all()
    assert (np.diff(batch["t"]) == 1).all()
    assert len(set(batch.ids[:, 0])) == 16 * 7


def test_the_newest_step_never_joins_the_oldest(path):
    with dr.open(path, capacity=8) as buf:
        buf.extend(episode(0, 11, ending=None))
        batch = buf.get(buf.ids(), n_step=3, gamma=0.5)
    assert batch.discounts.tolist() == [0.125] * 6 + [0.25, 0.5]
    assert batch["reward"][[0, -2, -1]].tolist() == [3 + 2 + 1.25, 9 + 5, 10]
    assert batch["next_obs"][-3:, 0].tolist() == [11, 11, 11]


@pytest.mark.parametrize(("ending", "discount"), [("truncated", 0.25), ("terminated", 0)])
def test_n_step_stops_at_the_end_of_an_episode(path, ending, discount):
    with dr.open(path) as buf:
        first = buf.extend(episode(1, 2, ending))[0]
        buf.extend(episode(100, 1))
        for n_step in (3, 10**9):
            batch = buf.get([first], n_step=n_step, gamma=0.5)
            assert (batch["reward"][0], batch.discounts[0]) == (2, discount)
            assert (batch["next_obs"][0, 0], batch[ending][0]) == (3, True)


def test_a_stack_repeats_the_first_frame_but_never_pads_for_eviction(path):
    with dr.open(path, capacity=6, seed=0) as buf:
        ids = buf.extend(episode(1, 6, ending=None))
        batch = buf.get(ids[:2], stack=3)
        assert batch["obs"][..., 0].tolist() == [[1, 1, 1], [1, 1, 2]]
        assert batch["next_obs"][..., 0].tolist() == [[1, 1, 2], [1, 2, 3]]
        buf.extend(episode(7, 1))
        assert set(buf.sample(500, stack=3)["action"]) == {4, 5, 6, 7}
        with pytest.raises(KeyError, match="step 2 has lost"):
            buf.get(ids[2:], stack=3)


def test_offsets_repeat_the_edges_and_mark_the_real_entries(path):
    with dr.open(path) as buf:
        ids = buf.extend(episode(10, 3))
        batch = buf.get(
            ids[[0, 2]], offsets={"obs": [-1, 0], "action": range(3)}, fields=["action"]
        )
    assert list(batch) == ["action"]
    assert batch["action"].tolist() == [[10, 11, 12], [12, 12, 12]]
    assert batch.valid["action"].tolist() == [[True] * 3, [True, False, False]]


def test_groups_hold_their_members_in_order_and_pad(path):
    with dr.open(path, seed=0) as buf:
        buf.extend({"prompt": list("abacab"), "n": np.arange(1, 7)})
        assert sorted(buf.sample_groups(3, "prompt")["n"].tolist()) == [
            [1, 3, 5],
            [2, 6, 0],
            [4, 0, 0],
        ]
        runs = buf.sample_groups(200, "prompt", size=2, replace=True)["n"]
        assert set(map(tuple, runs.tolist())) == {(1, 3), (3, 5), (2, 6)}
        assert [4, 0] in buf.sample_groups(3, "prompt", size=2, pad=True)["n"].tolist()
        with pytest.raises(dr.NotEnoughData, match="there are 2 of at least 2 steps"):
            buf.sample_groups(3, "prompt", size=2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda buf: buf.sample(0), "n must be"),
        (lambda buf: buf.sample(1, gamma=2), "gamma"),
        (lambda buf: buf.sample(1, stack=0), "stack"),
        (lambda buf: buf.sample(1, n_step=True), "n_step"),
        (lambda buf: buf.sample(1, fields=["nope"]), "no field 'nope'"),
        (lambda buf: buf.sample(1, offsets={"nope": [0]}), "no field 'nope'"),
        (lambda buf: buf.sample(1, offsets={"obs": []}), "one or more"),
        (lambda buf: buf.sample(1, offsets={"obs": [0.5]}), "whole numbers"),
        (lambda buf: buf.sample(1, stack=2, offsets={"obs": [0]}), "'obs' is shaped twice"),
        (lambda buf: buf.sample(1, n_step=2, offsets={"reward": [0]}), "'reward' is shaped twice"),
        (lambda buf: buf.sample_sequences(1, 10**9), "the limit is"),
        (lambda buf: buf.get([0.5]), "whole numbers"),
        (lambda buf: buf.batches(1, length=2, n_step=2), "n_step"),
        (lambda buf: buf.view(episodes=[7]), "no episode 7"),
        (lambda buf: buf.view(episodes=[0]).sample_sequences(1, 2, across_episodes=True), "leave"),
    ],
)
def test_a_refused_draw_names_its_cause_and_moves_no_generator(tmp_path, call, message):
    with dr.open(tmp_path / "a", seed=1) as buf, dr.open(tmp_path / "b", seed=1) as twin:
        for each in (buf, twin):
            each.extend(episode(0, 50))
        with pytest.raises(dr.UsageError, match=message):
            call(buf)
        with pytest.raises(dr.NotEnoughData, match="51 consecutive steps"):
            buf.sample_sequences(3, 51)
        assert (buf.sample(20).ids == twin.sample(20).ids).all()


def test_a_window_needs_its_fields_and_a_reservoir_of_steps_has_none(path):
    with dr.open(path, capacity=5, eviction=dr.Reservoir()) as buf:
        with pytest.raises(dr.NotEnoughData, match="no steps"):
            buf.sample(1)
        buf.extend({"x": [1, 2, 3]})
        with pytest.raises(dr.UsageError, match="n_step needs a field 'reward'"):
            buf.sample(1, n_step=2)
        with pytest.raises(dr.UsageError, match="stack needs a field 'obs'"):
            buf.sample(1, stack=2)
        with pytest.raises(dr.UsageError, match=r"Reservoir\(unit='step'\)"):
            buf.sample(1, offsets={"x": [0, 1]})


def test_a_view_follows_new_steps_and_leaves_the_buffers_draws_alone(tmp_path):
    with dr.open(tmp_path / "a", seed=1) as buf, dr.open(tmp_path / "b", seed=1) as twin:
        recent = buf.view(last=3)
        for each in (buf, twin):
            each.extend(episode(0, 5))
            each.extend(episode(10, 5))
        assert set(recent.sample(99)["action"]) == {12, 13, 14}
        assert (len(recent), recent.episodes.ids().tolist()) == (3, [1])
        first = pickle.loads(pickle.dumps(buf.view(episodes=[0])))
        assert set(first.sample_sequences(99, 2)["action"].ravel()) == {0, 1, 2, 3, 4}
        assert [each.id for each in first.sample_episodes(3)] == [0, 0, 0]
        assert (buf.view(seed=3).sample(9).ids == twin.view(seed=3).sample(9).ids).all()
        assert first.view(last=2).ids().tolist() == [3, 4]
        with pytest.raises(KeyError, match="no step with id 7"):
            first.get([7])
        assert (buf.sample(20).ids == twin.sample(20).ids).all()


@pytest.mark.parametrize("prefetch", [0, 3])
def test_batches_are_the_draws_that_sample_would_make(tmp_path, prefetch):
    with dr.open(tmp_path / "a", seed=1) as buf, dr.open(tmp_path / "b", seed=1) as twin:
        for each in (buf, twin):
            each.extend(episode(0, 50))
        batches = buf.batches(4, prefetch=prefetch, length=3)
        for _ in range(10):
            assert (next(batches).ids == twin.sample_sequences(4, 3).ids).all()
    with pytest.raises(dr.UsageError, match="closed"):
        list(batches)
