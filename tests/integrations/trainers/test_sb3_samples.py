"""What the Stable-Baselines3 buffer returns, against the stock buffer."""

import numpy as np
import pytest

import diskreplay as dr
from tests.support import disk_use, need

need("stable_baselines3")

import gymnasium as gym  # noqa: E402
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete  # noqa: E402
from stable_baselines3.common import vec_env  # noqa: E402
from stable_baselines3.common.env_util import make_atari_env  # noqa: E402

from tests.integrations.trainers.twins import Noise, Twins, vector  # noqa: E402

VECTOR = Box(-5, 5, (3,))
GREY, COLOUR = Box(0, 255, (16, 16, 1), np.uint8), Box(0, 255, (16, 16, 3), np.uint8)


def noise(space, count=1, actions=None):
    return vector(lambda: Noise(space, actions), count)


def stored(twins, path):
    twins.ours.close()
    return dr.open(path, "r")


@pytest.mark.parametrize(
    ("observations", "actions", "count"),
    [
        (VECTOR, Box(-2, 3, (2,), np.float64), 1),
        (Box(-1, 1, (2, 2), np.float64), Box(-1, 1, (2, 3)), 3),
        (Discrete(50), Discrete(4), 2),
        (MultiDiscrete([9, 9]), MultiBinary(3), 12),
        (MultiBinary([2, 3]), MultiDiscrete([3, 4]), 1),
        (COLOUR, Discrete(4), 2),
        (Dict(state=VECTOR, level=Discrete(9), pixels=COLOUR), Box(-2, 2, (1,)), 2),
        (Dict(state=VECTOR), Box(-1, 1, (1,), np.float64), 12),
    ],
)
def test_returns_what_the_stock_buffer_does(path, observations, actions, count):
    twins = Twins(noise(observations, count, actions), path, size=20 * count + count // 2)
    twins.play(15).check()
    twins.play(32).check()


@pytest.mark.parametrize("handles", [True, False])
@pytest.mark.parametrize("n_steps", [None, 3])
def test_time_outs_and_n_step_returns_match(path, handles, n_steps):
    options = {"n_steps": n_steps, "gamma": 0.9} if n_steps else {}
    twins = Twins(noise(VECTOR, 2), path, 120, handle_timeout_termination=handles, **options)
    twins.play(100).check()


@pytest.mark.parametrize(
    ("space", "options"), [(VECTOR, {}), (VECTOR, {"n_steps": 4}), (Dict(a=VECTOR, b=VECTOR), {})]
)
def test_normalises_and_clips_as_the_stock_buffer_does(path, space, options):
    normaliser = vec_env.VecNormalize(noise(space, 2), clip_reward=0.3, clip_obs=1.0)
    Twins(normaliser, path / "unused").play(20)
    Twins(noise(space, 2), path / "store", **options).play(40).check(normaliser)


def test_n_step_returns_stop_at_a_reset_that_was_not_announced(path):
    twins = Twins(noise(Box(0, 99, (1,))), path, n_steps=3, gamma=0.5)
    for start in (0, 1, 50, 51):
        obs = np.array([[start]], np.float32)
        twins.add(obs, obs + 1, np.zeros((1, 2)), np.ones(1), np.zeros(1, bool), [{}])
    got = twins.ours.sample(100)
    columns = got.observations, got.next_observations, got.rewards, got.discounts
    assert set(zip(*(column.ravel().tolist() for column in columns), strict=True)) == {
        (0, 2, 1.5, 0.25),
        (1, 2, 1.0, 0.5),
        (50, 52, 1.5, 0.25),
        (51, 52, 1.0, 0.5),
    }


def test_the_store_has_actions_in_the_environments_units(path):
    twins = Twins(noise(VECTOR, actions=Box(0, 10, (2,))), path)
    obs = np.zeros((1, 3), np.float32)
    twins.add(obs, obs, np.array([[-1, 0.5]]), np.ones(1), np.zeros(1, bool), [{}])
    assert stored(twins, path).sample(1)["action"].tolist() == [[0, 7.5]]


def gymnasium_stack(space, padding):
    stack = gym.wrappers.FrameStackObservation
    return vector(lambda: stack(Noise(space), 4, padding_type=padding), 2)


def transposed(env):
    return vec_env.VecTransposeImage(env)


STACKS = {
    "zeros, last axis": (lambda: vec_env.VecFrameStack(noise(GREY, 2), 4), (16, 16, 1)),
    "zeros, first axis": (lambda: transposed(vec_env.VecFrameStack(noise(GREY, 2), 4)), (16, 16)),
    "three frames": (lambda: transposed(vec_env.VecFrameStack(noise(GREY, 2), 3)), (16, 16)),
    "colour": (lambda: transposed(vec_env.VecFrameStack(noise(COLOUR, 2), 4)), (3, 16, 16)),
    "repeats": (lambda: gymnasium_stack(Box(0, 1, (16, 16)), "reset"), (16, 16)),
    "colour repeats": (lambda: gymnasium_stack(COLOUR, "reset"), (16, 16, 3)),
    "other padding": (lambda: gymnasium_stack(GREY, np.full((16, 16, 1), 7, "u1")), (16, 16, 1)),
}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"n_steps": 3}], ids=["1-step", "3-step"])
@pytest.mark.parametrize("kind", STACKS)
def test_stacks_are_stored_as_frames_and_come_back_exact(path, kind, options):
    make, frame = STACKS[kind]
    twins = Twins(make(), path, 100, **options)
    twins.play(45).check()
    twins.play(30).check(may_miss=2 * 3)  # The oldest steps have lost their earlier frames.
    assert stored(twins, path).schema["obs"].shape == frame


def test_stacks_inside_a_dict_come_back_exact(path):
    env = vec_env.VecFrameStack(noise(Dict(pixels=GREY, state=VECTOR), 2), 4)
    twins = Twins(env, path)
    twins.play(40).check()
    schema = stored(twins, path).schema
    assert (schema["obs/pixels"].shape, schema["obs/state"].shape) == ((16, 16, 1), (12,))


def test_frame_stack_overrides_detection(path):
    for depth, env, shape in [
        (4, vec_env.VecFrameStack(noise(VECTOR), 4), (3,)),
        (1, vec_env.VecFrameStack(noise(GREY), 4), (16, 16, 4)),
    ]:
        twins = Twins(env, path / str(depth), ours={"frame_stack": depth})
        twins.play(30).check()
        assert stored(twins, path / str(depth)).schema["obs"].shape == shape
    with pytest.raises(dr.UsageError, match="frame_stack=3 does not fit"):
        Twins(noise(COLOUR), path / "3", ours={"frame_stack": 3}).play(1)
    assert not (path / "3").exists()


class Still(Noise):
    def observe(self):
        return np.full(self.observation_space.shape, 9, np.uint8)


def test_stacks_stay_exact_when_a_reset_or_a_reopening_repeats_the_newest_frame(path):
    twins = Twins(vec_env.VecFrameStack(vector(lambda: Still(GREY)), 4), path)
    for interruption in range(8):
        twins.play(5)
        if interruption % 2:
            twins.ours.close()
        if interruption % 3:
            twins.obs = twins.env.reset()
    twins.check()


def test_a_still_grey_picture_is_not_taken_for_a_stack(path):
    twins = Twins(vector(lambda: Still(COLOUR)), path).play(3)
    assert stored(twins, path).schema["obs"].shape == COLOUR.shape


def test_observations_that_stop_being_stacks_stay_exact_and_warn(path):
    twins = Twins(noise(Box(0, 255, (4, 16, 16), np.uint8)), path, 60)
    blank = np.zeros_like(twins.obs)
    twins.add(blank, blank, np.zeros((1, 2)), np.ones(1), np.zeros(1, bool), [{}])
    twins.play(50).check()
    with pytest.warns(UserWarning, match="true frame_stack"):
        twins.play(450)
    twins.check(may_miss=3)


def test_atari_stacks_take_little_more_space_than_single_frames(path):
    gym.register_envs(need("ale_py"))
    env = transposed(vec_env.VecFrameStack(make_atari_env("MsPacmanNoFrameskip-v4", seed=0), 4))
    twins = Twins(env, path / "stacks", 1000).play(1000)
    twins.ours.close()
    stock = twins.stock
    with dr.open(path / "frames") as frames:
        frames.extend(
            {
                "obs": stock.observations[:, 0, -1],
                "next_obs": stock.next_observations[:, 0, -1],
                "action": stock.actions[:, 0, 0],
                "reward": stock.rewards[:, 0],
                "terminated": stock.dones[:, 0] > 0,
            }
        )
    assert disk_use(path / "stacks") <= 1.5 * disk_use(path / "frames")
    assert disk_use(path / "stacks" / "obs") <= 1.1 * disk_use(path / "frames" / "obs")
