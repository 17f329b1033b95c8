"""RLlib's own trainers on the buffer and the connector."""

import numpy as np
import pytest

import diskreplay as dr
from tests.integrations.ray.isolation import cluster, isolated
from tests.integrations.trainers.snippets import run, run_here, snippet
from tests.support import need

need("ray")

pytestmark = pytest.mark.timeout(900)


@isolated
def test_the_manuals_dqn_resumes_in_a_new_process_and_sac_and_a_recurrent_dqn_train(tmp_path):
    """They share a cluster, since starting one and importing RLlib take most of the time."""
    with cluster() as address:
        check_the_manual(tmp_path, address)
        check_sac_and_a_recurrent_dqn(tmp_path)


def check_the_manual(tmp_path, address):
    marks = "DQNConfig()", "from_checkpoint", "PPOConfig()"
    train, resume, curious = (snippet("trainers.md", mark) for mark in marks)
    run_here(train, tmp_path)
    with dr.open(tmp_path / "runs" / "cartpole") as store:
        saved = store.get(store.ids())
        assert len(set(store.priorities(saved.ids))) > 50
        store.clear()  # The resumed run must go back to the checkpoint.
    check = """
state = ppo.learner_group.get_state()["learner"]["diskreplay_curiosity"]["curiosity"]
again = type(ppo).from_checkpoint(ppo.save_to_path(os.path.abspath("ppo")))
kept = again.learner_group.get_state()["learner"]["diskreplay_curiosity"]["curiosity"]
assert len(state["memory"]) > 5 and (kept["memory"] == state["memory"]).all()
assert result["learners"]["intrinsic_reward_mean"] > 0
"""
    # The suite does not let RLlib start Ray by itself.
    run(f"import ray; ray.init({address!r})\n{resume}{curious}{check}", tmp_path)
    with dr.open(tmp_path / "runs" / "cartpole", "r") as store:
        assert len(store) >= saved.size + 200
        np.testing.assert_array_equal(store.get(saved.ids)["obs"], saved["obs"])
        assert len(store.episodes) < len(store) / 8


def check_sac_and_a_recurrent_dqn(tmp_path):
    from ray.rllib.algorithms.dqn import DQNConfig
    from ray.rllib.algorithms.sac import SACConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

    from diskreplay.integrations.rllib import on_disk

    recurrent = DQNConfig().environment("CartPole-v1")
    recurrent.training(replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": 80})
    recurrent.rl_module(model_config=DefaultModelConfig(use_lstm=True, max_seq_len=4))
    for name, config in {"sac": SACConfig().environment("Pendulum-v1"), "lstm": recurrent}.items():
        config.training(num_steps_sampled_before_learning_starts=80, train_batch_size_per_learner=8)
        config.reporting(min_sample_timesteps_per_iteration=100, min_time_s_per_iteration=0)
        algorithm = on_disk(config, tmp_path / name).build_algo()
        result = algorithm.train()
        algorithm.stop()
        assert np.isfinite(result["learners"]["default_policy"]["total_loss"])
        with dr.open(tmp_path / name) as store:
            assert store.stats()["added"] >= 100 and store.stats()["sampled"] > 0
            assert result["replay_buffer"]["num_env_steps_stored"] == len(store)
            assert any(field.startswith("state_out") for field in store.schema) == (name == "lstm")
