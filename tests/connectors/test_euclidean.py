import numpy as np
import pytest

import diskreplay as dr
from diskreplay.connectors import EuclideanCuriosity
from tests.connectors.data import nearest, remembered, walk


def knowing(memory, **options):
    curiosity = EuclideanCuriosity(**options)
    for obs in memory:
        curiosity.observe(dr.Batch({"obs": np.asarray(obs)[None]}))
    return curiosity


def bonus(curiosity, obs):
    return curiosity(dr.Batch({"obs": np.asarray(obs)}))["intrinsic_reward"]


def assert_matches(found, observations, memory, coeff=1.0):
    expected = [coeff * nearest(obs, memory) for obs in observations]
    np.testing.assert_allclose(found, expected, rtol=1e-13, atol=0)


def clusters(rng, offset, spread):
    """Two far-apart clumps, so that centring cannot rescue the matrix product."""
    return offset * rng.choice([-1, 1], (60, 1)) + spread * rng.normal(size=(60, 9))


KINDS = {
    "scalars": lambda rng: rng.integers(0, 500, 60),
    "float32": lambda rng: rng.normal(size=(60, 17)).astype(np.float32),
    "float16": lambda rng: rng.normal(size=(60, 5)).astype(np.float16),
    "bool": lambda rng: rng.random((60, 40)) < 0.5,
    "int8": lambda rng: rng.integers(-128, 128, (60, 33), np.int8),
    "uint16": lambda rng: rng.integers(0, 2**16, (60, 6, 6), np.uint16),
    "narrow bytes": lambda rng: rng.integers(0, 256, (60, 3), np.uint8),
    "images": lambda rng: rng.integers(0, 256, (60, 11, 9, 3), np.uint8),
    "strided images": lambda rng: rng.integers(0, 256, (60, 8, 24), np.uint8)[:, :, ::2],
    "near duplicates": lambda rng: clusters(rng, 1e6, 1e-8),
    "near duplicates in float32": lambda rng: clusters(rng, 100, 1e-4).astype(np.float32),
    "beyond float32": lambda rng: 1e60 * rng.normal(size=(60, 4)),
    "squares beyond float32": lambda rng: 1e19 * rng.normal(size=(60, 4)),
    "below float32": lambda rng: 1e-60 * rng.normal(size=(60, 4)),
    "squares below float32": lambda rng: 1e-22 * rng.normal(size=(60, 4)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_distances_match_a_float64_loop(kind):
    data = KINDS[kind](np.random.default_rng(0))
    queries, memory = data[17:], data[:23]  # Six of the queries are remembered, at distance 0.
    assert_matches(bonus(knowing(memory, coeff=0.5), queries), queries, memory, 0.5)


def test_batches_larger_than_a_block_match_too(monkeypatch):
    monkeypatch.setattr("diskreplay.connectors.nearest._BLOCK", 50)
    data = np.random.default_rng(0).normal(size=(40, 7))
    assert_matches(bonus(knowing(data[:5]), data), data, data[:5])


@pytest.mark.parametrize("width", [1, 64, 210 * 160 * 3])
def test_white_against_black_does_not_overflow(width):
    white, black = np.full(width, 255, np.uint8), np.zeros(width, np.uint8)
    far = np.sqrt(255.0**2 * width)
    assert bonus(knowing([black]), [white, black]).tolist() == [far, 0]
    assert bonus(knowing([white]), [white, black]).tolist() == [0, far]


def test_bytes_and_floats_can_be_compared():
    curiosity = knowing(np.array([[0, 200]], np.uint8))
    assert bonus(curiosity, [[-0.5, 200.0]]).tolist() == [0.5]
    assert bonus(curiosity, np.array([[3, 204]], np.uint8)).tolist() == [5]


def test_the_bonus_is_zero_until_an_episode_ends(path):
    with dr.open(path) as buf:
        buf.use(EuclideanCuriosity())
        buf.extend({"obs": np.arange(10.0).reshape(5, 2), "reward": np.ones(5)})
        batch = buf.sample(8, stack=2)
        assert batch["intrinsic_reward"].tolist() == [0] * 8
        assert batch["reward"].tolist() == [1] * 8


def test_it_remembers_the_first_most_distant_observation_and_drops_the_oldest():
    curiosity = EuclideanCuriosity(memory=2)
    for episode in [[0, 50], [1, -7, 7], [20, 3]]:  # Remembers 0, then -7, then 20.
        curiosity.observe(dr.Batch({"obs": np.array(episode)}))
    assert bonus(curiosity, [-7, 20, 0, 7]).tolist() == [0, 0, 7, 13]


def test_it_stays_on_and_adds_to_the_real_reward(path):
    episodes = np.random.default_rng(0).normal(size=(30, 6, 3)).astype(np.float32)
    with dr.open(path, seed=0) as buf:
        buf.use(EuclideanCuriosity(coeff=2, memory=5))
        for count, obs in enumerate(episodes, 1):
            buf.add_episode(walk(obs, reward=3))
            batch = buf.sample(16)
            memory = remembered(episodes[:count, :-1], 5)
            assert_matches(batch["intrinsic_reward"], batch["obs"], memory, 2)
            assert batch["reward"].dtype == np.float32
            np.testing.assert_allclose(batch["reward"], 3 + batch["intrinsic_reward"], rtol=1e-7)
        assert (buf.get(buf.ids())["reward"] == 3).all()


def test_the_memory_survives_reopening_and_rewinding(path):
    episodes = np.random.default_rng(0).integers(0, 256, (6, 4, 8, 8), np.uint8)
    with dr.open(path) as buf:
        buf.use(EuclideanCuriosity())
        for count, obs in enumerate(episodes):
            buf.checkpoint(f"after {count}")
            buf.add_episode(walk(obs))
    for options, count in [({}, 6), ({"checkpoint": "after 2"}, 2)]:
        with dr.open(path, **options) as buf:
            buf.use(EuclideanCuriosity())
            batch = buf.sample(20)
            memory = remembered(episodes[:count, :-1])
            assert_matches(batch["intrinsic_reward"], batch["obs"], memory)


def test_on_add_it_stores_the_bonus_and_leaves_the_reward(path):
    with dr.open(path) as buf:
        buf.use(EuclideanCuriosity(), on="add")
        for obs, ends in [(0.0, False), (1.0, True), (4.0, False), (-6.0, True), (-5.0, False)]:
            buf.add(obs=[obs], reward=1, terminated=ends)
        stored = buf.get(buf.ids())
    assert stored["intrinsic_reward"].tolist() == [0, 0, 4, 6, 1]
    assert stored["reward"].tolist() == [1] * 5


def test_a_batch_made_by_hand_gets_the_bonus_in_its_reward():
    batch = {"obs": np.array([[[3.0, 4], [0, 1]]]), "reward": np.array([[1, 2]])}
    assert knowing([[0.0, 0]])(dr.Batch(batch))["reward"].tolist() == [[6, 3]]
    batch = {"obs": np.array([[3.0, 4], [0, 1]]), "reward": np.array([[1.0], [2]])}
    assert knowing([[0.0, 0]])(batch)["reward"].tolist() == [[6], [3]]


DRAWS = {
    "plain": lambda buf: buf.sample(20),
    "stack": lambda buf: buf.sample(20, stack=3),
    "stack of one": lambda buf: buf.sample(20, stack=1, n_step=2),
    "offsets": lambda buf: buf.sample(20, offsets={"obs": [-1, 0, 2]}),
    "offsets of a part": lambda buf: buf.sample(20, offsets={"obs/image": [1]}),
    "without obs": lambda buf: buf.sample(20, fields="reward"),
    "with a part of obs": lambda buf: buf.sample(20, fields=["reward", "obs/arm/0"]),
    "sequences": lambda buf: buf.sample_sequences(8, 4, pad=True),
    "sequences without obs": lambda buf: buf.sample_sequences(8, 4, pad=True, fields="reward"),
    "groups": lambda buf: buf.sample_groups(2, by="terminated"),
    "episode": lambda buf: buf.sample_episodes(1)[0],
    "view": lambda buf: buf.view(last=7).sample(5),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_each_step_of_any_draw_is_scored_by_its_own_nested_observation(path, draw):
    rng = np.random.default_rng(0)
    vectors = rng.integers(0, 256, (4, 6, 12)).astype(np.float64)
    vectors[..., 9:] += rng.normal(size=(4, 6, 3))
    with dr.open(path, seed=0) as buf:
        buf.use(EuclideanCuriosity())
        for rows in vectors:
            image = rows[:, :9].reshape(6, 3, 3).astype(np.uint8)
            buf.add_episode(walk({"image": image, "arm": (rows[:, 9:11], rows[:, 11])}))
        steps = dict(zip(buf.ids().tolist(), vectors[:, :-1].reshape(-1, 12), strict=True))
        batch = DRAWS[draw](buf)
    found, real = batch["intrinsic_reward"], batch.mask
    assert_matches(found[real], map(steps.get, batch.ids[real]), remembered(vectors[:, :-1]))
    assert not found[~real].any() and not batch["reward"][~real].any()
    assert (batch["reward"][real] >= 1 + found[real] - 1e-3).all()


def test_one_part_can_be_measured_alone(path):
    with dr.open(path) as buf:
        buf.use(EuclideanCuriosity(field="obs/x"))
        buf.add_episode(walk({"x": np.array([1.0, 5, 9]), "task": np.array(["go"] * 3)}))
        assert buf.sample_episodes(1)[0]["intrinsic_reward"].tolist() == [0, 4]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"state": np.zeros((1, 2))}, "no field 'obs'"),
        ({"obs": np.zeros((1, 3))}, "do not fit"),
        ({"obs": {"x": np.zeros((1, 2))}}, "do not fit"),
        ({"obs": np.array([["a", "b"]])}, "no real numbers"),
        ({"obs": np.array([[np.nan, 0]])}, "NaN"),
        ({"obs": np.array([[np.inf, 0]])}, "infinity"),
        ({"obs": np.zeros((2, 2)), "reward": np.zeros(3)}, "'reward'"),
        (np.zeros((1, 2)), "takes a Batch"),
    ],
)
def test_a_batch_that_cannot_be_scored_is_refused(batch, message):
    with pytest.raises(dr.UsageError, match=message):
        knowing([[0.0, 0.0]])(batch)


def test_ragged_observations_and_shifted_rewards_are_refused(path):
    with dr.open(path, schema={"edges": dr.Field((None,), "int64")}) as buf:
        buf.add(obs=1.0, edges=[1, 2], reward=0)
        buf.use(EuclideanCuriosity())
        with pytest.raises(dr.UsageError, match="'reward' with offsets"):
            buf.sample(1, offsets={"reward": [0, 1]})
        buf.use(EuclideanCuriosity(field="edges"), name="edges")
        with pytest.raises(dr.UsageError, match="ragged"):
            buf.sample(1)


def test_nan_is_never_remembered():
    curiosity = knowing([[np.nan], [2.0]])
    curiosity.observe(dr.Batch({"obs": np.array([[np.nan], [5.0], [np.inf]])}))
    assert bonus(curiosity, [[1.0], [7.0]]).tolist() == [1, 2]


@pytest.mark.parametrize("options", [{"coeff": np.nan}, {"memory": 0}, {"field": None}])
def test_bad_settings_are_refused_by_name(options):
    with pytest.raises(dr.UsageError, match=next(iter(options))):
        EuclideanCuriosity(**options)
