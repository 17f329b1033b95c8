"""Real Stable-Baselines3 algorithms on a store: training, saving, loading and refusing."""

import pickle
import shutil

import numpy as np
import pytest

import diskreplay as dr
from tests.s3 import moto_server
from tests.support import fingerprint, need, python

need("stable_baselines3")

import torch  # noqa: E402
from gymnasium.spaces import Box, Dict, Discrete, Tuple  # noqa: E402
from stable_baselines3 import DQN, SAC, TD3  # noqa: E402
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize  # noqa: E402

from diskreplay.integrations.sb3 import DiskReplayBuffer  # noqa: E402
from tests.integrations.trainers.snippets import run, snippet  # noqa: E402
from tests.integrations.trainers.twins import Noise, Twins, rows, vector  # noqa: E402

__all__ = ["moto_server"]

VECTOR = Box(-5, 5, (3,))


def make(path, algorithm=SAC, env=None, policy="MlpPolicy", replay=None, **options):
    options = {"buffer_size": 1000, "learning_starts": 20, "batch_size": 8, "seed": 0, **options}
    return algorithm(
        policy,
        env or noise(),
        policy_kwargs={"net_arch": [8]},
        replay_buffer_class=DiskReplayBuffer,
        replay_buffer_kwargs={"path": path, **(replay or {})},
        **options,
    )


def noise(space=VECTOR, actions=None, count=1):
    return vector(lambda: Noise(space, actions), count)


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()


@pytest.fixture
def saved(tmp_path, path):
    """A model and its buffer, saved after 24 steps. The store then took 6 more."""
    model = make(path).learn(24)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "replay")
    model.learn(6, reset_num_timesteps=False)
    model.replay_buffer.close()
    return tmp_path / "model", tmp_path / "replay.pkl"


@pytest.mark.parametrize(
    ("algorithm", "policy", "env", "replay"),
    [
        (SAC, "MultiInputPolicy", lambda: noise(Dict(a=VECTOR, b=Discrete(3)), count=2), {}),
        (TD3, "MlpPolicy", lambda: VecNormalize(noise(count=2)), {"n_steps": 3}),
        (
            DQN,
            "CnnPolicy",
            lambda: VecFrameStack(noise(Box(0, 255, (36, 36, 1), np.uint8), Discrete(3), 2), 4),
            {"n_steps": 2},
        ),
    ],
)
def test_algorithms_train_save_load_and_go_on(tmp_path, path, algorithm, policy, env, replay):
    model = make(path, algorithm, env(), policy, replay).learn(32)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "replay")
    resumed = algorithm.load(tmp_path / "model", env())
    resumed.load_replay_buffer(tmp_path / "replay")
    resumed.learn(16, reset_num_timesteps=False)
    resumed.replay_buffer.close()
    assert len(dr.open(path, "r")) == 48
    assert weights(resumed).isfinite().all()
    assert not torch.equal(weights(resumed), weights(model))


@pytest.mark.slow
def test_the_manuals_example_resumes_in_a_new_process(tmp_path):
    run(snippet("trainers.md", "save_replay_buffer"), tmp_path)
    first = dr.open(tmp_path / "pendulum-replay", "r")
    before = first.get(first.ids())["obs"]
    run(snippet("trainers.md", "load_replay_buffer"), tmp_path)
    second = dr.open(tmp_path / "pendulum-replay", "r")
    assert (len(before), len(second)) == (120, 140)
    np.testing.assert_array_equal(second.get(second.ids()[:120])["obs"], before)
    assert (tmp_path / "sac-replay.pkl").stat().st_size < 5000


def test_the_models_seed_repeats_a_run(path):
    first, second, other = (
        weights(make(path / str(number), seed=seed).learn(30))
        for number, seed in enumerate([1, 1, 2])
    )
    assert torch.equal(first, second)
    assert not torch.equal(first, other)


def test_loading_changes_no_file_and_takes_no_lock(saved, path):
    before = fingerprint(path)
    model = SAC.load(saved[0])
    model.predict(np.zeros(3, np.float32))
    assert model.replay_buffer.size() == 30
    model.load_replay_buffer(saved[1])
    assert model.replay_buffer.size() == 24
    model.replay_buffer.sample(4)
    assert fingerprint(path) == before
    dr.open(path).close()


def test_a_model_that_only_plays_creates_no_store(path):
    model = make(path)
    assert model.replay_buffer.size() == 0
    with pytest.raises(dr.NotEnoughData):
        model.replay_buffer.sample(1)
    assert not path.exists()


def test_writing_after_a_load_rewinds_and_keeps_what_it_leaves(saved, path):
    model = SAC.load(saved[0], noise())
    model.load_replay_buffer(saved[1])
    model.learn(2, reset_num_timesteps=False)
    assert model.replay_buffer.size() == model.replay_buffer.pos == 26
    assert len(dr.open(path, "r", checkpoint="before-rewind")) == 30


def test_without_the_pickle_training_goes_on_from_the_last_commit(saved):
    model = SAC.load(saved[0], noise()).learn(2, reset_num_timesteps=False)
    assert model.replay_buffer.size() == 32


def test_a_loaded_buffer_has_evicted_steps_back_and_repeats_its_draws(path):
    twins = Twins(VecFrameStack(noise(Box(0, 255, (16, 16, 1), np.uint8)), 4), path, 20).play(30)
    data, stock = pickle.dumps(twins.ours), pickle.dumps(twins.stock)
    expected = twins.ours.sample(5)
    twins.play(40)
    twins.ours, twins.stock = pickle.loads(pickle.dumps(pickle.loads(data))), pickle.loads(stock)
    assert rows(twins.ours.sample(5)) == rows(expected)
    twins.check(may_miss=3)
    twins.play(5).check(may_miss=3)


def test_on_a_bucket_the_pickle_holds_no_credential_and_the_models_are_used(moto_server):
    options = moto_server.options | {"key": "testing", "secret": "open-sesame"}
    url, ours = moto_server.new_url(), {"storage_options": options}
    twins = Twins(noise(), url, ours=ours).play(9)
    data = pickle.dumps(twins.ours)
    twins.ours.close()
    assert b"open-sesame" not in data
    twins.ours = Twins(noise(), url, ours=ours).ours
    twins.ours = pickle.loads(data)
    twins.play(3).check()
    twins.ours.close()


def test_a_moved_store_is_explained_and_can_be_pointed_at(saved, path, tmp_path):
    path.rename(tmp_path / "moved")
    with saved[1].open("rb") as file, pytest.raises(dr.UsageError, match=r"moved.*_kwargs"):
        SAC.load(saved[0], noise()).load_replay_buffer(file)
    assert not path.exists()
    model = SAC.load(saved[0], noise(), replay_buffer_kwargs={"path": tmp_path / "moved"})
    model.load_replay_buffer(saved[1])
    assert model.learn(1, reset_num_timesteps=False).replay_buffer.size() == 25


def test_a_model_pointed_at_a_copy_leaves_the_original_alone(saved, path, tmp_path):
    shutil.copytree(path, tmp_path / "copy")
    before = fingerprint(path)
    model = SAC.load(saved[0], noise(), replay_buffer_kwargs={"path": tmp_path / "copy"})
    model.load_replay_buffer(saved[1])
    model.learn(1, reset_num_timesteps=False).replay_buffer.close()
    assert fingerprint(path) == before


def test_another_store_at_the_saved_path_is_not_mistaken_for_it(saved, path):
    shutil.rmtree(path)
    other = make(path).learn(24)
    pickle.dumps(other.replay_buffer)
    with pytest.raises(dr.UsageError, match="checkpoint"):
        pickle.loads(saved[1].read_bytes())


def test_keep_saves_drops_only_the_oldest_saves(path):
    with dr.open(path, capacity=10_000) as store:
        store.checkpoint("mine")
    twins = Twins(noise(), path, ours={"keep_saves": 2})
    saves = [pickle.dumps(twins.play(1).ours) for _ in range(4)]
    assert [pickle.loads(save).size() for save in saves[2:]] == [3, 4]
    assert "mine" in dr.open(path, "r").checkpoints
    with pytest.raises(dr.UsageError, match="checkpoint"):
        pickle.loads(saves[1])


def test_two_models_never_write_one_store_in_turns(path):
    first, second = Twins(noise(), path).play(2), Twins(noise(), path).play(2)
    with pytest.raises(dr.LockedError, match="path of its own"):
        first.play(1)
    with pytest.raises(dr.UsageError, match="capacity"):
        Twins(noise(), path, 7).play(1)
    assert second.play(1).ours.size() == 5


def test_saving_an_idle_model_leaves_the_store_with_the_one_that_trains(path):
    training, idle = Twins(noise(), path).play(2), Twins(noise(), path)
    save = pickle.dumps(idle.ours)
    assert training.play(1).ours.size() == 3
    assert pickle.loads(save).size() == 2


def test_reset_empties_the_store_and_adding_goes_on(path):
    twins = Twins(VecFrameStack(noise(Box(0, 255, (16, 16, 1), np.uint8)), 4), path).play(9)
    twins.ours.reset()
    twins.stock.reset()
    twins.play(9).check()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"optimize_memory_usage": True}, "optimize_memory_usage"),
        ({"replay": {"n_sampled_goal": 4}}, "n_sampled_goal"),
        ({"replay": {"path": None}}, "path"),
        ({"replay": {"n_steps": 0}}, "n_steps"),
        ({"replay": {"frame_stack": 500}}, "frame_stack"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused_by_name(path, options, named):
    with pytest.raises(dr.UsageError, match=named):
        make(path, **options)


def test_unsupported_spaces_are_refused_by_name(path):
    with pytest.raises(dr.UsageError, match="obs/pair"):
        DiskReplayBuffer(9, Dict(pair=Tuple([VECTOR])), VECTOR, path=path)


def test_a_store_for_other_spaces_is_refused_and_left_alone(saved, path):
    before = fingerprint(path)
    with pytest.raises(dr.SchemaError, match=r"'obs'.*\(3,\).*\(4,\)"):
        make(path, env=noise(Box(0, 1, (4,)))).learn(1)
    with pytest.raises(dr.SchemaError, match="scaled_action"):
        make(path, env=noise(actions=Box(-2, 2, (2,)))).learn(1)
    assert fingerprint(path) == before


def test_a_prioritized_store_is_refused(saved, path):
    dr.open(path, sampler=dr.Prioritized()).close()
    with pytest.raises(dr.UsageError, match="importance weights"):
        make(path).learn(1)


def test_a_misshapen_step_is_refused_and_nothing_is_added(path):
    twins = Twins(noise(Box(0, 1, (2, 3))), path).play(2)
    obs = np.zeros((1, 3, 2))
    with pytest.raises(dr.SchemaError, match="'obs'"):
        twins.ours.add(obs, obs, np.zeros((1, 2)), np.zeros(1), np.zeros(1), [{}])
    twins.check()


@pytest.mark.parametrize(
    ("extra", "library"), [("sb3", "stable_baselines3"), ("torch", "torch"), ("torchrl", "torchrl")]
)
def test_a_missing_library_names_its_install_command(extra, library):
    code = f"""
import sys
sys.modules[{library!r}] = None
try:
    import diskreplay.integrations.{extra}
except Exception as error:
    print(error)
"""
    assert f"pip install 'diskreplay[{extra}]'" in python(code)


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
def test_n_step_returns_use_the_models_n_steps_unless_the_buffer_has_its_own(tmp_path):
    model = make(tmp_path / "a", gamma=0.5, n_steps=3).learn(15)
    assert set(model.replay_buffer.sample(200).discounts.ravel().tolist()) == {0.125, 0.25, 0.5}
    model = make(tmp_path / "b", n_steps=3, replay={"n_steps": 1}).learn(15)
    assert model.replay_buffer.sample(1).discounts is None


def test_n_step_returns_use_the_models_gamma(tmp_path):
    model = make(tmp_path / "a", gamma=0.9, replay={"n_steps": 3}).learn(15)
    discounts = model.replay_buffer.sample(200).discounts
    assert sorted(set(discounts.ravel().tolist())) == pytest.approx([0.729, 0.81, 0.9])
    model.replay_buffer.close()
    with pytest.warns(UserWarning, match=r"use gamma=0.99, and the model's is 0.9"):
        make(tmp_path / "b", gamma=0.9, replay={"n_steps": 3, "gamma": 0.99})
    with pytest.warns(UserWarning, match="the model's may differ"):
        DiskReplayBuffer(10, VECTOR, VECTOR, path=tmp_path / "c", n_steps=3)
