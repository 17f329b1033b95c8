"""The saves that each release's own code made load, draw as they did, and train on."""

import json
import os
import pickle
import pkgutil
import shutil
from pathlib import Path

import pytest

import diskreplay as dr
from tests.integrations.ray.isolation import cluster, isolated
from tests.integrations.saves import freeze
from tests.integrations.saves.test_credentials import leaks
from tests.support import need

RELEASES = ["1.0.0", "2.0.0"]


def unpack(release, folder, monkeypatch):
    """What the saves gave when they were made. They name their stores from the working folder."""
    shutil.unpack_archive(freeze.HERE / f"{release}.zip", folder / release)
    monkeypatch.chdir(folder / release)
    return json.loads(Path("expected.json").read_text())


@pytest.fixture(params=RELEASES)
def expected(request, tmp_path, monkeypatch):
    return unpack(request.param, tmp_path, monkeypatch)


def test_stable_baselines3(expected):
    algorithm, env = need("stable_baselines3").DQN, need("gymnasium").make("CartPole-v1")
    model = algorithm.load("sb3-model.zip", env, learning_starts=0)
    model.load_replay_buffer("sb3-replay.pkl")
    assert model.replay_buffer.size() == 24
    assert freeze.sb3_draw(model.replay_buffer) == expected["sb3"]
    os.mkdir("again")
    model.learn(4, reset_num_timesteps=False).save("again/model.zip")
    model.save_replay_buffer("again/replay.pkl")
    model.load_replay_buffer("again/replay.pkl")
    assert (model.replay_buffer.size(), model.replay_buffer.n_steps) == (28, 2)
    assert leaks("sb3-model.zip", "frozen-secret") and not leaks("again", "frozen-secret")


@pytest.mark.parametrize("form", ["dump", "state"])
def test_torchrl(expected, form):
    need("torchrl")
    from diskreplay.integrations.torchrl import DiskReplayBuffer

    replay = DiskReplayBuffer("torchrl")
    if form == "dump":
        replay.loads("torchrl-dump")
    else:
        replay.load_state_dict(need("torch").load("torchrl-state.pt", weights_only=False))
    assert len(replay) == replay.write_count == 24
    assert freeze.torchrl_draw(replay) == expected["torchrl"]
    replay.extend(freeze.torchrl_steps(24, 4))
    assert len(replay) == 28
    replay.close()


@pytest.mark.timeout(900)
@isolated
def test_rllib(tmp_path, monkeypatch):
    """The releases share a cluster, as starting it and importing RLlib take most of the time."""
    need("ray.rllib")
    with cluster():
        for release in RELEASES:
            expected = unpack(release, tmp_path, monkeypatch)
            check_dqn(expected["rllib"])
            check_curiosity(expected["curiosity"])


def restored(checkpoint):
    from ray.rllib.algorithms.algorithm import Algorithm

    return Algorithm.from_checkpoint(os.path.abspath(checkpoint))


def check_dqn(expected):
    dqn = restored("rllib-dqn")
    assert len(dqn.local_replay_buffer) == expected["steps"]
    drawn = freeze.rllib_draw(dqn.local_replay_buffer)
    assert drawn == [pytest.approx(row) for row in expected["drawn"]]
    dqn.train()
    dqn.save_to_path(os.path.abspath("again"))
    dqn.stop()
    assert len(dr.open("rllib", "r")) > expected["steps"]
    assert leaks("rllib-dqn", "frozen-secret") and not leaks("again", "frozen-secret")


def check_curiosity(memory):
    ppo = restored("rllib-ppo")
    assert freeze.curiosity_memory(ppo) == memory != []
    assert ppo.train()["learners"]["intrinsic_reward_mean"] > 0
    ppo.stop()


@pytest.mark.parametrize(
    "name",
    [
        "diskreplay.codecs.settings:H264",
        "diskreplay.codecs.settings:Jpeg",
        "diskreplay.connectors.hindsight:HindsightGoals",
        "diskreplay.connectors.normalizer:NormalizeObservations",
    ],
)
def test_the_other_options_that_a_save_may_hold_keep_their_names(name):
    module, _, kind = name.partition(":")
    public = "diskreplay.connectors" if "connectors" in module else "diskreplay"
    assert pickle.loads(f"c{module}\n{kind}\n.".encode()) is pkgutil.resolve_name(
        f"{public}:{kind}"
    )
