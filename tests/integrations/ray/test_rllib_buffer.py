"""The RLlib buffer and connector as plain objects, beside the stock buffers. Ray never starts."""

# ruff: noqa: E402

import pickle
import shutil

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.connectors import CountCuriosity, EuclideanCuriosity
from tests.multi.stores import assert_drawn_in_proportion
from tests.support import fingerprint, need

need("ray.rllib")

from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer, PrioritizedEpisodeReplayBuffer

from diskreplay.integrations.rllib import (
    Curiosity,
    DiskEpisodeReplayBuffer,
    on_disk,
    with_curiosity,
)


def fragments(start, sizes, ending=None, numpy=True):
    """One episode in pieces, as an env runner cuts it. Its values count up from `start`."""
    piece, pieces = SingleAgentEpisode(), []
    piece.add_env_reset({"x": np.float32([start])})
    for size in sizes:
        for value in range(start, start + size):
            is_last = size == sizes[-1] and len(pieces) == len(sizes) - 1
            is_last &= value == start + size - 1
            piece.add_env_step(
                {"x": np.float32([value + 1])},
                value,
                float(value),
                terminated=is_last and ending == "terminated",
                truncated=is_last and ending == "truncated",
                extra_model_outputs={"state_out": {"h": np.float32([-value])}},
            )
        start += size
        pieces.append(piece)
        piece = None if piece.is_done else piece.cut(len_lookback_buffer=1)
    return [piece.to_numpy() if numpy else piece for piece in pieces]


def feed(buffer, numpy=True):
    a = fragments(0, [2, 3], "terminated", numpy)
    b = fragments(100, [3, 1], "truncated", numpy)
    c = fragments(200, [2, 2], None, numpy)
    for arrival in ([a[0], b[0]], a[1], [c[0], b[1]], [c[1]]):
        buffer.add(arrival)
    return buffer


def described(episodes):
    return {
        (
            tuple(each.get_observations(at)["x"][0] for at in range(len(each) + 1)),
            tuple(map(int, each.get_actions())),
            tuple(map(float, each.get_rewards())),
            (bool(each.is_terminated), bool(each.is_truncated), each.t_started),
        )
        for each in episodes
    }


def outputs(episodes, name):
    return [each.get_extra_model_outputs(name, 0) for each in episodes]


@pytest.mark.parametrize(("n_step", "numpy"), [(1, True), (3, True), (3, False)])
def test_transitions_are_those_of_the_stock_buffer(path, n_step, numpy):
    ours = feed(DiskEpisodeReplayBuffer(path=path, seed=0), numpy)
    stock = feed(EpisodeReplayBuffer(), numpy)
    stock.rng = np.random.default_rng(0)
    asked = {"n_step": n_step, "gamma": 0.5, "batch_length_T": 0, "lookback": 0}
    drawn = [each.sample(300, sample_episodes=True, **asked) for each in (ours, stock)]
    found, expected = (sorted(described(each)) for each in drawn)
    assert len(found) == 13
    for (*values, (*flags, t)), (*stock_values, (*stock_flags, stock_t)) in zip(
        found, expected, strict=True
    ):
        assert (values, t) == (stock_values, stock_t)
        first, last = values[0]
        assert flags == [last == 5, last == 104]
        # The stock buffer drops the flags of a transition that its episode's end cuts short.
        assert flags == stock_flags or last - first < n_step
    for count in ("get_num_timesteps", "get_num_episodes", "get_sampled_timesteps"):
        assert getattr(ours, count)() == getattr(stock, count)()
    assert set(ours.store.episodes.table()["stream"]) == {0, 1}


def test_n_step_is_how_many_steps_each_transition_really_spans(path):
    drawn = feed(DiskEpisodeReplayBuffer(path=path, seed=0)).sample(300, n_step=(2, 5))
    spans = [each.get_observations(1)["x"][0] - each.get_observations(0)["x"][0] for each in drawn]
    assert outputs(drawn, "n_step") == spans and set(spans) == {1, 2, 3, 4}


def test_priorities_and_weights_are_those_of_the_stock_buffer(path):
    ours = feed(DiskEpisodeReplayBuffer(path=path, alpha=0.5, seed=0))
    stock = feed(PrioritizedEpisodeReplayBuffer(alpha=0.5))
    stock.rng, weights = np.random.default_rng(0), []
    for buffer in (ours, stock):
        actions = np.array([each.get_actions(0) for each in buffer.sample(300, beta=0.7)])
        buffer.update_priorities(actions % 100 + 1.0)
        drawn = buffer.sample(1500, beta=0.7)
        actions = [int(each.get_actions(0)) for each in drawn]
        assert_drawn_in_proportion(actions, {value: (value % 100 + 1) ** 0.5 for value in actions})
        weights.append(dict(zip(actions, outputs(drawn, "weights"), strict=True)))
    assert weights[0] == pytest.approx(weights[1])
    with pytest.raises(dr.UsageError, match="3 priorities for a draw of 1500"):
        ours.update_priorities([1, 2, 3])


@pytest.mark.parametrize("burn_in", [0, 2])
def test_sequences_are_those_of_the_stock_buffer(path, burn_in):
    asked = {"n_step": 1, "batch_length_T": 3, "lookback": 1, "min_batch_length_T": burn_in}
    ours, stock = feed(DiskEpisodeReplayBuffer(path=path, seed=0)), feed(EpisodeReplayBuffer())
    stock.rng = np.random.default_rng(0)
    drawn = ours.sample(900, **asked)
    assert described(drawn) == described(stock.sample(900, sample_episodes=True, **asked))
    for each in (each for each in drawn if each.t_started):
        state = each.get_extra_model_outputs("state_out", -1, neg_index_as_lookback=True)
        assert state["h"] == 1 - each.get_actions(0)


def test_a_fragment_that_skips_steps_does_not_continue_its_episode(path):
    buffer = DiskEpisodeReplayBuffer(path=path)
    buffer.add(fragments(0, [2, 2, 3])[::2])
    assert buffer.store.episodes.table()["length"].tolist() == [2, 3]


def test_a_state_is_small_and_brings_back_the_same_draws(path):
    def make():
        options = {"connectors": [CountCuriosity()], "storage_options": {"secret": "hunter22"}}
        return DiskEpisodeReplayBuffer(path=path, alpha=1, seed=0, **options)

    def draw(buffer):
        return [(each.id_, each.get_rewards(0)) for each in buffer.sample(20, n_step=(1, 3))]

    first = feed(make())
    saved = pickle.dumps(first.get_state())
    expected = draw(first)
    first.add(fragments(0, [9], "terminated"))
    first.close()
    assert len(saved) < 1000 and b"hunter22" not in saved
    second, untouched = make(), fingerprint(path)
    second.set_state(pickle.loads(saved))
    assert draw(second) == expected and len(second) == 13
    assert fingerprint(path) == untouched
    second.add(fragments(300, [2]))
    assert len(second) == 15


def test_curiosity_learns_from_arrivals_and_rewards_draws(path):
    buffer = DiskEpisodeReplayBuffer(path=path, connectors=[CountCuriosity()], seed=0)
    buffer.add([*fragments(0, [1], "terminated") * 3, *fragments(5, [1])])
    rewards = {int(each.get_actions(0)): each.get_rewards(0) for each in buffer.sample(50)}
    assert rewards == {0: 0.5, 5: 6.0}


def test_a_state_whose_store_has_moved_says_how_to_point_at_it(tmp_path):
    buffer = feed(DiskEpisodeReplayBuffer(path=tmp_path / "old"))
    state = buffer.get_state()
    buffer.close()
    shutil.move(tmp_path / "old", tmp_path / "new")
    buffer.set_state(state)
    with pytest.raises(dr.UsageError, match=r"on_disk\(config, NEW_PATH\)"):
        buffer.add(fragments(0, [1]))
    assert not (tmp_path / "old").exists()
    moved = DiskEpisodeReplayBuffer(path=tmp_path / "new")
    moved.set_state(state)
    assert len(moved) == 13


def test_only_the_newest_saves_are_kept_when_asked(path):
    buffer = feed(DiskEpisodeReplayBuffer(path=path, keep_saves=2))
    states = [buffer.get_state() for _ in range(3)]
    assert list(buffer.store.checkpoints) == [state["checkpoint"] for state in states[1:]]
    buffer.set_state(states[0])
    with pytest.raises(dr.UsageError, match="keep_saves"):
        len(buffer)


def test_a_buffer_that_is_never_added_to_makes_no_store(path):
    buffer = DiskEpisodeReplayBuffer(path=path)
    with pytest.raises(dr.NotEnoughData):
        buffer.sample(1)
    assert len(buffer) == 0 and not path.exists()


def test_what_cannot_be_honoured_is_refused_by_name(path):
    buffer = feed(DiskEpisodeReplayBuffer(path=path, alpha=1))
    agents = DQNConfig().multi_agent(policies={"a", "b"})
    reservoir = DQNConfig().training(replay_buffer_config={"type": "ReservoirReplayBuffer"})
    refusals = {
        "storage_unit": lambda: on_disk(DQNConfig(), path, storage_unit="episodes"),
        "PPO": lambda: on_disk(PPOConfig(), path),
        "multi_agent": lambda: on_disk(agents, path),
        "ReservoirReplayBuffer": lambda: on_disk(reservoir, path),
        "needs a path": DiskEpisodeReplayBuffer,
        "MultiAgentEpisode": lambda: buffer.add(MultiAgentEpisode()),
        "include_infos": lambda: buffer.sample(1, include_infos=True),
        "sample_episodes": lambda: buffer.sample(1, sample_episodes=False),
        "alpha": lambda: buffer.sample(1, batch_length_T=4),
        "n_step": lambda: buffer.sample(1, n_step=(3, 3)),
        "not saved by": lambda: buffer.set_state(EpisodeReplayBuffer().get_state()),
        "connectors=": lambda: with_curiosity(DQNConfig()),
        "replayed": lambda: Curiosity()(batch={}, episodes=buffer.sample(1)),
        "curiosity must": lambda: Curiosity(curiosity=CountCuriosity),
    }
    for name, call in refusals.items():
        with pytest.raises(dr.UsageError, match=name):
            call()


@pytest.mark.parametrize("numpy", [True, False])
def test_the_connector_rewards_distance_and_never_turns_itself_off(numpy):
    connector = Curiosity(curiosity=EuclideanCuriosity(coeff=2))

    def rewards(pieces, through=connector):
        for piece in pieces:
            through(rl_module=None, batch={}, episodes=[piece])
        return np.concatenate([piece.get_rewards() for piece in pieces]).tolist()

    assert rewards(fragments(0, [1, 1], "terminated", numpy)) == [0, 1]
    # Of 3, 4 and 5, which come in two fragments, only 5 is remembered.
    assert rewards(fragments(3, [2, 1], "truncated", numpy)) == [3 + 6, 4 + 8, 5 + 10]
    for _ in range(15):
        assert rewards(fragments(3, [2], None, numpy)) == [3 + 4, 4 + 2]
    restored = Curiosity(**connector.get_ctor_args_and_kwargs()[1])
    restored.set_state(connector.get_state())
    assert rewards(fragments(3, [2], None, numpy), restored) == [3 + 4, 4 + 2]
