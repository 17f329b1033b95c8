"""Makes the archive of one release's saves, with that release's own code. None is made again.

    python -m tests.integrations.ray.isolation env PYTHONPATH=A_CLONE_OF_THE_RELEASE \
        python -P tests/integrations/saves/freeze.py

Each trainer saves, draws, and trains on, so that its save is not the store's newest commit.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import diskreplay as dr

HERE = Path(__file__).resolve().parent
# Releases 1.0 and 2.0 wrote these into their saves. A local store has no use for them.
OPTIONS = {"secret": "frozen-secret"}


def sb3_draw(replay):
    return [part.tolist() for part in replay.sample(5)]


def torchrl_draw(replay):
    batch = replay.sample(5)
    return [batch[key].tolist() for key in ("index", "observation", "priority_weight")]


def torchrl_steps(first, count):
    import torch
    from tensordict import TensorDict

    at = torch.arange(first, first + count, dtype=torch.float32)[:, None]
    steps = {"observation": at, "next": {"observation": at + 1}, "td_error": at + 1}
    return TensorDict(steps, [count])


def rllib_draw(replay):
    drawn = replay.sample(5, n_step=(1, 3))
    return [[*each.get_observations(0).tolist(), float(each.get_rewards(0))] for each in drawn]


def curiosity_memory(ppo):
    state = ppo.learner_group.get_state()["learner"]["diskreplay_curiosity"]
    return state["curiosity"]["memory"].tolist()


def save_sb3():
    from stable_baselines3 import DQN

    from diskreplay.integrations.sb3 import DiskReplayBuffer

    options = {"path": "sb3", "n_steps": 2, "storage_options": OPTIONS}
    buffer = {"replay_buffer_class": DiskReplayBuffer, "replay_buffer_kwargs": options}
    small = {"buffer_size": 100, "policy_kwargs": {"net_arch": []}}
    model = DQN("MlpPolicy", "CartPole-v1", seed=0, **buffer, **small).learn(24)
    model.save("sb3-model.zip")
    model.save_replay_buffer("sb3-replay.pkl")
    drawn = sb3_draw(model.replay_buffer)
    model.learn(8, reset_num_timesteps=False).replay_buffer.close()
    return drawn


def save_torchrl():
    import torch

    from diskreplay.integrations.torchrl import DiskReplayBuffer

    replay = DiskReplayBuffer("torchrl", capacity=100, sampler=dr.Prioritized(), seed=0)
    replay.extend(torchrl_steps(0, 24))
    replay.dumps("torchrl-dump")
    torch.save(replay.state_dict(), "torchrl-state.pt")
    drawn = torchrl_draw(replay)
    replay.extend(torchrl_steps(24, 8))
    replay.close()
    return drawn


def small(config):
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

    config.environment("CartPole-v1").env_runners(num_env_runners=0).debugging(seed=0)
    config.reporting(min_sample_timesteps_per_iteration=60, min_time_s_per_iteration=0)
    return config.rl_module(
        model_config=DefaultModelConfig(fcnet_hiddens=[4], head_fcnet_hiddens=[4])
    )


def save_rllib():
    from ray.rllib.algorithms.dqn import DQNConfig

    from diskreplay.connectors import CountCuriosity, NormalizeObservations
    from diskreplay.integrations.rllib import on_disk

    config = small(DQNConfig()).training(num_steps_sampled_before_learning_starts=50)
    connectors = [CountCuriosity(), NormalizeObservations()]
    dqn = on_disk(config, "rllib", connectors=connectors, storage_options=OPTIONS).build_algo()
    dqn.train()
    dqn.save_to_path(os.path.abspath("rllib-dqn"))
    saved = {"steps": len(dqn.local_replay_buffer), "drawn": rllib_draw(dqn.local_replay_buffer)}
    dqn.train()
    dqn.stop()
    return saved


def save_curiosity():
    from ray.rllib.algorithms.ppo import PPOConfig

    from diskreplay.integrations.rllib import with_curiosity

    config = small(PPOConfig())
    config.training(train_batch_size_per_learner=60, minibatch_size=30, num_epochs=1)
    ppo = with_curiosity(config).build_algo()
    ppo.train()
    ppo.save_to_path(os.path.abspath("rllib-ppo"))
    memory = curiosity_memory(ppo)
    ppo.stop()
    return memory


def make_paths_relative(folder):
    """The folder's name gives way to "./././" of the same length, which keeps pickles valid."""
    old = os.fsencode(folder)
    for file in folder.rglob("*"):
        if file.suffix in (".pkl", ".json", ".pt") and old in (content := file.read_bytes()):
            file.write_bytes(content.replace(old, b"." + (b"/." * len(old))[: len(old) - 1]))


def freeze(folder, archive):
    sys.path.insert(0, str(HERE.parents[2]))  # For `tests`. The release is already imported.
    from tests.integrations.ray.isolation import cluster

    with contextlib.chdir(folder), cluster():
        expected = {"sb3": save_sb3(), "torchrl": save_torchrl(), "rllib": save_rllib()}
        expected["curiosity"] = save_curiosity()
    make_paths_relative(folder)
    (folder / "expected.json").write_text(json.dumps(expected))
    shutil.copytree(folder, folder / "kept", ignore=shutil.ignore_patterns("reserve", "lock"))
    shutil.make_archive(archive.with_suffix(""), "zip", folder / "kept")


if __name__ == "__main__":
    archive = HERE / f"{dr.__version__}.zip"
    assert not archive.exists(), "a release's saves are frozen"
    with tempfile.TemporaryDirectory() as made:
        freeze(Path(made), archive)
