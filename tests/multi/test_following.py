"""A set of stores that changes, and its copies."""

import multiprocessing
import pickle
import shutil

import pytest

import diskreplay as dr
from tests.multi.stores import fill
from tests.support import episode, fingerprint


def steps_of(many):
    return dict(zip(many.ids().tolist(), many.get(many.ids())["action"].tolist(), strict=True))


def test_ids_hold_as_stores_grow_appear_and_leave(tmp_path):
    fill(tmp_path / "m", 0, [3])
    many = dr.open_many(tmp_path / "*", refresh_every=None)
    before = steps_of(many)
    assert not many.refresh()
    fill(tmp_path / "a", 100, [2])
    fill(tmp_path / "m", 3, [1])
    assert len(many) == 3
    assert many.refresh()
    after = steps_of(many)
    assert before.items() <= after.items() and sorted(after.values()) == [0, 1, 2, 3, 100, 101]
    shutil.rmtree(tmp_path / "m")
    assert many.refresh()
    assert steps_of(many) == {step: value for step, value in after.items() if value >= 100}


def test_a_store_made_anew_in_the_same_place_gets_new_ids(tmp_path):
    many = dr.open_many(fill(tmp_path / "a", 0, [3]))
    before = steps_of(many)
    shutil.rmtree(tmp_path / "a")
    fill(tmp_path / "a", 50, [3])
    many.refresh()
    assert list(steps_of(many).values()) == [50, 51, 52]
    assert not before.keys() & steps_of(many).keys()


def test_numbered_stores_have_the_same_ids_whenever_they_were_found(tmp_path):
    fill(tmp_path / "worker-7", 70, [2])
    early = dr.open_many(tmp_path, refresh_every=0)
    fill(tmp_path / "worker-2", 20, [2])
    assert steps_of(early) == steps_of(dr.open_many(tmp_path))


def test_a_learner_may_start_before_its_collectors(tmp_path):
    with pytest.raises(dr.UsageError, match="allow_empty"):
        dr.open_many(tmp_path / "run")
    many = dr.open_many(tmp_path / "run", allow_empty=True, refresh_every=0)
    (tmp_path / "run" / "half-made" / "_log").mkdir(parents=True)
    assert (len(many), many.schema, many.urls, len(many.episodes.table()["id"])) == (0, {}, [], 0)
    for call in (many.sample, many.sample_episodes):
        with pytest.raises(dr.NotEnoughData):
            call(1)
    newest = many.view(last=1)
    with dr.open(tmp_path / "run" / "half-made") as writer:
        for start in (0, 5):
            writer.extend(episode(start, 2))
            writer.flush()
            assert newest.sample(1)["action"] == start + 1


def test_new_steps_get_the_highest_priority_that_the_learner_has_set(tmp_path):
    fill(tmp_path / "0", 0, [2])
    fill(tmp_path / "1", 10, [1])
    many = dr.open_many(tmp_path, sampler=dr.Prioritized())
    many.update_priorities(many.ids()[:2], [0.5, 9.0])
    fill(tmp_path / "1", 11, [1])
    fill(tmp_path / "2", 20, [1])
    with dr.open(tmp_path / "3") as buffer:
        buffer.extend(episode(30, 1), priority=[2.0])
    many.refresh()
    assert many.priorities(many.ids()).tolist() == [0.5, 9, 1, 9, 9, 2]


def test_a_draw_catches_up_when_a_writer_has_evicted_what_it_chose(tmp_path, tiny):
    fill(tmp_path / "a", 0, [64], capacity=64)
    fill(tmp_path / "b", 500, [4])
    many = dr.open_many(tmp_path, refresh_every=None, seed=0)
    fill(tmp_path / "a", 100, [200])
    assert many.sample(100)["action"].min() >= 236


def test_a_lost_shard_is_corruption_even_while_other_stores_grow(tmp_path, tiny):
    fill(tmp_path / "a", 0, [64])
    fill(tmp_path / "b", 500, [4])
    many = dr.open_many(tmp_path, refresh_every=None)
    (tmp_path / "a" / "action" / "c.1").unlink()
    fill(tmp_path / "b", 504, [4])
    with pytest.raises(dr.CorruptionError, match="a/action"):
        many.get(many.ids())


def test_a_checkpoint_pins_every_store(tmp_path):
    for name in "ab":
        with dr.open(tmp_path / name) as buffer:
            buffer.extend(episode(0, 2))
            buffer.checkpoint("early")
            buffer.extend(episode(2, 5))
    assert len(dr.open_many(tmp_path, checkpoint="early", refresh_every=0)) == 4


def test_reading_changes_no_file(tmp_path):
    fill(tmp_path / "a", 0, [9])
    before = fingerprint(tmp_path)
    with dr.open_many(tmp_path, sampler=dr.Prioritized()) as many:
        many.update_priorities(many.sample(4).ids, [1, 2, 3, 4])
    assert fingerprint(tmp_path) == before


def pickled_draws(many):
    return [pickle.loads(pickle.dumps(many)).sample(16).ids.tolist() for _ in range(2)]


def forked_draws(many):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    for _ in range(2):
        child = context.Process(target=lambda: results.put(many.sample(16).ids.tolist()))
        child.start()
        child.join()
        assert child.exitcode == 0
    return [results.get(), results.get()]


@pytest.mark.parametrize("copies", [pickled_draws, forked_draws])
@pytest.mark.parametrize("last", [None, 50])
def test_copies_draw_differently_and_repeat_under_a_seed(tmp_path, copies, last):
    fill(tmp_path / "a", 0, [40])
    fill(tmp_path / "b", 100, [40])

    def run():
        many = dr.open_many(tmp_path, seed=0)
        many = many.view(last=last) if last else many
        return [*copies(many), *copies(many), many.sample(16).ids.tolist()]

    draws = run()
    assert len(set(map(tuple, draws))) == 5
    assert draws == run()


def test_a_copy_knows_steps_by_the_same_ids(tmp_path):
    fill(tmp_path / "m", 0, [3])
    many = dr.open_many(tmp_path, refresh_every=0)
    fill(tmp_path / "a", 100, [3])
    many.refresh()
    copy = pickle.loads(pickle.dumps(many))
    fill(tmp_path / "z", 200, [3])
    assert len(copy) == 9
    fill(tmp_path / "b", 300, [3])
    assert steps_of(many) == steps_of(copy)
