"""The d3rlpy adapter, against d3rlpy's own buffer and under its algorithms."""

import dataclasses
import inspect

import d3rlpy
import gymnasium
import h5py
import numpy as np
import pytest
from d3rlpy.dataset import Episode, InfiniteBuffer, ReplayBuffer, TrajectoryMiniBatch
from d3rlpy.dataset import TransitionMiniBatch as MiniBatch

import diskreplay as dr
from diskreplay.formats import import_dataset
from diskreplay.integrations.d3rlpy import DiskReplayBuffer
from tests.integrations.trainers.snippets import snippet
from tests.support import dataset, fingerprint, python

QUIET = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory()}


def assert_same(ours, theirs, close=()):
    for field in dataclasses.fields(theirs):
        got, expected = getattr(ours, field.name), getattr(theirs, field.name)
        if field.name != "transitions":
            assert type(got) is type(expected), field.name
            pairs = zip(got, expected, strict=True) if type(got) is list else [(got, expected)]
            for a, b in (map(np.asarray, pair) for pair in pairs):
                assert (a.dtype, a.shape) == (b.dtype, b.shape), field.name
                assert np.allclose(a, b, 1e-4, 1e-2) if field.name in close else (a == b).all()


def key_of(observation):
    return (observation[0] if type(observation) is list else observation).astype("f4").tobytes()


def assert_draws_as(ours, own, count=4000):
    """Returns how many of d3rlpy's own transitions were drawn."""
    places = [own.buffer[i] for i in range(own.transition_count)]
    places = {key_of(own.transition_picker(*place).observation): place for place in places}
    assert ours.transition_count == own.transition_count == len(places)
    batch = ours.sample_transition_batch(count)
    drawn = [places[key_of(each.observation)] for each in batch.transitions]
    expected = [own.transition_picker(*place) for place in drawn]
    assert_same(batch, MiniBatch.from_transitions(expected))
    for got, each in zip(batch.transitions[:200], expected, strict=False):
        assert_same(got, each)
    runs = ours.sample_trajectory_batch(200, 6)
    firsts = runs.observations[0] if type(runs.observations) is list else runs.observations
    slices = [own.trajectory_slicer(*places[key_of(row[-1])], 6) for row in firsts]
    assert_same(runs, TrajectoryMiniBatch.from_partial_trajectories(slices), ["returns_to_go"])
    return len({(id(episode), index) for episode, index in drawn})


def test_iql_trains_from_the_door_dataset_on_the_batches_of_its_own_buffer(tmp_path):
    folder, episodes = dataset("minari-door-human"), []
    import_dataset(folder, tmp_path / "door")
    with h5py.File(next(folder.rglob("main_data.hdf5"))) as file:
        for name in sorted(file, key=lambda name: int(name.split("_")[1])):
            group = file[name]
            rewards, is_terminal = group["rewards"][:].astype("f4"), bool(group["terminations"][-1])
            observations = group["observations"][:-1]
            episodes.append(
                Episode(observations, group["actions"][:], rewards[:, None], is_terminal)
            )
    own, before = ReplayBuffer(InfiniteBuffer(), episodes=episodes), fingerprint(tmp_path)
    ours = DiskReplayBuffer(tmp_path / "door", seed=0)
    assert_draws_as(ours, own)
    assert ours.dataset_info == own.dataset_info and ours.size() == own.size()
    assert_same(ours.episodes[-1], episodes[-1])

    d3rlpy.seed(0)
    scalers = [d3rlpy.preprocessing.StandardObservationScaler() for _ in range(2)]
    iql = d3rlpy.algos.IQLConfig(observation_scaler=scalers[0]).create()
    evaluators = {"gap": d3rlpy.metrics.ContinuousActionDiffEvaluator(ours.episodes[:3])}
    (_, first), *_, (_, last) = iql.fit(ours, 400, 50, evaluators=evaluators, **QUIET)
    scalers[1].fit_with_transition_picker(own.episodes, own.transition_picker)
    assert (scalers[0].mean == scalers[1].mean).all() and last["gap"] < 0.7 * first["gap"]
    assert fingerprint(tmp_path) == before


@pytest.mark.parametrize("has_parts", [False, True])
def test_appended_episodes_come_back_as_from_its_own_buffer(tmp_path, has_parts):
    rng, episodes = np.random.default_rng(0), []
    for length, is_terminal in [(5, True), (7, False), (1, True), (2, False)]:
        obs = rng.random((length, 3), "f4")
        obs = [obs, rng.integers(255, size=(length, 1, 4, 4), dtype="u1")] if has_parts else obs
        actions, rewards = rng.integers(4, size=(length, 1)), rng.random((length, 1), "f4")
        episodes.append(Episode(obs, actions, rewards, is_terminal))
    own, ours = ReplayBuffer(InfiniteBuffer(), episodes=episodes), DiskReplayBuffer(tmp_path)
    for episode in episodes:
        ours.append_episode(episode)
    ours.close()
    assert assert_draws_as(ours, own) == 13 and ours.dataset_info == own.dataset_info
    assert ours.sample_trajectory(4).length == 4


def test_fit_online_stores_what_its_own_buffer_holds_and_goes_on_later(tmp_path):
    env = gymnasium.make("CartPole-v1", max_episode_steps=20)
    own, ours = ReplayBuffer(InfiniteBuffer(), env=env), DiskReplayBuffer(tmp_path, env=env)

    def both(name):
        mine, theirs = getattr(ours, name), getattr(own, name)
        setattr(ours, name, lambda *arguments: (mine(*arguments), theirs(*arguments)))

    both("append"), both("clip_episode")
    dqn, explorer = d3rlpy.algos.DQNConfig().create(), d3rlpy.algos.ConstantEpsilonGreedy(1.0)
    dqn.fit_online(env, ours, explorer, n_steps=300, **QUIET)
    batch = ours.sample_transition_batch(5000)
    expected = own.sample_transition_batch(5000)
    rows = [
        {
            tuple(row)
            for row in np.hstack([getattr(each, f.name) for f in dataclasses.fields(each)[:-1]])
        }
        for each in (batch, expected)
    ]
    assert rows[0] == rows[1] and dqn.grad_step > 250 and len(ours.source) == 300
    ours.close()
    again = DiskReplayBuffer(tmp_path)
    dqn.fit_online(env, again, explorer, n_steps=50, **QUIET)
    assert len(again.source) == 350
    again.close()


def test_a_recorded_store_trains_other_algorithms_and_takes_more_steps(tmp_path):
    from diskreplay.integrations.gymnasium import collect

    collect("Pendulum-v1", tmp_path, 400, seed=0)
    with dr.open(tmp_path) as buf:
        replay = DiskReplayBuffer(dr.mix([buf, buf.view(last=50)]))
        d3rlpy.algos.CalQLConfig(batch_size=8).create().fit(replay, 2, 2, **QUIET)
        transformer = d3rlpy.algos.DecisionTransformerConfig(batch_size=4, context_size=5)
        transformer.create().fit(DiskReplayBuffer(buf), 2, 2, **QUIET)
        with pytest.raises(dr.UsageError, match="only reads"):
            replay.append(np.zeros(3), np.zeros(1), 0.0)
        sac = d3rlpy.algos.SACConfig(batch_size=8).create()
        sac.fit_online(gymnasium.make("Pendulum-v1"), DiskReplayBuffer(buf), n_steps=10, **QUIET)
        added = buf.episodes[2]
        assert added.size == 9 and (added["next_obs"][:-1] == added["obs"][1:]).all()


def test_the_manuals_example_runs_and_the_signature_is_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(snippet("trainers.md", "fit_online"), {})
    assert list(inspect.signature(DiskReplayBuffer).parameters) == ["source", "env", "options"]


@pytest.mark.parametrize("ending", ["del replay", ""])
def test_the_newest_step_is_stored_though_the_adapter_is_never_closed(tmp_path, ending):
    python(f"""
import numpy as np
from diskreplay.integrations.d3rlpy import DiskReplayBuffer

replay = DiskReplayBuffer({str(tmp_path / "store")!r})
for t in range(3):
    replay.append(np.float32([t]), t, 1.0)
{ending}
""")
    (episode,) = dr.open(tmp_path / "store", "r").episodes
    assert (episode["action"].tolist(), episode.ended) == ([0, 1, 2], "truncated")


def test_a_closed_adapter_goes_on_with_its_own_store_and_rewinds_only_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with dr.open("store") as buf:
        buf.checkpoint("start")
    replay = DiskReplayBuffer("store", checkpoint="start")
    for t in range(2):
        replay.append(np.float32([t]), t, 1.0)
        replay.close()
        monkeypatch.chdir(tmp_path.parent)
    assert [each.actions.item() for each in replay.episodes] == [0, 1]
