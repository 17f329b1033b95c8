"""A paged index gives the results of one that was never committed, and reads only what it needs."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import diskreplay as dr
from diskreplay import health
from diskreplay.view import store_of
from tests.index.support import reads_of_page_files
from tests.stores import SCHEMA, add_rounds, assert_windows_are_right, crashed_copy, flip, ticks_in
from tests.stores import truncate as cut_short

RULES = {"fifo": None, "steps": dr.Reservoir(), "episodes": dr.Reservoir("episode")}


def page_files(path):
    return sorted((path / "_log/pages").glob("*"))


def contents(source):
    ids, table = source.ids(), source.episodes.table()
    values = [source.get(ids)[name] for name in ("tick", "score")] if len(ids) else []
    return [each.tolist() for each in (ids, source.priorities(ids), *values, *table.values())]


def act(buffer, seed, rounds, has_windows):
    """One call at random, and what it gives."""
    random, ids = np.random.default_rng(seed), buffer.ids()
    choice, some = random.random(), random.choice(ids, random.integers(1, 30))
    if choice < 0.15:
        return buffer.update_priorities(some, random.uniform(0, 4, len(some)))
    if choice < 0.25:
        return buffer.update(some, score=seed)
    if choice < 0.3:
        return buffer.delete(some[:4] if choice < 0.28 else ids[3 : len(ids) - 3])
    if choice < 0.36:
        return buffer.end_episode(0, metadata={"seed": seed})
    if choice < 0.6:
        try:
            batch = buffer.sample(12, **({"stack": 2, "n_step": 2} if has_windows else {}))
        except dr.NotEnoughData:
            return None
        return batch.ids.tolist(), batch.weights.tolist()
    return add_rounds(buffer, rounds * seed, rounds)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:most steps do not continue", "ignore:the stream has no open")
@pytest.mark.parametrize("sampler", [dr.Uniform(), dr.Prioritized()], ids=["uniform", "priority"])
@pytest.mark.parametrize("rule", RULES)
def test_commits_reopenings_and_followers_change_no_result(rule, sampler, tmp_path, path, tiny):
    options = {"schema": SCHEMA, "capacity": 90, "eviction": RULES[rule], "sampler": sampler}
    steady, paged = (
        dr.open(p, seed=1, flush_every=None, **options) for p in (tmp_path / "s", path)
    )
    for buffer in (steady, paged):
        add_rounds(buffer, 0, 14)
    paged.flush()
    follower, chance, seen = dr.open(path, "r"), np.random.default_rng(0), set()
    for seed in range(2, 90):
        assert act(paged, seed, 7, rule != "steps") == act(steady, seed, 7, rule != "steps")
        if (choice := chance.random()) < 0.15:
            paged.close()
            paged = dr.open(path, flush_every=None)
            for source in (paged, steady):  # Without a look at the other steps first.
                add_rounds(source, 7 * seed, 2)
        elif choice < 0.7:
            paged.flush()
            seen.update(page_files(path))
        if 0.15 <= choice < 0.5:
            follower.refresh()
            draws = [
                each.view(seed=seed).sample(9, beta=1) for each in (follower, dr.open(path, "r"))
            ]
            assert draws[0].ids.tolist() == draws[1].ids.tolist()
            assert draws[0].weights.tolist() == draws[1].weights.tolist()
            assert choice < 0.35 or contents(follower) == contents(steady)
    assert contents(paged) == contents(steady)
    paged.close()
    assert health.verify(path).ok
    assert len(seen) > 3 * len(page_files(path)) or len(seen) > 100


def test_only_the_files_that_a_commit_or_a_checkpoint_lists_are_kept(path, tiny):
    with dr.open(path, schema=SCHEMA, capacity=90, flush_every=None) as buffer:
        add_rounds(buffer, 0, 30)
        buffer.checkpoint("early")
        early, usual = set(page_files(path)), len(page_files(path))
        for first in range(30, 300, 30):
            add_rounds(buffer, first, 30)
            buffer.checkpoint("latest")
        assert early <= set(page_files(path)) and len(page_files(path)) < 3 * usual
    with dr.open(path, checkpoint="early") as buffer:
        assert list(ticks_in(buffer)) == list(range(90))
        buffer.update_priorities(buffer.ids(), 2)
    with dr.open(path, checkpoint="before-rewind") as buffer:
        assert list(ticks_in(buffer)) == list(range(810, 900))
        assert health.verify(path).ok
        buffer.clear()
        for name in buffer.checkpoints:
            buffer.delete_checkpoint(name)
        buffer.compact()
        assert page_files(path) == []


def test_a_store_that_never_commits_keeps_its_index_in_bounds_and_leaves_no_file(path, tiny):
    buffer = dr.open(path, schema=SCHEMA, capacity=90, flush_every=None)
    add_rounds(buffer, 0, 300)
    with store_of(buffer).reading() as state:
        assert state.index.steps.count - state.index.steps.start < 130
    assert 0 < len(page_files(path)) < 50
    store_of(buffer).close(commit=False)
    assert page_files(path) == []


def test_a_reader_keeps_its_own_priorities_while_the_writer_replaces_pages(path, tiny):
    with dr.open(path, sampler=dr.Prioritized(alpha=1, beta=1, eps=0), flush_every=None) as buffer:
        buffer.extend({"x": range(100)}, priority=1)
        buffer.flush()
        reader = dr.open(path, "r", seed=0)
        reader.update_priorities([3, 70], [1e9, 0.25])
        for turn in range(2, 12):
            buffer.update_priorities(buffer.ids(), turn)
            buffer.compact() if turn % 3 else buffer.flush()
            reader.refresh()
            assert reader.priorities([3, 4, 70]).tolist() == [1e9, turn, 0.25]
            batch = reader.sample(5)
            assert batch.ids.tolist() == [3] * 5 and batch.weights == pytest.approx(0.25e-9)


def test_many_checkpoints_streams_and_segments_are_all_there_after_a_reopening(path, tiny):
    with dr.open(path, flush_every=None) as buffer:
        for number in range(40):
            buffer.add_episode({"x": [number] * 9}, stream=f"s{number}", metadata={"n": number})
            buffer.checkpoint(f"c{number}", metadata=number)
        buffer.delete_checkpoint("c7")
    with dr.open(path) as buffer:
        table = buffer.episodes.table()
        assert table["stream"].tolist() == [f"s{number}" for number in range(40)]
        assert table["metadata"].tolist() == [{"n": number} for number in range(40)]
        assert list(buffer.checkpoints.values()) == [*range(7), *range(8, 40)]
    with dr.open(path, "r", checkpoint="c20") as past:
        assert past.get(past.ids())["x"].tolist() == np.arange(21).repeat(9).tolist()
    assert health.verify(path).ok


@pytest.mark.parametrize("mode", "ra")
def test_opening_and_drawing_read_a_small_part_of_the_index(mode, path):
    schema = {"wide": dr.Field((8,), "float32", mutable=True)}
    random = np.random.default_rng(0)
    with dr.open(path, sampler=dr.Prioritized(), schema=schema) as buffer:
        steps = {"x": np.arange(400_000), "wide": random.random((400_000, 8), np.float32)}
        buffer.extend(steps, priority=random.random(400_000))
    wide = 400_000 * 8 * 3  # At least this much of those files is that field's.
    total = sum(file.stat().st_size for file in (*page_files(path), *path.glob("_log/commits/*")))
    commits = sum(file.stat().st_size for file in path.glob("_log/commits/*"))
    with reads_of_page_files() as touched, dr.open(path, mode) as source:
        batch = source.sample(16, fields="x", offsets={"x": [0, 1]})
        assert batch["x"][:, 0].tolist() == batch.ids.tolist()
        assert 0 < sum(touched) < (total - wide) / 20 - commits


@pytest.mark.slow
@pytest.mark.parametrize("is_closed", [True, False], ids=["closed", "crashed"])
def test_a_damaged_page_file_is_named_when_read_and_repair_keeps_every_step(
    is_closed, tmp_path, path, tiny
):
    with dr.open(
        tmp_path / "a", schema=SCHEMA, sampler=dr.Prioritized(), flush_every=None
    ) as buffer:
        add_rounds(buffer, 0, 18)
        buffer.flush()
        buffer.delete([4])
        buffer.flush()
        original = tmp_path / "a" if is_closed else crashed_copy(buffer, tmp_path / "b")
    live, noticed = {i: i for i in range(54) if i != 4}, 0
    for turn, file in enumerate(page_files(original)):
        shutil.rmtree(path, ignore_errors=True)
        shutil.copytree(original, path)
        (flip, cut_short, Path.unlink)[turn % 3](path / (name := f"_log/pages/{file.name}"))
        try:
            with dr.open(path, "r") as reader:
                assert ticks_in(reader) == live
                assert reader.priorities(list(live)).tolist() == [i + 1 for i in live]
                assert reader.get(list(live))["score"].tolist() == [2 * i for i in live]
        except dr.CorruptionError as error:
            assert name in str(error)
            noticed += 1
        report = health.repair(path, confirm=bool)
        assert [fault.object for fault in report.faults] == [name]
        assert health.verify(path).ok
        with dr.open(path) as buffer:
            assert ticks_in(buffer).items() >= live.items()
            assert is_closed <= (ticks_in(buffer) == live)
            assert_windows_are_right(buffer)
            kept = buffer.priorities(list(live)) == np.array(list(live)) + 1
            assert kept.all() or (kept.sum() >= 37 and "priorities of" in " ".join(report.notes))
    assert noticed >= 9


def test_an_add_that_would_evict_from_a_damaged_page_adds_nothing(path, tiny):
    with dr.open(path, schema=SCHEMA, capacity=90) as buffer:
        add_rounds(buffer, 0, 30)
    flip(page_files(path)[0], at=20)
    with dr.open(path, flush_every=None) as buffer:
        with pytest.raises(dr.CorruptionError, match=page_files(path)[0].name):
            add_rounds(buffer, 30, 1)
        assert len(buffer) == 90 and buffer.episodes.table()["length"].sum() == 90


@pytest.mark.parametrize("count", [200, 1000])
def test_removing_a_late_step_leaves_the_oldest_ones_that_are_not_loaded(path, tiny, count):
    with dr.open(path) as buffer:
        ids = buffer.extend({"x": np.arange(count)})
    with dr.open(path) as buffer:
        assert buffer.delete(ids[-20:-19]) == 1
    reader = dr.open(path, "r")
    assert reader.get(reader.ids())["x"].tolist() == [x for x in range(count) if x != count - 20]
