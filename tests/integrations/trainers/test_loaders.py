"""`IterableReplayDataset` divides passes among processes, and resumes on any number of them."""

import itertools
import json
import os
import pickle
import signal
from collections import Counter

import numpy as np
import pytest

import diskreplay as dr
from tests.support import episode, need

torch = need("torch")

from torch.utils.data import DataLoader  # noqa: E402

from diskreplay.integrations.torch import IterableReplayDataset, ReplayDataset  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

SAMPLERS = [dr.Uniform(), dr.Prioritized(beta_steps=20), dr.Epochs()]
KINDS = ["store", "view", "set", "mix"]
OPTIONS = [{"n_step": 2}, {"length": 3}]


def write(folder, sampler):
    """Two stores of 200 steps in episodes of 20. A step's action is its number among the 400."""
    for number in range(2):
        with dr.open(folder / str(number), sampler=sampler) as buffer:
            for first in range(200 * number, 200 * number + 200, 20):
                buffer.extend(episode(first, 20), priority=1.0 + first)
    return folder


def source_of(folder, kind):
    if kind == "set":
        return dr.open_many(folder)
    first, second = (dr.open(folder / name, "r") for name in "01")
    if kind == "mix":
        return dr.mix([first, dr.mix([second, first.view(last=60)])], [0.7, 0.3], shuffle=True)
    return first.view(episodes=[1, 4, 5, 9]) if kind == "view" else first


def loader(source, size, workers=0, persistent=False, **options):
    dataset = IterableReplayDataset(source, size, **options)
    return DataLoader(dataset, None, num_workers=workers, persistent_workers=persistent)


def rows(batch):
    parts = batch["action"].tolist(), batch.ids.tolist(), batch.weights.tolist()
    return list(map(list, zip(*parts, strict=True)))


def actions(batches):
    return [value for batch in batches for value in batch["action"].tolist()]


def first_of(loader):
    """After an error, the collector would take ten seconds to stop the workers."""
    batches = iter(loader)
    try:
        return next(batches)
    finally:
        if loader.num_workers:
            batches._shutdown_workers()


def together(source, ranks, workers, size=8, **options):
    """The global batches."""
    loaders = [
        loader(source, size // ranks, workers, rank=rank, world_size=ranks, **options)
        for rank in range(ranks)
    ]
    return [[row for each in parts for row in rows(each)] for parts in zip(*loaders, strict=True)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
def test_the_global_sequence_is_the_same_for_any_ranks_and_any_start(tmp_path, sampler, kind):
    source = source_of(write(tmp_path, sampler), kind)
    for options in OPTIONS:
        whole = together(source, 1, 0, seed=3, batches=30, **options)
        assert together(source, 4, 0, seed=3, batches=30, **options) == whole
        assert together(source, 2, 0, seed=3, batches=5, start=25 * 8, **options) == whole[25:]
        assert together(source, 1, 0, seed=4, batches=30, **options) != whole
        assert len({str(batch) for batch in whole}) == 30


def test_it_keeps_the_samplers_proportions_and_the_mixs_shares(tmp_path):
    write(tmp_path, dr.Prioritized(alpha=1, eps=0))
    drawn = np.array(actions(loader(tmp_path / "0", 500, seed=0, batches=40)))
    expected = (1.0 + 20 * np.arange(10)) / (1.0 + 20 * np.arange(10)).sum()
    assert np.allclose(np.bincount(drawn // 20) / len(drawn), expected, atol=0.01)
    mix = dr.mix([dr.open(tmp_path / name, "r") for name in "01"], [0.9, 0.1])
    for start in 0, 16 * 10**12:
        counts = [
            sum(v >= 200 for v in actions([b]))
            for b in loader(mix, 16, seed=0, batches=10, start=start)
        ]
        assert set(counts) == {1, 2} and sum(counts) == 16


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize(("ranks", "workers"), [(1, 2), (2, 0), (2, 3)])
def test_ranks_and_workers_divide_each_pass(tmp_path, seed, ranks, workers):
    many = dr.open_many(write(tmp_path, dr.Epochs()))
    starts = [value for value in range(400) if value % 20 < 16]
    for source, options, expected in (
        (many, {}, range(400)),
        (many.view(last=160), {}, [*range(120, 200), *range(320, 400)]),
        (many, {"length": 5}, starts),
    ):
        found = together(
            source, ranks, workers, 16, seed=seed, batches=len(expected) // 8, **options
        )
        values = [np.ravel(row[0])[0] for batch in found for row in batch]
        first, second = values[: len(expected)], values[len(expected) :]
        assert sorted(first) == sorted(second) == list(expected) and first != second


@pytest.mark.parametrize(("ranks", "workers", "size"), [(1, 3, 40), (2, 2, 16), (2, 3, 200)])
def test_workers_with_unequal_numbers_of_batches_divide_a_pooled_pass(
    tmp_path, ranks, workers, size
):
    many = dr.open_many(write(tmp_path, dr.Epochs(pool="4kB")))
    found = together(many, ranks, workers, size, batches=400 // size)
    assert sorted(row[0] for batch in found for row in batch) == list(range(400))


def test_a_pass_is_shuffled_evenly(path):
    with dr.open(path, sampler=dr.Epochs()) as buffer:
        buffer.extend(episode(0, 5))
    passes = np.reshape(actions(loader(path, 500, seed=0, batches=60)), (-1, 5))
    counts = Counter(map(tuple, passes.tolist()))
    assert len(counts) == 120 and need("scipy.stats").chisquare([*counts.values()]).pvalue > 0.001


@pytest.mark.parametrize("steps", [9, 23, 25, 50])
def test_a_batch_without_replacement_has_no_repeat_where_passes_meet(path, steps):
    with dr.open(path, sampler=dr.Epochs()) as buffer:
        buffer.extend(episode(0, steps))
    drawn = np.array(actions(loader(path, 8, seed=0, batches=4 * steps, replace=False)))
    assert all(len(set(batch)) == 8 for batch in drawn.reshape(-1, 8))
    assert (np.sort(drawn.reshape(-1, steps)) == np.arange(steps)).all()
    with pytest.raises(dr.NotEnoughData):
        actions(loader(path, 51, seed=0, batches=1, replace=False))


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (3, True)])
def test_each_epoch_goes_on_where_the_last_one_stopped(tmp_path, workers, persistent):
    source = source_of(write(tmp_path, dr.Uniform()), "mix")
    epochs = loader(source, 4, workers, persistent, seed=0, batches=5, start=8)
    found = [value for _ in range(3) for value in actions(epochs)]
    found += actions(DataLoader(epochs.dataset, None, num_workers=1))
    assert found == actions(loader(source, 4, seed=0, batches=22))[8:]


def test_an_endless_epoch_goes_on_or_says_why_it_cannot(tmp_path):
    source = write(tmp_path, dr.Uniform()) / "0"
    alone, helped = (loader(source, 4, workers, seed=0) for workers in (0, 1))
    found = actions(itertools.islice(alone, 3)) + actions(itertools.islice(alone, 3))
    assert found == actions(itertools.islice(helped, 6))
    with pytest.raises(dr.UsageError, match="give it batches="):
        first_of(helped)


@pytest.mark.parametrize("count", [100, 200_000])
@pytest.mark.parametrize("kind", ["writer", "view", "set", "mix"])
def test_the_source_is_read_as_it_was_when_the_dataset_was_made(path, count, kind):
    with dr.open(path, sampler=dr.Prioritized()) as buffer:
        buffer.extend(episode(0, count), priority=1.0)
        buffer.flush()
        makers = {"view": lambda: buffer.view(last=count // 2), "writer": lambda: buffer}
        makers |= {"set": lambda: dr.open_many(path.parent), "mix": lambda: dr.mix([buffer] * 2)}
        source = makers[kind]()
        early, *late = (loader(source, 8, n, seed=0, batches=6) for n in (0, 0, 2))
        late.append(pickle.loads(pickle.dumps(late[0].dataset)))
        expected = actions(early)
        for turn in range(1, 5):
            buffer.extend(episode(turn * count, count // 2), priority=9.0)
            buffer.update_priorities(np.arange(0, count, 2), 0.1 * turn)
            buffer.flush()
        with dr.open(path.with_name("other"), sampler=dr.Prioritized()) as other:
            other.extend(episode(-50, 50), priority=1e6)
    assert [actions(each) for each in late] == [expected] * 3


def test_a_set_in_another_order_than_a_new_one_has_no_global_sequence(tmp_path):
    def add(name):
        with dr.open(tmp_path / name) as buffer:
            buffer.extend(episode(0, 10))

    add("zebra")
    many = dr.open_many(tmp_path)
    add("ant")
    many.refresh()
    with pytest.raises(dr.UsageError, match="open it anew"):
        loader(many, 8, seed=0)
    assert len(actions(loader(dr.open_many(tmp_path), 8, seed=0, batches=1))) == 8


def test_a_writer_that_frees_the_steps_is_explained(path):
    with dr.open(path, capacity=100) as buffer:
        buffer.extend(episode(0, 100))
    with dr.open(path) as buffer:
        late = loader(buffer, 8, seed=0)
        buffer.extend(episode(100, 100))
    with pytest.raises(dr.UsageError, match="checkpoint"):
        next(iter(late))


@pytest.mark.parametrize(
    ("sampler", "options", "cause"),
    [
        (dr.Uniform(), {"start": 8}, "start needs seed"),
        (dr.Uniform(), {"seed": 0, "start": 8, "rank": 0, "world_size": 2}, "global batch, 16"),
        (dr.Uniform(), {"seed": 0, "refresh_every": 5}, "refresh_every"),
        (dr.Uniform(), {"seed": 0, "rank": 1}, "world_size"),
        (dr.Epochs(pool="1MB"), {"seed": 0, "start": 8}, "pooled pass"),
    ],
)
def test_what_has_no_global_sequence_is_refused(tmp_path, sampler, options, cause):
    with pytest.raises(dr.UsageError, match=cause):
        loader(write(tmp_path, sampler) / "0", 8, **options)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("sampler", [dr.Epochs(pool="4kB"), dr.Epochs()], ids=str)
def test_a_state_resumes_where_it_fits_and_is_refused_elsewhere(tmp_path, sampler, seed):
    many = dr.open_many(write(tmp_path, sampler))

    def resumed(state, source=many, size=8, workers=0, **changes):
        options = {"rank": 0, "world_size": 2, "seed": seed, "batches": 25} | changes
        (each := loader(source, size, workers, **options)).dataset.load_state_dict(state)
        return each

    batches = iter(first := resumed({}))
    seen = actions(itertools.islice(batches, 12))
    state = json.loads(json.dumps(first.dataset.state_dict()))
    rest = actions(resumed(state))
    assert rest == actions(batches) and len({*seen, *rest}) == 200
    misfits = [{"world_size": 1}, {"world_size": 4}, {"workers": 2}, {"size": 4}, {"seed": 9}]
    misfits += [{"source": dr.open(write(tmp_path / "new", sampler) / "0", "r")}]
    misfits += [{"rank": 1}] * (seed is None or sampler.pool is not None)
    for changes in misfits:
        with pytest.raises(dr.UsageError, match="state was saved with"):
            first_of(resumed(state, **changes))
    for junk in None, [], {"done": 3}, state | {"done": -1}, state | {"draws": [{}]}:
        with pytest.raises(dr.UsageError, match="not an IterableReplayDataset's state"):
            resumed(junk)


def test_a_seeded_state_is_refused_by_other_shares_or_another_view_of_the_same_size(tmp_path):
    def dataset(shares=(1, 1), episodes=(0, 1)):
        first, second = (dr.open(tmp_path / name, "r") for name in "01")
        mix = dr.mix([first, second.view(episodes=episodes)], shares)
        return IterableReplayDataset(mix, 4, seed=0, batches=3)

    write(tmp_path, dr.Epochs())
    next(batches := iter(first := dataset()))
    state = json.loads(json.dumps(first.state_dict()))
    (same := dataset()).load_state_dict(state)
    assert actions(same) == actions(batches)
    for other in dataset(shares=(9, 1)), dataset(episodes=(2, 3)):
        with pytest.raises(dr.UsageError, match="state was saved with source"):
            other.load_state_dict(state)


def test_a_pass_with_fewer_steps_than_ranks_says_so(tmp_path):
    few = dr.open(write(tmp_path, dr.Epochs()) / "0", "r").view(last=3)
    with pytest.raises(dr.NotEnoughData, match="3 steps cannot be divided among 4 ranks"):
        first_of(loader(few, 2, rank=3, world_size=4))


def test_a_client_is_refused_as_a_source(path):
    with dr.open(path) as buffer, buffer.serve() as server, dr.connect(server.address) as client:
        for make in ReplayDataset, lambda source: IterableReplayDataset(source, 4, seed=0):
            with pytest.raises(dr.UsageError, match=r"a dataset reads a path.*not Client"):
                make(client)


def test_a_mixs_uneven_shares_resume_by_state(tmp_path):
    mix = source_of(write(tmp_path, dr.Uniform()), "mix")
    batches = iter(first := loader(mix, 4, batches=12))
    next(batches)
    (second := loader(mix, 4, batches=12)).dataset.load_state_dict(first.dataset.state_dict())
    assert actions(second) == actions(batches)


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_stateful_loader_resumed_in_epoch_2_gives_new_epochs(tmp_path, seed, workers, persistent):
    stateful = need("torchdata.stateful_dataloader").StatefulDataLoader
    source = write(tmp_path, dr.Uniform()) / "0"

    def started():
        torch.manual_seed(0)
        dataset = IterableReplayDataset(source, 4, batches=6, seed=seed)
        return stateful(dataset, None, num_workers=workers, persistent_workers=persistent)

    epochs = [actions(first := started())]
    begun = actions(itertools.islice(batches := iter(first), 3))
    state = first.state_dict()
    epochs += [begun + actions(batches)]
    unbroken = [actions(first), actions(first)]
    (second := started()).load_state_dict(state)
    assert begun + actions(second) == epochs[1]
    epochs += [actions(second), actions(second)]
    assert len({tuple(each[at : at + 4]) for each in epochs for at in range(0, 24, 4)}) == 24
    assert epochs[2:] == unbroken or (seed is None and not persistent)


def test_a_map_style_dataset_warns_that_it_ignores_shares(tmp_path):
    with pytest.warns(UserWarning, match="IterableReplayDataset keeps them"):
        ReplayDataset(source_of(write(tmp_path, dr.Uniform()), "mix"))


def train(folder, rank, ranks, workers, dies_at):
    """A job with one loader for each kind of source and draw. Rank 0 saves what all trained on."""
    group, saved = torch.distributed, folder / "saved.json"
    store = group.FileStore(str(folder / f"group-{ranks}"), ranks)
    group.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    trained = json.loads(saved.read_text()) if saved.exists() else []
    settings = {"seed": 1, "start": 8 * len(trained), "batches": 28 - len(trained)}
    loaders = [
        loader(source_of(folder / "data", kind), 8 // ranks, workers, **settings, **options)
        for kind, options in itertools.product(KINDS, OPTIONS)
    ]
    group.barrier()
    for batches in zip(*loaders, strict=True):
        group.all_gather_object(gathered := [None] * ranks, list(map(rows, batches)))
        trained.append(
            [[row for part in each for row in part] for each in zip(*gathered, strict=True)]
        )
        if len(trained) == dies_at:
            os.killpg(0, signal.SIGKILL)
        if rank == 0 and len(trained) % 7 == 0:
            saved.write_text(json.dumps(trained))
    group.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
def test_a_job_killed_on_two_ranks_resumes_on_one_and_on_four(tmp_path, sampler, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    write(tmp_path / "data", sampler)

    def job(ranks, workers, dies_at=None):
        def as_rank(rank):
            os.setsid()  # So that it can kill its own workers along with itself.
            train(tmp_path, rank, ranks, workers, dies_at)

        jobs = [torch.multiprocessing.Process(target=as_rank, args=[r]) for r in range(ranks)]
        for each in jobs:
            each.start()
        for each in jobs:
            each.join()
        assert all((each.exitcode == 0) == (dies_at is None) for each in jobs)
        return json.loads((tmp_path / "saved.json").read_text())

    unbroken = [
        together(source_of(tmp_path / "data", kind), 1, 0, seed=1, batches=28, **options)
        for kind, options in itertools.product(KINDS, OPTIONS)
    ]
    unbroken = list(map(list, zip(*unbroken, strict=True)))
    assert job(2, workers=1, dies_at=10) == unbroken[:7]
    assert job(1, workers=3, dies_at=17) == unbroken[:14]
    assert job(4, workers=0) == unbroken


class Newest(dr.Sampler):
    def propose(self, n, size, rng):
        return size - 1 - rng.integers(0, 10, n)


def test_an_own_sampler_and_connectors_serve_the_global_sequence(path):
    with dr.open(path, sampler=Newest()) as buffer:
        buffer.extend(episode(0, 50))
        buffer.use(lambda batch: batch.update(action=-batch["action"]) or batch)
        whole = together(buffer, 1, 0, seed=0, batches=10)
        assert together(buffer, 2, 2, seed=0, batches=10) == whole
        assert {row[0] for batch in whole for row in batch} == set(range(-49, -39))
        assert buffer.stats()["sampled"] == 0


def test_a_reader_of_a_checkpoint_gives_every_job_the_same_sequence(path):
    with dr.open(path, capacity=50, sampler=dr.Epochs()) as buffer:
        buffer.extend(episode(0, 50))
        buffer.checkpoint("data")
        expected = actions(loader(buffer, 10, seed=0, batches=5))
        buffer.extend(episode(50, 500))
    reader = dr.open(path, "r", checkpoint="data")
    assert actions(loader(reader, 10, 2, seed=0, batches=5)) == expected
    assert sorted(expected) == list(range(50))


@pytest.mark.slow
def test_spawned_workers_go_on_from_epoch_to_epoch(tmp_path):
    source = source_of(write(tmp_path, dr.Epochs()), "mix")
    dataset = IterableReplayDataset(source, 8, seed=0, batches=3)
    spawned = DataLoader(dataset, None, num_workers=1, multiprocessing_context="spawn")
    assert actions(spawned) + actions(dataset) == actions(loader(source, 8, seed=0, batches=6))
