import numpy as np
import pytest

import diskreplay as dr
from diskreplay.connectors import NormalizeObservations
from tests.connectors.data import walk


def standardized(values, seen):
    seen = seen.astype(np.float64)
    return (values - seen.mean(axis=0)) / np.sqrt(seen.var(axis=0) + 1e-8)


def assert_close(found, expected):
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_draws_are_scaled_by_every_ended_step_across_a_reopening(path, monkeypatch):
    monkeypatch.setattr("diskreplay.connectors.normalizer._BLOCK", 12)
    rng = np.random.default_rng(0)
    episodes = [1e9 + rng.normal(n, [1, 50, 0], (n, 3)) for n in (2, 30, 7, 11)]
    for episode in episodes:
        with dr.open(path, seed=0) as buf:
            normalizer = buf.use(NormalizeObservations())
            buf.add_episode(walk(episode))
            batch = buf.sample(40, stack=2)
            raw = buf.get(batch.ids, stack=2)
    seen = np.concatenate([episode[:-1] for episode in episodes])
    for name in ("obs", "next_obs"):
        assert_close(batch[name], standardized(raw[name], seen))
    assert np.array_equal(normalizer.normalize(raw["obs"][0, 0]), batch["obs"][0, 0])


def test_nested_parts_have_their_own_statistics_and_padding_stays_zero(path):
    rng = np.random.default_rng(0)
    image, speed = rng.integers(0, 256, (21, 2, 2), np.uint8), rng.normal(5, 2, 21)
    with dr.open(path, seed=0) as buf:
        buf.use(NormalizeObservations())
        buf.add_episode(walk({"image": image, "body": (speed,)}))
        batch, first = buf.sample_sequences(30, 5, pad=True), buf.ids()[0]
        assert list(buf.sample(1, fields="reward")) == ["reward"]
    steps = batch.ids[batch.mask] - first
    assert_close(batch["obs/image"][batch.mask], standardized(image[steps], image[:-1]))
    assert_close(
        batch["next_obs"]["body"][0][batch.mask], standardized(speed[steps + 1], speed[:-1])
    )
    assert not batch.mask.all() and not batch["obs/image"][~batch.mask].any()


def test_a_part_is_scaled_alone_and_clipped(path):
    with dr.open(path) as buf:
        buf.use(NormalizeObservations(clip=2, field="obs/1"))
        buf.add_episode(walk((np.array([7, 8, 9], np.uint8), np.array([0.0, 2, 50]))))
        episode = buf.sample_episodes(1)[0]
    assert episode["obs"][0].tolist() == [7, 8] and episode["obs"][0].dtype == np.uint8
    assert_close(episode["next_obs"][1], [1, 2])


def test_nothing_is_scaled_or_clipped_before_there_are_statistics():
    assert_close(NormalizeObservations().normalize([500, -3]), [500, -3])


def test_steps_with_nan_do_not_spoil_the_statistics():
    normalizer = NormalizeObservations()
    normalizer.observe({"obs": np.array([[0.0, 0], [np.nan, 9], [2, 4]])})
    assert_close(normalizer.normalize([2, 0]), [1, -1])


def test_on_add_it_needs_frozen_statistics(path):
    with dr.open(path) as buf:
        normalizer = buf.use(NormalizeObservations(), on="add")
        with pytest.raises(dr.UsageError, match="frozen"):
            buf.add_episode(walk(np.array([0.0, 4, 8])))
        normalizer.observe({"obs": np.array([0.0, 4])})
        normalizer.frozen = True
        for _ in range(2):
            buf.add_episode(walk(np.array([0.0, 4, 8])))
        assert_close(buf.get(buf.ids())["next_obs"], [1, 3, 1, 3])


@pytest.mark.parametrize("obs", [np.zeros((4, 3)), np.zeros((4, 1)), {"x": np.zeros((4, 2))}])
def test_observations_of_another_shape_are_refused(obs):
    normalizer = NormalizeObservations()
    normalizer.observe({"obs": np.eye(2)})
    for call in (normalizer, normalizer.observe):
        with pytest.raises(dr.UsageError, match="obs"):
            call({"obs": obs})
    assert_close(normalizer.normalize([1, 0]), [1, -1])
