"""An index that follows commits is the index that made them."""

import numpy as np
import pytest

from diskreplay import CorruptionError
from diskreplay.index import persistence
from diskreplay.index import records as r
from diskreplay.index.index import Index, Keeping
from tests.index.support import SLOTS, Twins, as_commit


def follow(copy, index, whole=False):
    header, blobs = persistence.capture(index, whole)
    for table in index.tables():
        table.confirm()
    persistence.apply(copy, as_commit(blobs, whole, index=header), {})
    return copy


@pytest.mark.parametrize("rule", [r.FIFO, r.STEP_RESERVOIR, r.EPISODE_RESERVOIR])
def test_a_follower_of_deltas_matches_the_model_and_so_does_its_tree(rule):
    twins = Twins(Keeping(rule, 40))
    copy = follow(Index(None), twins.index, whole=True)
    for _ in range(80):
        for _ in range(twins.random.integers(5)):
            twins.act()
        twins.check(follow(copy, twins.index))
        persistence.check_links(copy, SLOTS)
        leaves = copy.priorities.tree(1.0, 0.0).leaves(np.arange(copy.steps.count))
        assert leaves[leaves > 0].tolist() == [step.priority for step in twins.live.values()]
    assert copy.layout > 1, "dead records were never dropped"


@pytest.mark.parametrize("rule", [r.FIFO, r.STEP_RESERVOIR, r.EPISODE_RESERVOIR])
def test_an_index_loaded_from_a_snapshot_goes_on_like_the_original(rule):
    steady, reloaded = Twins(Keeping(rule, 40)), Twins(Keeping(rule, 40))
    for turn in range(150):
        if turn % 10 == 0:
            reloaded.index = follow(Index(None, seed=turn + 1), reloaded.index, whole=True)
        steady.act(), reloaded.act()
        steady.check(reloaded.index)
        assert reloaded.index.live_positions().tolist() == steady.index.live_positions().tolist()


def test_a_reader_keeps_its_own_priorities_while_the_writer_sets_none():
    twins = Twins(Keeping(r.FIFO, 4))
    twins.offer([0] * 3, [r.OPEN] * 3)
    reader = follow(Index(None), twins.index, whole=True)
    reader.priorities.update(np.array([1, 2]), np.array([5.0, 0.5]))
    twins.offer([0] * 2, [r.OPEN] * 2)
    follow(reader, twins.index)
    assert reader.priorities.read(reader.live_positions()).tolist() == [5, 0.5, 5, 5]


@pytest.mark.parametrize(
    ("table", "field", "at", "value"),
    [
        ("steps", "after", 0, 99),
        ("steps", "after", 0, 1),
        ("steps", "before", 2, -1),
        ("steps", "id", 1, 0),
        ("steps", "episode", 1, 7),
        ("steps", "row", 1, 0),
        ("episodes", "first", 0, 2),
        ("episodes", "live", 0, 3),
        ("episodes", "stream", 0, 9),
        ("streams", "last", 0, 0),
    ],
)
def test_a_record_that_disagrees_with_the_others_is_found(table, field, at, value):
    twins = Twins()
    twins.offer([0, 1, 0, 1], [r.OPEN] * 4)
    persistence.check_links(twins.index, SLOTS)
    getattr(twins.index, table).data[field][at] = value
    with pytest.raises(ValueError, match="not consistent"):
        persistence.check_links(twins.index, SLOTS)


@pytest.mark.parametrize("whole", [True, False])
def test_a_commit_with_a_bad_priority_is_refused(whole):
    twins = Twins()
    copy = Index(None) if whole else follow(Index(None), twins.index, whole=True)
    twins.offer([0], [r.OPEN], np.array([-1.0]))
    with pytest.raises(CorruptionError, match="negative or not finite"):
        follow(copy, twins.index, whole)


def test_a_commit_that_drops_the_uses_of_live_steps_is_refused():
    twins = Twins(Keeping(r.FIFO, 1000))
    for _ in range(150):
        twins.offer([0] * 4, [r.OPEN] * 4)
    twins.index.uses.begin_paging()
    twins.index.uses.drop_below(512)
    with pytest.raises(CorruptionError, match="still needed"):
        follow(Index(None), twins.index, whole=True)
