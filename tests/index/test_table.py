"""A table's captures rebuild it elsewhere, and hold only what changed."""

from contextlib import suppress

import numpy as np
import pytest

from diskreplay import CorruptionError
from diskreplay.index.table import Table
from tests.faults import Fuse, failing
from tests.index.support import as_commit

KINDS = [(np.int64, ()), (np.float32, (40,)), (np.dtype([("a", "<i8"), ("b", "u1")]), ())]


def append(table, values):
    start = table.count
    table.reserve(start + len(values))
    table.count += len(values)
    for at, value in enumerate(values, start):
        table.data[at] = value


def contents(table):
    data = table.data[: table.count]
    return (data["a"] if data.dtype.names else data[:, -1] if data.ndim > 1 else data).tolist()


def follow(copy, table, whole=False):
    commit = as_commit(table.capture(whole), whole)
    if (kept := copy.kept_by(commit)) is not None:
        copy.keep(kept)
    return copy.apply(commit, table.count, None).changed


def change_at_random(table, model, random):
    choice = random.random()
    if choice < 0.4 or not model:
        values = random.integers(200, size=random.integers(1, 20)).tolist()
        append(table, values)
        model += values
    elif choice < 0.8:
        at, value = random.integers(len(model)), int(random.integers(200))
        table.write(np.array([at]), value)
        model[at] = value
    else:
        keep = random.random(len(model)) < 0.7
        table.keep(keep)
        model[:] = np.compress(keep, model).tolist()


@pytest.mark.parametrize(("dtype", "shape"), KINDS)
def test_deltas_follow_changes_made_during_a_commit_and_after_a_failed_one(dtype, shape):
    table, copy = (Table("t", dtype, None, shape) for _ in range(2))
    model, random = [], np.random.default_rng(0)
    for _ in range(150):
        for _ in range(random.integers(4)):
            change_at_random(table, model, random)
        if random.random() < 0.3:
            table.capture(whole=False)  # Its commit fails, so it is never confirmed.
            continue
        follow(copy, table)
        assert contents(copy) == contents(table) == model
        for _ in range(random.integers(3)):
            change_at_random(table, model, random)
        table.confirm()
    follow(fresh := Table("t", dtype, None, shape), table, whole=True)
    assert contents(fresh) == model


def test_a_delta_of_a_long_table_holds_only_its_changes():
    table, copy = Table("t", np.int64, None), Table("t", np.int64, None)
    append(table, range(50_000))
    follow(copy, table, whole=True)
    table.confirm()
    assert table.capture(whole=False) == {}
    at = [4095, 4096, 49_999]
    table.write(np.array(at), [-1, -2, -3])
    append(table, [7])
    sizes = {
        name: len(blob.content)
        for name, blob in table.capture(whole=False).items()
        if "at" not in name
    }
    assert sizes == {"t/added": 1, "t/changed": 3}
    assert follow(copy, table).tolist() == at
    assert contents(copy) == [*range(4095), -1, -2, *range(4097, 49_999), -3, 7]


def test_a_table_that_loses_most_records_gives_back_their_room():
    table = Table("t", np.int64, None)
    append(table, range(10_000))
    table.keep(np.arange(10_000) % 1000 == 0)
    assert contents(table) == list(range(0, 10_000, 1000)) and len(table.data) <= 512


@pytest.mark.parametrize(("count", "message"), [(1, "shrinks"), (4, "claims 2 records in 8 bytes")])
def test_a_count_that_the_commit_does_not_bear_out_is_refused(count, message):
    table, copy = Table("t", np.int64, None), Table("t", np.int64, None)
    append(table, [1]), append(copy, [1, 2])
    with pytest.raises(CorruptionError, match=message):
        copy.apply(as_commit(table.capture(whole=False), False), count, None)


def test_a_table_that_fails_to_move_past_its_dropped_pages_loses_nothing(tiny):
    def reserve(fuse):
        table = Table("t", np.int64, None)
        append(table, range(2000))
        table.begin_paging()
        table.capture(whole=True), table.confirm()
        table.drop_below(1600)
        table.write(np.array([1700]), -1)
        with failing("memory", fuse), suppress(MemoryError):
            table.reserve(5000)
        table.write(np.array([1800]), -2)
        assert table.changed().tolist() == [1700, 1800]
        table.reserve(5000)
        assert table.base == 1592 and table.changed().tolist() == [1700, 1800]
        assert table.all().tolist() == [{1700: -1, 1800: -2}.get(i, i) for i in range(1600, 2000)]
        return fuse.count

    for at in range(reserve(Fuse(0))):
        reserve(Fuse(at + 1))
