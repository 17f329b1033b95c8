from collections import Counter

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.connectors import CountCuriosity
from tests.connectors.data import walk


def visits(curiosity, obs):
    return (curiosity(dr.Batch({"obs": obs}))["intrinsic_reward"] ** -2 - 1).round().tolist()


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float32", "bool"])
def test_the_bonus_follows_the_visits_across_a_reopening(path, dtype):
    episodes = np.random.default_rng(0).integers(0, 2, (8, 9, 2, 2)).astype(dtype)
    counts = Counter(obs.tobytes() for episode in episodes for obs in episode[:-1])
    for half in np.split(episodes, 2):
        with dr.open(path, seed=0) as buf:
            buf.use(CountCuriosity(coeff=3))
            for obs in half:
                buf.add_episode(walk(obs))
            stacks, sequences = buf.sample(30, stack=2), buf.sample_sequences(10, 5, pad=True)
    real = sequences.mask
    for seen, found in [
        (stacks["obs"][:, -1], stacks["intrinsic_reward"]),
        (sequences["obs"][real], sequences["intrinsic_reward"][real]),
    ]:
        np.testing.assert_allclose(found, [3 / (counts[obs.tobytes()] + 1) ** 0.5 for obs in seen])
    np.testing.assert_allclose(stacks["reward"], 1 + stacks["intrinsic_reward"], rtol=1e-7)
    assert not sequences["intrinsic_reward"][~real].any()


def test_on_add_it_counts_ended_episodes_and_leaves_the_reward(path):
    with dr.open(path) as buf:
        buf.use(CountCuriosity(), on="add")
        for obs, ends in [(7, False), (7, False), (7, True), (7, False), (8, True)]:
            buf.add(obs=obs, reward=2, terminated=ends)
        stored = buf.get(buf.ids())
    assert stored["intrinsic_reward"].tolist() == [1, 1, 1, 0.5, 1]
    assert stored["reward"].tolist() == [2] * 5


def test_on_add_it_counts_values_that_the_store_rounds(path):
    with dr.open(path, schema={"obs": dr.Field((), "float32")}) as buf:
        buf.use(CountCuriosity(), on="add")
        for _ in range(4):
            last = buf.add(obs=0.1, terminated=True)
        assert buf.get(last)["intrinsic_reward"].tolist() == [0.5]


def test_equal_values_are_one_cell_whatever_their_dtype():
    curiosity = CountCuriosity()
    curiosity.observe({"obs": np.array([[0, 3], [-1, 2**53 + 1]])})
    curiosity.observe({"obs": np.array([[0.5, 0.0]], np.float32)})
    assert visits(curiosity, np.array([[0, 3], [255, 1]], np.uint8)) == [1, 0]
    assert visits(curiosity, np.array([[-0.0, 3.0], [0.5, -0.0], [0.0, 3.5]])) == [1, 1, 0]
    assert visits(curiosity, np.array([[-1, 2**53 + 1], [-1, 2**53]])) == [1, 0]


def test_nested_observations_with_text_count_as_a_whole():
    curiosity = CountCuriosity()
    curiosity.observe({"obs": {"room": np.array(["hall", "hall"]), "key": np.array([0, 0])}})
    obs = {"key": np.array([0, 1, 0]), "room": np.array(["hall", "hall", "cellar"], object)}
    assert visits(curiosity, obs) == [2, 0, 0]


def test_bins_gather_nearby_values():
    curiosity = CountCuriosity(bin_size=[1, 0.1])
    curiosity.observe({"obs": np.array([[0.2, 0.01], [0.9, 0.09], [-0.2, 0.01]])})
    assert visits(curiosity, np.array([[0.5, 0.05], [-0.5, 0.05], [0.5, 0.15]])) == [2, 1, 0]


@pytest.mark.parametrize("bin_size", [0, -1, np.nan, [], "fine", [1, 1, 1]])
def test_bins_that_cannot_work_are_refused(bin_size):
    with pytest.raises(dr.UsageError, match="bin_size"):
        CountCuriosity(bin_size=bin_size).observe({"obs": np.zeros((4, 2))})
