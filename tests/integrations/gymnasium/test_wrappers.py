import numpy as np
import pytest

import diskreplay as dr
from tests.integrations.gymnasium.envs import Counting, Logged, Sampling, assert_stored, gym, spaces
from tests.support import need

recording = need("diskreplay.integrations.gymnasium")
Record, RecordVector = recording.Record, recording.RecordVector

HAS_MODES = hasattr(gym.vector, "AutoresetMode")
MODES = ["NextStep", "SameStep", "Disabled"] if HAS_MODES else ["NextStep"]
needs_modes = pytest.mark.skipif(not HAS_MODES, reason="Gymnasium 1.0 has one autoreset mode")

NESTED = spaces.Dict(
    camera=spaces.Box(0, 255, (4, 4), np.uint8),
    parts=spaces.Tuple([spaces.Discrete(9, start=-3), spaces.MultiBinary(3)]),
    note=spaces.Text(6),
)
NESTED_ACTION = spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 1, (2,), np.float64)])
VARYING = spaces.Dict(
    items=spaces.Sequence(spaces.Box(0, 1, (2,))),
    graph=spaces.Graph(spaces.Box(0, 1, (3,)), spaces.Discrete(4)),
)


def vector(envs, mode, **options):
    options |= {"autoreset_mode": mode} if HAS_MODES else {}
    return gym.vector.SyncVectorEnv([lambda env=env: env for env in envs], **options)


def counting(count=3):
    return [Logged(Counting(10_000 * i, (2 + i, 3, 1))) for i in range(count)]


def play(env, mode, rounds):
    for _ in range(rounds):
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if mode == "Disabled" and (terminated | truncated).any():
            env.reset(options={"reset_mask": terminated | truncated})


def start(env):
    env.action_space.seed(0)
    env.reset(seed=5)
    return env


def test_a_truncated_episode_ends_on_its_final_observation(path):
    with Record(Counting(), path) as env:
        env.reset(), env.step(0), env.step(1), env.reset(), env.step(2)
    with dr.open(path, "r") as buffer:
        first, second = buffer.episodes
    assert (first["obs"][-1], first["next_obs"][-1]) == (2, 3)
    assert (first.ended, first["terminated"].any()) == ("truncated", False)
    assert (second["obs"].tolist(), second.ended) == ([[101]], "cut")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("copy", [True, False])
def test_every_autoreset_mode_stores_what_happened(path, mode, copy):
    envs = counting()
    with dr.open(path) as buffer:
        env = start(RecordVector(vector(envs, mode, copy=copy), buffer))
        play(env, mode, 30)
        env.close()
        for stream, each in enumerate(envs):
            assert_stored(buffer, stream, each.episodes)
        steps = buffer.get(buffer.ids())
    assert (steps["next_obs"] == steps["obs"] + 1).all()


@needs_modes
def test_the_mode_is_the_environments_own_though_metadata_is_shared(path):
    envs = counting()
    same_step = vector(envs, "SameStep")
    vector(counting(), "NextStep")
    with dr.open(path) as buffer:
        env = start(RecordVector(same_step, buffer))
        play(env, "SameStep", 9)
        env.close()
        assert_stored(buffer, 0, envs[0].episodes)


@pytest.mark.parametrize("mode", MODES)
def test_resets_at_any_moment_lose_no_step_and_invent_none(path, mode):
    envs, random, names = counting(), np.random.default_rng(0), ["a", "b", 7]
    with dr.open(path) as buffer:
        env = start(RecordVector(vector(envs, mode), buffer, streams=names))
        for _ in range(40):
            play(env, mode, random.integers(4))
            mask = random.random(3) < 0.4
            env.reset(options={"reset_mask": mask} if mask.any() else None)
        env.close()
        for stream, each in zip(names, envs, strict=True):
            assert_stored(buffer, stream, each.episodes)


def test_an_environment_that_ignores_the_reset_mask_loses_no_step(path):
    inner = gym.make_vec("CartPole-v1", 2, "vector_entry_point", max_episode_steps=2)
    with dr.open(path) as buffer:
        env = start(RecordVector(inner, buffer))
        play(env, "NextStep", 2)
        env.reset(options={"reset_mask": np.array([True, False])})
        play(env, "NextStep", 2)
        assert buffer.episodes.table()["length"].tolist() == [2, 2, 2, 2]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("space", [NESTED, VARYING, spaces.Text(4), NESTED_ACTION])
def test_vector_environments_of_nested_and_varying_spaces(path, mode, space):
    envs = [Logged(Sampling(space, NESTED_ACTION)) for _ in range(2)]
    env = start(RecordVector(vector(envs, mode), path))
    play(env, mode, 9)
    env.close()
    with dr.open(path, "r") as buffer:
        for stream, each in enumerate(envs):
            assert_stored(buffer, stream, each.episodes)


@pytest.mark.parametrize("space", [NESTED, VARYING])
def test_a_single_environment_of_nested_and_varying_spaces(path, space):
    inner = Logged(Sampling(space, NESTED_ACTION))
    with start(Record(inner, path, stream="robot")) as env:
        for _ in range(8):
            if env.step(env.action_space.sample())[2]:
                env.reset()
    with dr.open(path, "r") as buffer:
        assert_stored(buffer, "robot", inner.episodes)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_environments_in_other_processes(path):
    env = start(RecordVector(gym.vector.AsyncVectorEnv([Counting] * 2), path))
    play(env, "NextStep", 9)
    env.close()
    with dr.open(path, "r") as buffer:
        assert [episode["obs"].ravel().tolist() for episode in buffer.episodes][::2] == [
            [1, 2],
            [101, 102, 103],
            [201],
        ]


def test_values_take_the_dtype_of_their_space(path):
    with start(Record(gym.make("Pendulum-v1"), path)) as env:
        env.step(np.array([0]))
        env.step([0.5])
        actions = env.buffer.get(env.buffer.ids())["action"]
    assert (actions.dtype, actions.tolist()) == (np.float32, [[0], [0.5]])


def test_a_value_that_its_space_cannot_hold_is_never_rounded(path):
    with start(Record(Counting(), path)) as env:
        env.step(1)
        with pytest.raises(dr.SchemaError, match="action"):
            env.step(1.5)


def test_a_reset_cuts_even_where_the_observation_repeats(path):
    constant = spaces.Discrete(1)
    for _ in range(2):
        with dr.open(path) as buffer:  # Never closing the wrapper leaves the episode open.
            env = Record(Sampling(constant, constant), buffer)
            env.reset(), env.step(0), env.reset(), env.step(0)
    with dr.open(path, "r") as buffer:
        assert buffer.episodes.table()["ended"].tolist() == ["cut", "cut", "cut", "open"]


def test_metadata_has_the_id_the_seed_and_spaces_that_minari_reads(path):
    deserialize = need("minari.serialization").deserialize_space
    with dr.open(path) as buffer:
        env = start(RecordVector(gym.make_vec("CartPole-v1", 2, "sync"), buffer, metadata={"v": 3}))
        play(env, "NextStep", 60)
        env.close()
        found = buffer.episodes.table()["metadata"]
    assert [each.get("seed") for each in found] == [5, 6] + [None] * (len(found) - 2)
    assert {(each["env_id"], each["v"]) for each in found} == {("CartPole-v1", 3)}
    assert deserialize(found[-1]["observation_space"]) == env.single_observation_space

    with start(Record(Sampling(NESTED, NESTED_ACTION), path.with_name("nested"))) as env:
        env.step(env.action_space.sample()), env.reset()
        (found,) = env.buffer.episodes.table()["metadata"]
    assert deserialize(found["observation_space"]) == NESTED
    assert deserialize(found["action_space"]) == NESTED_ACTION


def test_a_long_run_of_short_episodes_repeats_the_spaces_only_now_and_then(path):
    with Record(Counting(lengths=[4]), path, metadata={"v": 3}) as env:
        for _ in range(800):
            env.reset(), [env.step(0) for _ in range(4)]
        found = env.buffer.episodes.table()["metadata"]
    described = [number for number, each in enumerate(found) if "action_space" in each]
    assert described == [*range(256), 505, 755]
    assert {each["v"] for each in found} == {3}


def test_wrappers_that_share_a_buffer_keep_their_episodes_apart(path):
    logged = counting(4)
    with dr.open(path) as buffer:
        singles = [start(Record(env, buffer)) for env in logged[:2]]
        several = start(RecordVector(vector(logged[2:], "NextStep"), buffer))
        for _ in range(9):
            play(several, "NextStep", 1)
            for env in singles:
                if any(env.step(1)[2:4]):
                    env.reset()
        for env in (*singles, several):
            env.close()
        for stream, env in enumerate(logged):
            assert_stored(buffer, stream, env.episodes)
        with Record(Counting(), buffer) as later:
            later.reset(), later.step(0)
        assert buffer.episodes.table()["stream"][-1] == 0


def test_closing_works_after_the_buffer_has_closed(path):
    with dr.open(path) as buffer:
        env = start(Record(Counting(), buffer))
        env.step(0)
    env.close()
    with dr.open(path, "r") as buffer:
        assert len(buffer) == 1


def test_misuse_is_refused_by_name(path):
    with dr.open(path) as buffer:
        with pytest.raises(dr.UsageError, match="RecordVector"):
            Record(vector(counting(), "NextStep"), buffer)
        with pytest.raises(dr.UsageError, match="wrap it in Record"):
            RecordVector(Counting(), buffer)
        with pytest.raises(dr.UsageError, match="one stream for each"):
            RecordVector(vector(counting(), "NextStep"), buffer, streams=[0])
        with pytest.raises(dr.UsageError, match=r"schema=.*obs/items"):
            Record(Sampling(VARYING, NESTED_ACTION), buffer)
        with pytest.raises(dr.UsageError, match="no fixed set of fields"):
            Record(Sampling(spaces.OneOf([spaces.Discrete(2), NESTED]), NESTED_ACTION), buffer)
        env = Record(Counting(lengths=[1]), buffer)
        env.reset(), env.step(0)
        with pytest.raises(dr.UsageError, match="call reset"):
            env.step(0)
        assert len(buffer) == 1


@needs_modes
def test_a_final_observation_that_a_wrapper_has_not_changed_is_refused(path):
    class Doubled(gym.vector.VectorWrapper):
        single_observation_space = spaces.Box(0, 1e6, (2,), np.float32)

        def reset(self, **options):
            obs, info = self.env.reset(**options)
            return obs.repeat(2, 1), info

        def step(self, actions):
            obs, *rest = self.env.step(actions)
            return obs.repeat(2, 1), *rest

    env = start(RecordVector(Doubled(vector(counting(1), "SameStep")), path))
    with pytest.raises(dr.SchemaError, match="next_obs"):
        play(env, "SameStep", 2)
    assert len(env.buffer) == 1
    env.close()
