"""Taking the oldest groups, packing their values, and expiring them whole."""

import numpy as np
import pytest

import diskreplay as dr
from tests.support import need

GROUPS = [5, 9, 5, 2, 9, 9, 2, 7, 2, 5, 9]  # Of steps 0 to 10.


def filled(path, **options):
    buffer = dr.open(path, schema={"tokens": dr.Field((None,), "int32")}, seed=0, **options)
    for number, group in enumerate(GROUPS):
        buffer.add(group=group, version=number, tokens=np.arange(number % 4) + 10 * number)
    return buffer


def oldest(source, n, **options):
    return source.sample_groups(n, "group", order="oldest", **options).ids.tolist()


def test_the_oldest_groups_come_in_order(path):
    with filled(path) as buffer:
        assert oldest(buffer, 2) == [[0, 2, 9, -1], [1, 4, 5, 10]]
        assert oldest(buffer, 3, size=2) == [[0, 2], [1, 4], [3, 6]]
        assert oldest(buffer, 1, size=4) == [[1, 4, 5, 10]]
        assert oldest(buffer, 4, size=2, pad=True)[-1] == [7, -1]
        assert oldest(buffer.view(last=6), 2, size=2) == [[5, 10], [6, 8]]
        with pytest.raises(dr.NotEnoughData, match="there are 3 of at least 2 steps"):
            oldest(buffer, 4, size=2)


@pytest.mark.parametrize("acknowledge", ["sample", "checkpoint"])
def test_what_is_left_of_a_group_waits_by_its_own_age(acknowledge, path):
    with filled(path, max_uses=1, acknowledge=acknowledge) as buffer:
        drawn = [oldest(buffer, 1, size=2)[0] for _ in range(4)]
        assert drawn == [[0, 2], [1, 4], [3, 6], [5, 10]]


def test_whole_groups_are_found_behind_many_that_are_not(path, tiny):
    with dr.open(path, max_uses=1) as buffer:
        buffer.extend({"group": np.append(np.arange(100), np.arange(100, 110).repeat(2))})
        assert oldest(buffer, 2, size=2) == [[100, 101], [102, 103]]


def test_each_source_of_a_mix_gives_its_oldest(path, tmp_path):
    with filled(path, max_uses=1) as buffer:
        mix = dr.mix([buffer, buffer.view(last=100)], [1, 1], shuffle=False)
        drawn = mix.sample_groups(4, "group", size=2, order="oldest")["version"]
        assert drawn.tolist() == [[0, 2], [1, 4], [3, 6], [5, 10]]


def test_an_order_that_has_no_meaning_is_refused(path):
    with filled(path) as buffer:
        with pytest.raises(dr.UsageError, match="order must be"):
            buffer.sample_groups(1, "group", order="newest")
        with pytest.raises(dr.UsageError, match="replace=True"):
            oldest(buffer, 1, replace=True)
    with dr.open_many([path]) as stores, pytest.raises(dr.UsageError, match="order='oldest'"):
        oldest(stores, 1)


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_packed_values_lie_end_to_end(kind, path):
    with filled(path) as buffer:
        batch = buffer.sample_groups(2, "group", order="oldest")
    if kind == "torch":
        torch, batch = need("torch"), batch.to_torch()
        assert all(torch.is_tensor(each) for each in batch.packed("tokens"))
    values, offsets = map(np.asarray, batch.packed("tokens"))
    assert values.tolist() == [20, 21, 90, 10, 50, 100, 101]
    assert offsets.tolist() == [0, 0, 2, 3, 3, 4, 4, 5, 7]
    assert values.dtype == offsets.dtype == np.int32


def test_nested_rows_of_vectors_are_packed_and_other_fields_are_refused(path):
    with dr.open(path, schema={"obs/points": dr.Field((None, 2), "float32")}) as buffer:
        for length in (2, 0, 1):
            buffer.add(obs={"points": np.full((length, 2), length)}, text="a", reward=1.0)
        batch, empty = buffer.get([0, 1, 2]), buffer.get([1])
    values, offsets = batch.packed("obs/points")
    assert (values.tolist(), offsets.tolist()) == ([[2, 2], [2, 2], [1, 1]], [0, 2, 2, 3])
    values, offsets = empty.packed("obs/points")
    assert (values.shape, offsets.tolist()) == ((0, 2), [0, 0])
    for name in ("reward", "text", "absent"):
        with pytest.raises(dr.UsageError, match=f"not '{name}' .the batch has 'obs/points'"):
            batch.packed(name)


def test_one_stale_step_expires_its_whole_group(path):
    with filled(path) as buffer:
        assert buffer.expire("version", below=0, by="group") == 0
        assert buffer.expire("version", below=2, by="group") == 7
        assert buffer.ids().tolist() == [3, 6, 7, 8]
        with pytest.raises(dr.UsageError, match="prompt"):
            buffer.expire("version", below=4, by="prompt")
        assert buffer.expire("version", below=4, by="group") == 3
        assert buffer.ids().tolist() == [7]
