"""The TorchRL replay buffer, against TorchRL's own and under its trainer."""

import pickle

import numpy as np
import pytest

import diskreplay as dr
from tests.support import episode, need

need("torchrl")

import torch  # noqa: E402
from tensordict import NonTensorStack, TensorDict  # noqa: E402
from torchrl.collectors import Collector  # noqa: E402
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer  # noqa: E402
from torchrl.envs import GymEnv, RewardScaling, SerialEnv, StepCounter, TransformedEnv  # noqa: E402

from diskreplay.integrations.torchrl import DiskReplayBuffer  # noqa: E402
from tests.integrations.trainers.snippets import run, run_here, snippet  # noqa: E402

EXACT = dr.Prioritized(alpha=1, beta=1, eps=0)


def cartpole(count=None):
    env = SerialEnv(count, lambda: GymEnv("CartPole-v1")) if count else GymEnv("CartPole-v1")
    env = TransformedEnv(env, StepCounter(max_steps=15))
    env.set_seed(0)
    torch.manual_seed(0)
    return env


def steps(start, count, **others):
    values = torch.arange(start, start + count)
    return TensorDict({"x": values, "next": {"x": values + 1}, **others}, [count])


def assert_same(got, expected):
    got, expected = got.exclude("index"), expected.exclude("index")
    assert got.shape == expected.shape
    assert set(got.keys(True, True)) == set(expected.keys(True, True))
    for key, values in expected.items(True, True):
        torch.testing.assert_close(got[key], values, rtol=0, atol=0)


def test_returns_what_the_stock_buffer_does(path):
    data = cartpole().rollout(70, break_when_any_done=False)
    data["serial"] = torch.arange(70)
    ours = DiskReplayBuffer(path, capacity=50, seed=0)
    stock = TensorDictReplayBuffer(storage=LazyTensorStorage(50))
    for buffer in (ours, stock):
        buffer.extend(data[:40].clone())
        buffer.add(data[40].clone())
        buffer.extend(data[41:].clone())
    assert (len(ours), ours.write_count) == (len(stock), stock.write_count) == (50, 70)
    got = ours.sample(1000)
    assert set(got["serial"].tolist()) == set(range(20, 70))
    assert set(got.keys(True, True)) == set(stock.sample(1).keys(True, True))
    assert_same(got, stock[got["serial"] % 50])
    assert_same(ours[got["index"]], got)
    assert_same(ours[:], data[20:])
    assert_same(ours[-1], data[-1])
    assert "next_obs/observation" in ours.store.schema
    with pytest.raises(IndexError):
        ours[0]


@pytest.mark.parametrize("time", [1, 2, 20])
def test_each_environment_keeps_its_episodes_whole(path, time):
    data = cartpole(3).rollout(40, break_when_any_done=False)
    replay = DiskReplayBuffer(path, sequence_length=4, seed=0)
    write = (lambda part: replay.add(part[:, 0])[:, None]) if time == 1 else replay.extend
    ids = torch.cat([write(part) for part in data.split(time, dim=1)], dim=1)
    assert_same(replay[ids], data)
    assert len(replay.store.episodes) == 3 + data["next", "done"][:, :-1].sum()
    got = replay.sample(30)
    assert got.shape == (30, 4)
    assert (got["step_count"].diff(dim=1) == 1).all()
    assert torch.equal(got["observation"][:, 1:], got["next", "observation"][:, :-1])


def test_keys_that_collide_with_a_stores_names_come_back_as_they_were(path):
    odd = {"obs": torch.rand(3, 2), "reward": torch.rand(3), "done": torch.rand(3, 2) > 0.5}
    data = steps(0, 3, **odd, agents={"terminated": torch.ones(3, 2, 1, dtype=torch.bool)})
    data["next", "reward"] = torch.rand(3, 1, dtype=torch.float64)
    data["next", "terminated"] = torch.rand(3, 2) > 0.5
    data["task"] = NonTensorStack("a", "bb", "")
    replay = DiskReplayBuffer(path)
    got = replay[replay.extend(data.clone())]
    assert got["task"] == ["a", "bb", ""]
    assert_same(got.exclude("task"), data.exclude("task"))


def test_draws_and_weights_follow_priorities(path):
    replay = DiskReplayBuffer(path, sampler=EXACT, seed=0)
    replay.extend(steps(0, 3, td_error=torch.tensor([[1.0], [0.0], [3.0]])))
    got = replay.sample(4000)
    assert (got["x"] == 2).float().mean() == pytest.approx(0.75, abs=0.03)
    torch.testing.assert_close(got["priority_weight"], torch.where(got["x"] == 2, 1 / 3, 1.0))
    got["td_error"] = torch.stack([got["x"] * 0.0, 2.0 - got["x"]], dim=1)
    replay.update_tensordict_priority(got)
    assert replay.store.priorities(replay.store.ids()).tolist() == [2, 0, 0]


def test_a_late_priority_never_lands_on_a_newer_step(path):
    replay = DiskReplayBuffer(path, capacity=2, sampler=EXACT)
    old = replay.extend(steps(0, 2))
    new = replay.extend(steps(2, 2))
    replay.update_priority(old, 9.0)
    assert replay.store.priorities(new).tolist() == [1, 1]


@pytest.mark.parametrize("form", ["state_dict", "dumps"])
def test_loading_a_save_rewinds_steps_priorities_and_draws(tmp_path, path, form):
    options = {"capacity": 8, "sampler": EXACT, "storage_options": {"secret": "open-sesame"}}
    replay = DiskReplayBuffer(path, batch_size=16, **options)
    replay.extend(steps(0, 8, td_error=torch.arange(8.0)))
    saved = replay.state_dict() if form == "state_dict" else replay.dumps(tmp_path / "save")
    assert b"open-sesame" not in pickle.dumps(saved)
    expected = replay.sample()
    replay.extend(steps(8, 8))
    replay.close()

    def load(replay):
        replay.load_state_dict(saved) if saved else replay.loads(tmp_path / "save")
        return replay

    path.rename(tmp_path / "moved")
    with pytest.raises(dr.UsageError, match="moved, give its new path"):
        load(DiskReplayBuffer(path, **options))
    replay = load(DiskReplayBuffer(tmp_path / "moved", **options))
    assert_same(replay.sample(), expected)
    replay.extend(steps(8, 1))
    assert (replay["x"].tolist(), replay.write_count) == (list(range(1, 9)), 9)


def test_a_collector_fills_it_and_transforms_and_prefetch_apply(path):
    scaling = RewardScaling(loc=0, scale=3, in_keys=[("next", "reward")])
    replay = DiskReplayBuffer(path, batch_size=5, prefetch=2, transform=scaling)
    collector = Collector(cartpole(2), frames_per_batch=20, total_frames=40, replay_buffer=replay)
    list(collector)
    assert len(replay) == 40
    for _ in range(4):
        assert replay.sample()["next", "reward"].tolist() == [[3.0]] * 5
    replay.synchronize()
    replay.empty()
    assert (len(replay), replay.write_count) == (0, 0)
    replay.close()


def test_any_store_reads_in_torchrls_layout(path):
    with dr.open(path) as buf:
        buf.extend(episode(0, 3, "truncated"))
    got = DiskReplayBuffer(path, mode="r")[:]
    assert got["observation"][:, 0].tolist() == [0, 1, 2]
    assert got["next", "observation"][:, 0].tolist() == [1, 2, 3]
    assert got["next", "reward"].tolist() == [[0], [1], [2]]
    assert got["next", "done"].tolist() == [[False], [False], [True]]


@pytest.mark.slow
def test_the_manuals_trainer_resumes_in_a_new_process(tmp_path):
    code = snippet("trainers.md", "DQNTrainer")
    assert run_here(code, tmp_path)["trainer"].collected_frames == 100
    assert run(code + "print(trainer.collected_frames)", tmp_path) == "200"
    store = dr.open(tmp_path / "cartpole", "r")
    assert len(store) == 200
    assert len(np.unique(store.priorities(store.ids()))) > 20


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda r, p: DiskReplayBuffer(p, storage=LazyTensorStorage(1)), "storage"),
        (lambda r, p: DiskReplayBuffer(p, sampler=r.sampler), "sampler"),
        (lambda r, p: r.share(), "shared"),
        (lambda r, p: r.__setitem__(0, steps(0, 1)[0]), "assigned"),
        (lambda r, p: r.extend([1, 2]), "list"),
        (lambda r, p: r.extend(steps(0, 8).reshape(2, 2, 2)), r"\[2, 2, 2\]"),
        (lambda r, p: r.extend(steps(0, 2, y=torch.ones(2))), "y"),
        (lambda r, p: r.extend(steps(0, 2, y=torch.ones(2, dtype=torch.bfloat16))), "bfloat16"),
        (lambda r, p: r.extend(steps(0, 2, td_error=torch.tensor([1, torch.nan]))), "nan"),
        (lambda r, p: r.update_priority([0, 1], [1, 2, 3]), "shape"),
    ],
)
def test_refusals_name_their_cause_and_change_nothing(tmp_path, path, call, named):
    replay = DiskReplayBuffer(path, sampler=EXACT)
    replay.extend(steps(0, 2))
    with pytest.raises(dr.UsageError, match=named):
        call(replay, tmp_path / "other")
    assert (replay["x"].tolist(), replay.write_count) == ([0, 1], 2)
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize("key", ["episode", ("collector", "traj_ids"), "take"])
@pytest.mark.parametrize("size", [10, 4, 1])
@pytest.mark.parametrize("envs", [1, 5])
def test_no_sequence_crosses_from_one_trajectory_to_the_next(path, key, size, envs):
    labels = torch.tensor([3, 3, 0, 1, 1, 1, 2, 2, 2, 3])
    data = steps(0, 10).set(key, labels).expand(envs, 10)
    options = {"sequence_length": 3, **({"traj_key": key} if key == "take" else {})}
    for parts in (data[:, :4], data[:, 4:]):  # It is reopened in the middle of a trajectory.
        replay = DiskReplayBuffer(path, **options)
        for part in parts.split(size, dim=1):
            replay.extend(part)
        replay.close()
    replay = DiskReplayBuffer(path, **options)
    assert set(map(tuple, replay.sample(100)["x"].tolist())) == {(3, 4, 5), (6, 7, 8)}
    assert len(replay.store.episodes) == 5 * envs
    replay.close()


def test_a_traj_key_that_the_steps_lack_is_refused(path):
    replay = DiskReplayBuffer(path, traj_key="take")
    with pytest.raises(dr.UsageError, match="no key 'take'"):
        replay.extend(steps(0, 3))
    replay.close()


@pytest.mark.parametrize(
    ("options", "count"), [({}, 27), ({"prefetch": 2}, 27), ({"sequence_length": 3}, 25)]
)
def test_a_loop_under_epochs_makes_one_pass(path, options, count):
    replay = DiskReplayBuffer(path, sampler=dr.Epochs(), batch_size=8, **options)
    replay.extend(steps(0, 27))
    replay.sample()
    passes = [[batch["x"].reshape(len(batch), -1)[:, 0] for batch in replay] for _ in range(2)]
    for batches in passes:
        assert list(map(len, batches)) == [8, 8, 8, count - 24]
        assert sorted(torch.cat(batches).tolist()) == list(range(count))
    assert passes[0][0].tolist() != passes[1][0].tolist()
    replay.close()
