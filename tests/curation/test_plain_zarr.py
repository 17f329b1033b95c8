"""After a field is edited, plain zarr gives its values or an error."""

import shutil

import numpy as np
import pytest
import zarr

import diskreplay as dr
from diskreplay import health

SCALAR = dr.Field((), "int64")


def read(path, name):
    group = zarr.open_group(path, mode="r")
    live = group["_index/live"][:]
    if isinstance(node := group[name], zarr.Array):
        return node[:][live].tolist()
    return [node["values"][a:b].tobytes().decode() for a, b in node["offsets"][:][live]]


@pytest.fixture
def store(path):
    with dr.open(path) as buffer:
        buffer.extend({"a": [1, 2, 3], "b": [4, 5, 6], "text": ["x", "y", "z"]})
        buffer.annotate("score", lambda episode: episode["a"] * 10)
        buffer.checkpoint("plain")
    return path


@pytest.mark.parametrize(
    ("field", "fill"),
    [
        (dr.Field((3,), "float32"), [1, 2, 3]),
        (dr.Field((), "complex64"), 1j),
        (dr.Field((), str), "east"),
        (dr.Field((None,), "int8"), [0, 0]),
    ],
)
def test_a_fill_that_zarr_cannot_be_told_is_an_error(store, field, fill):
    with dr.open(store) as buffer:
        buffer.add_field("new", field, fill=fill)
    with pytest.raises(KeyError):
        read(store, "new")
    assert read(store, "a") == [1, 2, 3] and health.verify(store).ok


def test_a_field_can_be_read_whenever_its_fill_is_told_or_not_needed(store):
    with dr.open(store) as buffer:
        buffer.add_field("blank", dr.Field((2,), "complex64"), fill=0j)
        buffer.add_field("even", dr.Field((2,), "int8"), fill=[7, 7])
        buffer.add_field("uneven", dr.Field((2,), "int8"), fill=[1, 2])
    assert (read(store, "blank"), read(store, "even")) == ([[0, 0]] * 3, [[7, 7]] * 3)
    with dr.open(store) as buffer:
        buffer.clear()
        buffer.add(a=1, b=2, text="x")
    assert read(store, "uneven") == [[1, 2]] and health.verify(store).ok


@pytest.mark.parametrize(
    ("name", "before"), [("a", [1, 2, 3]), ("score", [10, 20, 30]), ("text", ["x", "y", "z"])]
)
def test_a_reused_name_never_gives_the_old_values(store, name, before):
    with dr.open(store) as buffer:
        buffer.rename_field(name, "old")
        buffer.add_field(name, SCALAR, fill=9)
    with pytest.raises(KeyError):
        read(store, name)
    paths = zarr.open_group(store, mode="r").attrs["diskreplay"]["paths"]
    assert read(store, paths[name]) == [9] * 3 and health.verify(store).ok
    dr.open(store, checkpoint="plain").close()
    assert read(store, name) == before


def test_swapped_names_give_errors(store):
    with dr.open(store) as buffer:
        for old, new in ("a", "c"), ("b", "a"), ("c", "b"):
            buffer.rename_field(old, new)
    for name in "ab":
        with pytest.raises(KeyError):
            read(store, name)
    with dr.open(store, "r") as buffer:
        assert np.array_equal(buffer.get(buffer.ids())["a"], [4, 5, 6])


def test_an_array_that_comes_back_under_a_reused_name_is_found_and_removed(store, tmp_path):
    shutil.copy(store / "a/zarr.json", tmp_path / "saved")
    with dr.open(store) as buffer:
        buffer.rename_field("a", "old")
        buffer.add_field("a", SCALAR, fill=9)
    shutil.copy(tmp_path / "saved", store / "a/zarr.json")
    assert [fault.object for fault in health.verify(store).faults] == ["a/zarr.json"]
    health.repair(store, confirm=lambda report: True)
    with pytest.raises(KeyError):
        read(store, "a")
