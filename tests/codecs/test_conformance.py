"""What every codec must do. A new one is added to `EXACT` or `LOSSY`."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr

import diskreplay as dr
from diskreplay import codecs
from diskreplay.codecs import h264
from diskreplay.storage import shard
from diskreplay.storage.array import ArraySpec
from tests.codecs.scenes import assert_like, scene

EXACT = [None, "zstd", "blosc", "delta"]
LOSSY = ["jpeg", dr.Jpeg(95), "h264", dr.H264(crf=16, group=4)]
every_codec = pytest.mark.parametrize("name", EXACT + LOSSY, ids=str)


def sparse(rows, size, dtype="uint8"):
    """Rows that each differ from the one before in a few places."""
    rng = np.random.default_rng(0)
    values = np.tile(rng.integers(0, 4, size), (rows, 1))
    for row in range(rows if size else 0):
        values[row:, rng.integers(0, size, 3)] = rng.integers(0, 100, 3)
    return values.astype(dtype)


def encoded(name, chunk):
    codec = codecs.for_field(name).fitted(chunk)
    return codec, codec.encode(chunk)


def decoded(codec, stored, like, rows=None):
    out = np.full_like(like, 7)
    assert codec.decode(stored, out, rows)
    return out


CHUNKS = {
    "sparse": sparse(8, 7056),
    "odd size": sparse(8, 1003),
    "one row": sparse(1, 999),
    "under a word": sparse(64, 3),
    "many rows": sparse(128, 200),
    "floats": sparse(8, 500, "float32"),
    "noise": np.random.default_rng(1).integers(0, 256, (8, 2000), np.uint8),
    "far apart": np.pad(np.arange(4, dtype=np.uint8)[:, None], ((0, 0), (600_000, 3))),
}


@pytest.mark.parametrize("kind", CHUNKS)
@pytest.mark.parametrize("name", EXACT)
def test_an_exact_codec_gives_back_every_byte_from_python_and_from_kernels(name, kind, path):
    chunk = CHUNKS[kind]
    codec, stored = encoded(name, chunk)
    assert np.array_equal(decoded(codec, stored, chunk), chunk)

    spec = ArraySpec("x", chunk.dtype.name, chunk.shape[1:], codec, len(chunk), len(chunk))
    content = np.frombuffer(b"".join(shard.encode_shard(spec, chunk)[0]), np.uint8)
    assert np.array_equal(shard.decode_chunk(spec, content[shard.body_start(spec) :]), chunk)

    with dr.open(path, compression={"x": name}) as buffer:
        ids = buffer.extend({"x": chunk})
    with dr.open(path, "r") as buffer:
        for rows in np.random.default_rng(2).integers(0, len(chunk), (4, 3)):
            assert np.array_equal(buffer.get(ids[rows])["x"], chunk[rows])


@pytest.mark.parametrize(
    "shape", [(48, 64, 3), (33, 47, 3), (3, 40, 31), (31, 32), (32, 33, 1), (1, 32, 32)], ids=str
)
@pytest.mark.parametrize("name", LOSSY, ids=str)
def test_a_lossy_codec_takes_every_kind_of_picture(name, shape):
    chunk = scene(8, shape)
    assert_like(decoded(*encoded(name, chunk), chunk), chunk)


@pytest.mark.parametrize("shape", [(1, 1), (1, 1, 3), (2, 300, 3), (300, 1)], ids=str)
@pytest.mark.parametrize("name", LOSSY, ids=str)
def test_a_lossy_codec_takes_the_smallest_pictures(name, shape):
    chunk = np.full((2, *shape), 90, np.uint8)
    assert_like(decoded(*encoded(name, chunk), chunk), chunk)


@every_codec
def test_the_rows_asked_for_equal_those_of_the_whole_chunk(name):
    chunk = scene(8)
    codec, stored = encoded(name, chunk)
    whole = decoded(codec, stored, chunk)
    for rows in [0], [7], [2, 5]:
        assert np.array_equal(decoded(codec, stored, chunk, rows)[rows], whole[rows])


@every_codec
def test_a_chunk_states_its_size_and_its_codec_survives_json(name):
    chunk = scene(8)
    codec, stored = encoded(name, chunk)
    followed = np.frombuffer(stored + b"what follows", np.uint8)
    assert codec.stored_size(followed, chunk.nbytes) == len(stored)
    again = codecs.from_json(json.loads(json.dumps(codec.to_json())))
    assert np.array_equal(decoded(again, stored, chunk), decoded(codec, stored, chunk))


@every_codec
def test_bytes_of_another_chunk_are_refused_and_damaged_ones_never_crash(name):
    chunk = sparse(8, 32 * 32).reshape(8, 32, 32)
    codec, stored = encoded(name, chunk)
    for wrong in b"", stored[:-1], stored[:9]:
        assert not codec.decode(wrong, np.empty_like(chunk))
    assert not codec.decode(stored, np.empty((4, 32, 32), np.uint8))
    rng = np.random.default_rng(3)
    for _ in range(100):
        damaged = bytearray(stored)
        damaged[rng.integers(len(stored))] ^= 1 << rng.integers(8)
        codec.decode(bytes(damaged), np.empty_like(chunk))
    assert np.array_equal(decoded(codec, stored, chunk), decoded(*encoded(name, chunk), chunk))


@every_codec
def test_threads_share_a_codec(name):
    chunks = [scene(8, start=start) for start in range(8)]
    codec = codecs.for_field(name).fitted(chunks[0])

    def round_trip(chunk):
        return decoded(codec, codec.encode(chunk), chunk)

    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(round_trip, chunks)), list(map(round_trip, chunks)))


def test_h264_gives_the_same_bytes_on_any_cpu(monkeypatch):
    chunk = scene(8)
    usual = bytes(codecs.for_field("h264").fitted(chunk).encode(chunk))
    monkeypatch.setattr(h264, "_X264_PARAMS", h264._X264_PARAMS + ":asm=0")
    assert bytes(codecs.for_field("h264").fitted(chunk).encode(chunk)) == usual


@every_codec
def test_zarr_reads_what_the_store_reads(name, path):
    with dr.open(path, compression={"camera": name}) as buffer:
        ids = buffer.extend({"camera": scene(21)})
        buffer.flush()
        ours = buffer.get(ids)["camera"]
    group = zarr.open_group(path, mode="r")
    assert np.array_equal(group["camera"][:][group["_index/live"][:]], ours)
    assert_like(ours, scene(21))


def test_delta_is_small_where_little_changes_and_no_larger_where_all_does():
    sizes = {
        (name, kind): len(encoded(name, CHUNKS[kind])[1])
        for name in ("zstd", "delta")
        for kind in ("sparse", "noise")
    }
    assert sizes["delta", "sparse"] < sizes["zstd", "sparse"] / 5
    assert sizes["delta", "noise"] <= sizes["zstd", "noise"]
