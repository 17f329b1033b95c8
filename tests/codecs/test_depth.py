"""The exact codec for 16-bit images."""

import sys
from functools import partial

import numpy as np
import pytest
import zarr

import diskreplay as dr
from diskreplay import codecs, health
from diskreplay.codecs import depth
from tests.stores import flip
from tests.support import cli, dataset, disk_use, need


@pytest.fixture(autouse=True)
def depth_extra():
    need("imagecodecs")


def images(count, shape=(24, 40)):
    return np.random.default_rng(0).integers(0, 2**16, (count, *shape), np.uint16)


def stored(path, name):
    with dr.open(path, "r") as buffer:
        return buffer.get(buffer.ids())[name]


def version(path):
    with dr.open(path, "r") as buffer:
        return buffer._store().log.header(buffer._store().log.newest()).header["format"]


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1),
        (5, 3),
        (33, 47),
        (31, 9, 1),
        (1, 9, 31),
        (9, 31, 3),
        (3, 9, 31),
        (256, 256),
        (300, 400),
    ],
)
def test_every_bit_comes_back_here_and_in_plain_zarr(path, shape):
    given = images(6, shape)
    with dr.open(path, compression={"obs/depth": "depth"}) as buffer:
        buffer.extend({"obs": {"depth": given[:-1]}, "next_obs": {"depth": given[1:]}})
    assert np.array_equal(stored(path, "obs/depth"), given[:-1])
    assert np.array_equal(stored(path, "next_obs/depth"), given[1:])
    assert np.array_equal(zarr.open_group(path, mode="r")["obs/depth"][:6], given)
    assert health.verify(path).ok


def test_real_frames_are_four_times_smaller(path):
    given = np.load(dataset("kinect-depth") / "frames.npz")["depth"]
    with dr.open(path, compression={"obs/depth": "depth"}) as buffer:
        for frame in given:
            buffer.add(obs={"depth": frame})
    assert np.array_equal(stored(path, "obs/depth"), given)
    assert 4 * disk_use(path) <= given.nbytes


def test_alone_it_takes_the_16_bit_images_and_no_others(path):
    with dr.open(path, compression="depth") as buffer:
        with pytest.raises(dr.SchemaError, match="uint16"):
            buffer.extend({"rgb": images(2).astype(np.uint8)})
        buffer.extend({"far": images(2), "rgb": images(2).astype(np.uint8)})
        assert [field.compression for field in buffer.schema.values()] == ["depth", "auto"]


@pytest.mark.parametrize(
    "form", [((8, 8), "float32"), ((8,), "uint16"), ((None, 8), "uint16"), ((8, 8), "uint16", True)]
)
def test_other_fields_are_refused(form):
    with pytest.raises(dr.SchemaError, match="needs uint16 images"):
        dr.Field(*form, compression="depth")


def test_a_store_is_of_version_3_from_when_it_names_the_codec(path, tmp_path):
    dr.open(tmp_path / "empty", compression="depth").close()
    assert version(tmp_path / "empty") == 3
    with dr.open(path) as buffer:
        buffer.extend({"near": images(5)})
    assert version(path) == 2
    with dr.open(path) as buffer:
        field = dr.Field((24, 40), "uint16", compression="depth")
        buffer.add_field("far", field, fill=lambda batch: ~batch["near"])
    assert version(path) == 3
    assert np.array_equal(stored(path, "far"), ~images(5))


def test_rewrite_gives_the_codec_and_drops_it_with_the_dtype(path, tmp_path):
    with dr.open(path) as buffer:
        buffer.extend({"far": images(5)})
    cli("rewrite", path, tmp_path / "a", "--compression", "far=depth")
    cli("rewrite", tmp_path / "a", tmp_path / "b", "--cast", "far=float32")
    assert [version(tmp_path / name) for name in "ab"] == [3, 2]
    assert np.array_equal(stored(tmp_path / "b", "far"), images(5))


def test_repair_keeps_the_frames_beside_a_damaged_one(path):
    given = images(4, (200, 200))
    with dr.open(path, compression="depth") as buffer:
        buffer.extend({"far": given})
    (shard,) = (path / "far").glob("c.*")
    flip(shard, 0)  # Without the index, each chunk has to say where it ends.
    flip(shard, shard.stat().st_size - 100)
    assert not health.verify(path).ok
    health.repair(path, confirm=bool)
    assert np.array_equal(stored(path, "far"), given[:3])


def test_bytes_that_are_not_the_chunk_are_refused():
    codec, chunk = codecs.for_field("depth"), images(2)
    good = codec.encode(chunk)
    cut = (100).to_bytes(4, "little") + good[4:100]
    for bad in b"", b"\4\0\0\0", good[:-1], good + b"\0", cut, codec.encode(images(3)):
        assert not codec.decode(bad, np.empty_like(chunk))


def test_without_the_extra_the_error_names_it_and_nothing_passes_for_damage(
    path, tmp_path, monkeypatch
):
    with dr.open(path, compression="depth") as buffer:
        buffer.extend({"far": images(3), "tick": np.arange(3)})
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    depth._library.cache_clear()
    needs_extra = pytest.raises(dr.UsageError, match=r"diskreplay\[depth\]")
    with dr.open(path, "r") as buffer:
        assert buffer.get(buffer.ids(), fields="tick")["tick"].tolist() == [0, 1, 2]
        with needs_extra:
            buffer.sample(1)
    for check in health.verify, partial(health.repair, confirm=bool):
        with needs_extra:
            check(path)
    with dr.open(tmp_path / "new", compression="depth") as buffer, needs_extra:
        buffer.add(far=images(1)[0])


def test_in_a_bucket(tmp_path):
    url = f"memory://{tmp_path.name}/store"
    with dr.open(url, compression="depth") as buffer:
        buffer.extend({"far": images(5, (200, 200))})
    assert np.array_equal(stored(url, "far"), images(5, (200, 200)))
    assert health.verify(url).ok
