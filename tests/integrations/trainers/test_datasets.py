"""The PyTorch datasets, through a real `DataLoader`."""

import numpy as np
import pytest
import zarr

import diskreplay as dr
from diskreplay.formats import import_dataset
from tests.support import cli, episode, need
from tests.support import dataset as real_data

torch = need("torch")

from torch.utils.data import (  # noqa: E402
    ChainDataset,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
)

from diskreplay.integrations.torch import IterableReplayDataset, ReplayDataset  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes|leaves out)")

EPISODES = [range(10), range(100, 103), range(200, 220)]
VALUES = [value for each in EPISODES for value in each]


@pytest.fixture
def buf(path):
    """A writer that has not flushed. Its first and last episodes arrived interleaved."""
    with dr.open(path, seed=0, flush_every=None) as buf:
        buf.extend(episode(0, 4, "open"), stream="a")
        buf.extend(episode(200, 7, "open"), stream="b")
        buf.extend(episode(4, 6), stream="a")
        buf.extend(episode(100, 3), stream="a")
        buf.extend(episode(207, 13, "open"), stream="b")
        yield buf


def actions(loader):
    return [row for batch in loader for row in batch["action"].tolist()]


@pytest.mark.slow
def test_an_epoch_has_each_step_once_even_with_workers(buf):
    loader = DataLoader(ReplayDataset(buf), batch_size=8, shuffle=True, num_workers=2)
    batches = list(loader)
    assert sorted(actions(batches)) == VALUES
    for batch in batches:
        assert isinstance(batch, dr.Batch)
        assert torch.equal(batch["next_obs"][:, 0], batch["action"] + 1.0)
        assert buf.get(batch.ids)["action"].tolist() == batch["action"].tolist()


def test_a_batch_is_one_read(buf, monkeypatch):
    dataset, sizes, get = ReplayDataset(buf), [], buf.get
    monkeypatch.setattr(buf, "get", lambda ids: sizes.append(len(ids)) or get(ids))
    list(DataLoader(Subset(dataset, range(30)), batch_size=16))
    assert sizes == [16, 14]


def test_distributed_ranks_share_out_an_epoch(buf):
    dataset = ReplayDataset(buf)
    shares = [DataLoader(dataset, 4, sampler=DistributedSampler(dataset, 3, r)) for r in range(3)]
    assert sorted(value for share in shares for value in actions(share)) == VALUES


def test_action_chunks_repeat_an_episodes_edge_and_say_so(buf):
    (batch,) = DataLoader(ReplayDataset(buf, offsets={"action": range(4)}), batch_size=99)
    got = zip(batch["action"].tolist(), batch.valid["action"].tolist(), strict=True)
    assert sorted(got) == [
        ([min(v + k, each[-1]) for k in range(4)], [v + k in each for k in range(4)])
        for each in EPISODES
        for v in each
    ]


@pytest.mark.parametrize("pad", [False, True])
def test_sequences_stay_inside_episodes_and_clear_of_deleted_steps(buf, pad):
    ids = buf.ids()
    buf.delete(ids[buf.get(ids)["action"] == 210])
    (batch,) = DataLoader(ReplayDataset(buf, length=5, pad=pad), batch_size=99)
    assert sorted(batch["action"].tolist()) == [
        [v + k if v + k in each else 0 for k in range(5)]
        for each in EPISODES
        for v in each
        if (pad or v + 4 in each) and not v <= 210 <= v + 4
    ]
    assert torch.equal(batch.mask, batch["obs"].any(-1) | (batch.ids == 0))
    assert torch.equal(batch.mask, batch.episode_ids >= 0)
    assert buf.get(batch.ids[batch.mask])["action"].tolist() == batch["action"][batch.mask].tolist()


def test_steps_whose_stack_lost_a_frame_are_left_out(path):
    with dr.open(path, capacity=10) as buf:
        buf.extend(episode(0, 15))
    assert actions(DataLoader(ReplayDataset(path, stack=3), 4)) == list(range(7, 15))


def test_items_collate_one_by_one_as_they_do_together(path):
    with dr.open(path, schema={"tokens": dr.Field((None,), "int64")}) as buf:
        for size in (1, 3, 2):
            buf.add(tokens=np.arange(size) + 1, text="x" * size, obs={"pair": (size, -size)})
    dataset = ReplayDataset(path)
    singly = ConcatDataset([Subset(dataset, [row]) for row in range(3)])
    for source in (dataset, singly):
        (batch,) = DataLoader(source, batch_size=3)
        assert batch["tokens"].tolist() == [[1, 0, 0], [1, 2, 3], [1, 2, 0]]
        assert batch.lengths["tokens"].tolist() == [1, 3, 2]
        assert batch["text"].tolist() == ["x", "xxx", "xx"]
        assert batch["obs"]["pair"][1].tolist() == [-1, -3, -2]
    (texts,) = DataLoader(dataset, 3, collate_fn=lambda items: [item["text"] for item in items])
    assert texts == ["x", "xxx", "xx"]
    assert [item["text"] for item in DataLoader(dataset, batch_size=None)] == texts


def test_a_step_that_has_gone_is_explained(buf):
    dataset = ReplayDataset(buf)
    buf.delete(dataset.ids[:1])
    with pytest.raises(dr.UsageError, match="checkpoint"):
        dataset[0]


def epochs(source, seed, **options):
    """The first batch of each of two workers, in each of two epochs."""
    torch.manual_seed(seed)
    loader = DataLoader(IterableReplayDataset(source, 16, batches=2), batch_size=None, **options)
    return [tuple(batch["action"].tolist()) for _ in range(2) for batch in loader]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
def test_workers_and_epochs_draw_differently_and_a_seed_repeats_them(buf, options):
    draws = epochs(buf, 0, **options)
    assert len(set(draws)) == 4
    assert epochs(buf, 0, **options) == draws
    assert not set(epochs(buf, 1, **options)) & set(draws)


@pytest.mark.slow
def test_a_spawned_worker_reads_what_a_forked_one_does(buf, tmp_path):
    """One worker is given every kind of dataset, since spawning it takes seconds."""
    with dr.open(tmp_path / "other", sampler=dr.Epochs(pool="4kB")) as other:
        other.extend(episode(300, 60))
    buf.flush()
    view, pooled = buf.view(last=20), dr.open(other.url, "r")
    many = dr.open_many([buf.url, other.url], sampler=dr.Uniform())
    drawn = [IterableReplayDataset(s, 16, batches=1) for s in (view, many, dr.mix([buf, pooled]))]
    drawn.append(IterableReplayDataset(buf, 3, batches=1, length=4, transform=doubled))
    drawn.append(IterableReplayDataset(pooled, 20, batches=1, rank=1, world_size=3))
    listed = [ReplayDataset(buf, transform=doubled), ReplayDataset(many, length=3)]

    def read(method):
        torch.manual_seed(0)
        options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": method}
        loader = DataLoader(ChainDataset([*drawn, Items(listed)]), batch_size=None, **options)
        return [batch["action"].tolist() for _ in range(2) for batch in loader]

    spawned = read("spawn")
    assert spawned == read("fork") and len(spawned) == 2 * (5 + sum(map(len, listed)))


class Items(IterableDataset):
    def __init__(self, datasets):
        self.datasets = datasets

    def __iter__(self):
        return (each[row] for each in self.datasets for row in range(len(each)))


def draw_as_rank(rank, path, results):
    store = torch.distributed.FileStore(f"{path}.group", 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    results.put(epochs(path, 0))
    torch.distributed.destroy_process_group()


def test_ranks_with_one_seed_draw_differently(buf, path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    buf.flush()
    context = torch.multiprocessing.get_context("fork")
    results = context.Queue()
    ranks = [context.Process(target=draw_as_rank, args=(r, path, results)) for r in range(2)]
    for rank in ranks:
        rank.start()
    draws = results.get(timeout=120) + results.get(timeout=120)
    for rank in ranks:
        rank.join()
    assert len(set(draws)) == 8


@pytest.mark.slow
def test_workers_share_out_the_batches_of_an_epoch(buf):
    dataset = IterableReplayDataset(buf, 3, batches=5, length=4)
    loader = DataLoader(dataset, batch_size=None, num_workers=2)
    sequences = np.array(actions(loader))
    assert len(loader) == 5
    assert sequences.shape == (15, 4)
    assert (np.diff(sequences) == 1).all()


@pytest.mark.slow
def test_a_worker_follows_the_writers_steps_and_priorities(path):
    with dr.open(path, sampler=dr.Prioritized(alpha=1, eps=0)) as buf:
        old = buf.extend(episode(0, 5))
        dataset = IterableReplayDataset(buf, 32, refresh_every=1)
        batches = iter(DataLoader(dataset, batch_size=None, num_workers=1))
        assert next(batches)["action"].max() < 5
        buf.extend(episode(50, 1))
        buf.update_priorities(old, np.zeros(5))
        buf.flush()
        *_, last = (next(batches) for _ in range(5))
        assert set(last["action"].tolist()) == {50}


@pytest.mark.slow
def test_several_stores_are_read_as_one(tmp_path):
    for number in range(2):
        with dr.open(tmp_path / f"part-{number}") as buf:
            buf.extend(episode(100 * number, 4))
    many = dr.open_many(str(tmp_path / "part-*"))
    pairs = actions(DataLoader(ReplayDataset(many, length=3), 3, num_workers=1))
    assert sorted(pairs) == [[0, 1, 2], [1, 2, 3], [100, 101, 102], [101, 102, 103]]
    mixed = dr.mix([dr.open(tmp_path / f"part-{n}", "r") for n in range(2)], [0.25, 0.75])
    for source in (many, mixed):
        draws = epochs(source, 0, num_workers=2)
        assert len(set(draws)) == 4
        assert epochs(source, 0, num_workers=2) == draws
    assert {sum(value >= 100 for value in draw) for draw in draws} == {12}


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda buf: ReplayDataset(buf, length=2, across_episodes=True), "across_episodes"),
        (lambda buf: ReplayDataset(buf, length=2, n_step=2), "n_step"),
        (lambda buf: ReplayDataset(buf, fields=["absent"]), "absent"),
        (lambda buf: ReplayDataset([1, 2]), "list"),
        (lambda buf: IterableReplayDataset(buf, 4, shuffle=True), "shuffle"),
        (lambda buf: IterableReplayDataset(buf, 0), "batch_size"),
    ],
)
def test_bad_options_are_refused_before_any_worker_starts(buf, make, named):
    with pytest.raises(dr.UsageError, match=named):
        make(buf)


@pytest.fixture
def pooled(path):
    with dr.open(path, sampler=dr.Epochs(pool="4kB")) as buffer:
        for start in range(0, 1200, 100):
            buffer.extend(episode(start, 100))
    return path


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_ranks_and_workers_divide_a_pooled_pass_whatever_their_seeds(pooled, workers):
    shares = []
    for rank in range(3):
        torch.manual_seed(rank)
        dataset = IterableReplayDataset(pooled, 20, batches=20, rank=rank, world_size=3)
        shares.append(actions(DataLoader(dataset, batch_size=None, num_workers=workers)))
    assert sorted(step for share in shares for step in share) == list(range(1200))
    assert all(len({step // 200 for step in share}) == 6 for share in shares)


def test_an_epoch_resumes_from_its_state(pooled, tmp_path):
    def make():
        sources = [dr.open(pooled, "r"), dr.open(pooled, "r", sampler=dr.Uniform())]
        return IterableReplayDataset(dr.mix(sources), 20, batches=50, rank=1, world_size=2)

    first, second = make(), make()
    batches = iter(first)
    for _ in range(17):
        next(batches)
    torch.save(first.state_dict(), tmp_path / "state")
    second.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    assert len(rest := actions(batches)) == 33 * 20
    assert actions(second) == rest
    assert len(actions(second)) == 50 * 20


def test_a_pooled_pass_that_cannot_be_divided_says_so(pooled):
    with pytest.raises(dr.UsageError, match="world_size"):
        iter(IterableReplayDataset(pooled, 20, rank=1))
    with pytest.raises(dr.NotEnoughData, match="one of 100 shares"):
        next(iter(IterableReplayDataset(pooled, 20, world_size=100, replace=False)))


def test_sequences_of_stacks_stay_clear_of_deleted_steps(buf):
    buf.delete(buf.episodes[0].ids[4:5])
    (batch,) = DataLoader(ReplayDataset(buf.view(episodes=[0]), length=2, stack=2), batch_size=9)
    assert batch["action"][:, 0].tolist() == [0, 1, 2, 6, 7, 8]
    np.testing.assert_array_equal(batch["obs"][3], episode(0, 10)["obs"][[[5, 6], [6, 7]]])


def doubled(batch):
    batch["action"] = batch["action"] * 2
    batch["worker"] = torch.full((batch.size,), torch.utils.data.get_worker_info() is not None)
    return batch


@pytest.mark.slow
def test_a_transform_runs_once_on_each_batch_in_the_workers(buf):
    listed = DataLoader(ReplayDataset(buf, transform=doubled), batch_size=8, num_workers=1)
    drawn = IterableReplayDataset(buf, 8, batches=2, transform=doubled)
    for batch in [*listed, *DataLoader(drawn, batch_size=None, num_workers=1)]:
        assert batch["action"].tolist() == (buf.get(batch.ids)["action"] * 2).tolist()
        assert batch["worker"].all()


def test_a_transform_may_return_a_dict_and_must_return_something(buf):
    dataset = ReplayDataset(buf, transform=lambda batch: {"x": -batch["action"]})
    batch = next(iter(DataLoader(dataset, batch_size=2)))
    assert (list(batch), batch.ids.tolist(), dataset[1]["x"]) == (["x"], [0, 1], -1)
    with pytest.raises(dr.UsageError, match="must return a batch"):
        ReplayDataset(buf, transform=lambda batch: None)[0]
    with pytest.raises(dr.UsageError, match="must be a function"):
        IterableReplayDataset(buf, 2, transform="scale")


def test_a_loader_honours_a_subclasss_getitem(buf):
    class Scaling:
        def __getitem__(self, index):
            item = super().__getitem__(index)
            item["action"] = item["action"] * 10
            return item

    class Scaled(Scaling, ReplayDataset):
        pass

    class Heir(Scaled):
        pass

    for dataset in (Scaled(buf), Subset(Heir(buf), range(len(buf)))):
        assert sorted(actions(DataLoader(dataset, batch_size=8))) == [10 * v for v in VALUES]


def test_a_dataset_says_how_many_steps_it_leaves_out_and_why(buf):
    with pytest.warns(UserWarning, match="3 of 33 steps: their episode is shorter"):
        assert list(ReplayDataset(buf, length=4).left_out.values()) == [3, 6]
    buf.delete(buf.episodes[0].ids[-2:])
    with pytest.warns(UserWarning, match="3 of 31 steps: .* deleted or evicted; .* trim"):
        dataset = ReplayDataset(buf, offsets={"action": range(4)})
    assert (len(dataset), list(dataset.left_out.values())) == (28, [3])


@pytest.mark.slow
def test_trimmed_push_t_gives_every_window(path):
    source = real_data("diffusion-policy-pusht") / "pusht_cchi_v7_replay.zarr"
    import_dataset(source, path, exclude="img")
    assert not cli("trim", path, "--head", 5, "--tail", 5, "--yes").returncode
    shifts = {"obs/state": np.array([-1, 0]), "action": np.arange(16)}
    dataset = ReplayDataset(path, offsets=shifts)
    assert (len(dataset), dataset.left_out) == (23_590, {})
    (batch,) = DataLoader(dataset, batch_size=len(dataset))
    root = zarr.open_group(source, mode="r", zarr_format=2)
    ends = root["meta/episode_ends"][:]
    for name, shift in shifts.items():
        rows, inside = [], []
        for first, stop in zip(np.append(0, ends[:-1]) + 5, ends - 5, strict=True):
            wanted = np.arange(first, stop)[:, None] + shift
            rows.append(wanted.clip(first, stop - 1))
            inside.append(rows[-1] == wanted)
        values = root[f"data/{name.removeprefix('obs/')}"][:]
        np.testing.assert_array_equal(batch[name], values[np.concatenate(rows)])
        np.testing.assert_array_equal(batch.valid[name], np.concatenate(inside))


@pytest.mark.slow
def test_a_stateful_loader_resumes_each_workers_draws(buf):
    stateful = need("torchdata.stateful_dataloader").StatefulDataLoader

    def loader():
        return stateful(IterableReplayDataset(buf, 4, batches=8), batch_size=None, num_workers=2)

    batches = iter(first := loader())
    for _ in range(3):
        next(batches)
    (second := loader()).load_state_dict(first.state_dict())
    rest = actions(batches)
    assert len(rest) == 20 and actions(second) == rest
