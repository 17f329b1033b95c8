import signal

import numpy as np
import pytest

import diskreplay as dr
from tests.integrations.gymnasium.envs import gym
from tests.support import fingerprint, need, python

recording = need("diskreplay.integrations.gymnasium")
collect = recording.collect


def everything(path):
    with dr.open(path, "r") as buffer:
        return buffer.get(buffer.ids())


def lean(obs):
    return int(obs[2] > 0)


@pytest.mark.parametrize(("steps", "envs"), [(1, 1), (3, 8), (203, 4)])
def test_exactly_the_steps_asked_for_are_stored(path, steps, envs):
    reports = []
    assert (
        collect("CartPole-v1", path, steps, envs, 0, progress=lambda *n: reports.append(n)) == steps
    )
    assert reports[-1] == (steps, steps) and reports == sorted(reports)
    with dr.open(path, "r") as buffer:
        table = buffer.episodes.table()
    assert table["length"].sum() == steps
    assert set(table["stream"]) == set(range(min(envs, steps)))
    assert "open" not in table["ended"]
    assert {each["env_id"] for each in table["metadata"]} == {"CartPole-v1"}


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "FrozenLake-v1"])
def test_stored_actions_replay_to_the_stored_observations(path, env_id):
    collect(env_id, path, 120, envs=2, seed=7)
    with dr.open(path, "r") as buffer:
        table, env = buffer.episodes.table(), gym.make(env_id)
        for number, episode_id in enumerate(table["id"][table["stream"] == 1]):
            episode, (obs, _) = buffer.episodes[episode_id], env.reset(seed=None if number else 8)
            before, after = (
                np.stack(each, 1) if isinstance(each, tuple) else each
                for each in (episode["obs"], episode["next_obs"])
            )
            for t in range(episode.size):
                np.testing.assert_array_equal(before[t], obs)
                obs, reward, terminated, _, _ = env.step(episode["action"][t])
                np.testing.assert_array_equal(after[t], obs)
                assert episode["reward"][t] == np.float32(reward)
                assert episode["terminated"][t] == terminated


def test_a_seed_repeats_a_run_but_a_second_run_plays_other_episodes(tmp_path):
    for name in "aabb":
        collect("CartPole-v1", tmp_path / name, 100, envs=2, seed=1)
    one, other = everything(tmp_path / "a"), everything(tmp_path / "b")
    np.testing.assert_array_equal(one["obs"], other["obs"])
    assert len(np.unique(one["obs"], axis=0)) == 200
    assert (one["action"][:100] != one["action"][100:]).any()


@pytest.mark.parametrize("policy", [lean, "tests.integrations.gymnasium.test_collect:lean"])
def test_a_policy_gets_one_observation_at_a_time(path, policy):
    collect("CartPole-v1", path, 150, envs=3, seed=0, policy=policy)
    steps = everything(path)
    np.testing.assert_array_equal(steps["action"], steps["obs"][:, 2] > 0)


def test_a_batched_policy_gets_all_and_hears_of_each_new_episode(path):
    class Batched:
        batched, starts = True, np.zeros(3, int)

        def __call__(self, obs):
            assert obs.shape == (3, 4)
            return (obs[:, 2] < 0).astype(int)

        def reset(self, mask):
            self.starts = self.starts + mask

    collect("CartPole-v1", path, 150, envs=3, seed=0, policy=(policy := Batched()))
    steps = everything(path)
    np.testing.assert_array_equal(steps["action"], steps["obs"][:, 2] < 0)
    with dr.open(path, "r") as buffer:
        streams = buffer.episodes.table()["stream"].astype(int)
    np.testing.assert_array_equal(policy.starts, np.bincount(streams))


def test_an_open_buffer_stays_open_and_stop_ends_the_run(path):
    with dr.open(path, capacity=50, flush_every=None) as buffer:
        done = collect("CartPole-v1", buffer, 999, stop=lambda: len(buffer) == 30)
        assert done == len(buffer) == len(everything(path).ids) == 30
        with pytest.raises(dr.UsageError, match="capacity=50"):
            collect("CartPole-v1", buffer, 5, capacity=60)


@pytest.mark.parametrize(
    ("fault", "error", "kept"),
    [
        (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt, 41),
        (lambda: [signal.raise_signal(signal.SIGINT) for _ in "12"], KeyboardInterrupt, 40),
        (lambda: 1 / 0, ZeroDivisionError, 40),
    ],
)
def test_an_interrupt_or_a_failure_keeps_what_was_collected(path, fault, error, kept):
    calls = iter(range(999))

    def policy(obs):
        if next(calls) == 40:
            fault()
        return 0

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(error):
            collect("CartPole-v1", path, 999, policy=policy)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    with dr.open(path) as buffer:
        assert len(buffer) == kept


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"env_id": "CartPol-v1"}, "CartPole"),
        ({"env_id": "no_such_module:Thing-v0"}, "no_such_module"),
        ({"env_id": "not an id"}, "not an id"),
        ({"steps": 0}, "steps"),
        ({"envs": -1}, "envs"),
        ({"policy": "math"}, "module:callable"),
        ({"policy": "math:pi"}, "not callable"),
        ({"policy": "math:nothing"}, "nothing"),
    ],
)
def test_bad_arguments_create_no_store(path, options, cause):
    with pytest.raises(dr.UsageError, match=cause):
        collect(**{"env_id": "CartPole-v1", "store": path, "steps": 5, **options})
    assert not path.exists()


def test_a_store_of_other_fields_is_left_as_it_was(path):
    collect("CartPole-v1", path, 20, seed=0)
    before = fingerprint(path)
    with pytest.raises(dr.SchemaError, match="obs"):
        collect("Pendulum-v1", path, 20)
    assert fingerprint(path) == before


@pytest.mark.parametrize("env_id", ["ALE/MsPacman-v5", "MsPacmanNoFrameskip-v4"])
def test_atari_is_single_grey_frames_as_the_usual_preprocessing_gives(path, env_id):
    need("ale_py")
    collect(env_id, path, 100, seed=3)
    steps = everything(path)
    assert (steps["obs"].shape, steps["obs"].dtype) == ((100, 84, 84), np.uint8)
    with dr.open(path, "r") as buffer:
        spec = gym.envs.registration.EnvSpec.from_json(buffer.episodes[0].metadata["env_spec"])
    np.testing.assert_array_equal(gym.make(spec).reset(seed=3)[0], steps["obs"][0])
    env = gym.wrappers.AtariPreprocessing(gym.make(env_id, frameskip=1))
    frames = [env.reset(seed=3)[0], *(env.step(action)[0] for action in steps["action"])]
    np.testing.assert_array_equal(steps["obs"], frames[:-1])
    np.testing.assert_array_equal(steps["next_obs"], frames[1:])
    assert len(np.unique(steps["obs"], axis=0)) > 10


def test_collecting_imports_neither_torch_nor_ray(path):
    need("ale_py")
    code = """
import sys
from diskreplay.cli import main
sys.argv[1:] = ["collect", "ALE/Pong-v5", sys.argv[1], "--steps", "5"]
try:
    main()
finally:
    print(sorted({"torch", "ray"} & set(sys.modules)))
"""
    assert python(code, path).splitlines()[-1] == "[]"
    assert everything(path).size == 5
