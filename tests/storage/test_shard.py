import hashlib
import struct

import google_crc32c
import numpy as np
import pytest

import diskreplay as dr
from diskreplay import codecs
from diskreplay.storage import shard
from diskreplay.storage.array import ArraySpec

ROWS = np.arange(30, dtype="<i2").reshape(10, 3)


@pytest.fixture(params=[None, "zstd"])
def spec(request):
    return ArraySpec("x", "int16", (3,), codecs.for_field(request.param), 4, 16)


def encoded(spec, rows=ROWS):
    parts, size, digest = shard.encode_shard(spec, rows)
    return np.frombuffer(b"".join(parts), np.uint8), shard.Shard(0, size, digest)


def read(spec, listed, content):
    """Each chunk's rows, or None if it is damaged."""
    edges = shard.read_edges("x/c.0", spec, listed, content)
    return [shard.decode_chunk(spec, chunk) for chunk in np.split(content, edges)[1:-1]]


def test_the_bytes_are_those_that_the_format_specifies():
    content, listed = encoded(ArraySpec("x", "int16", (3,), codecs.RAW, 4, 16))

    def with_crc(plain):
        return plain + struct.pack("<I", google_crc32c.value(plain))

    padded = ROWS.tobytes() + bytes(12)
    body = b"".join(with_crc(padded[at : at + 24]) for at in (0, 24, 48))
    index = struct.pack("<8q", 100, 28, 128, 28, 156, 28, -1, -1)
    assert content.tobytes() == with_crc(index) + hashlib.sha256(body).digest() + body
    assert listed == (0, 184, hashlib.sha256(body).hexdigest())


@pytest.mark.parametrize("count", [1, 4, 10])
def test_rows_come_back_and_the_last_chunk_is_padded(spec, count):
    content, listed = encoded(spec, ROWS[:count])
    rows = np.concatenate(read(spec, listed, content))
    assert rows.tolist() == ROWS[:count].tolist() + [[0, 0, 0]] * (-count % 4)


def test_a_flip_of_any_byte_is_noticed(spec):
    content, listed = encoded(spec)
    shard.verify_shard("x/c.0", spec, listed, content)
    for at in range(len(content)):
        damaged = content.copy()
        damaged[at] ^= 0x10
        with pytest.raises(dr.CorruptionError, match=r"x/c\.0 is damaged"):
            shard.verify_shard("x/c.0", spec, listed, damaged)
        if at >= shard.body_start(spec):
            assert sum(chunk is None for chunk in read(spec, listed, damaged)) == 1


def test_a_hole_is_no_chunk(spec):
    for size in 0, 4, 28:
        assert shard.decode_chunk(spec, np.zeros(size, np.uint8)) is None


def test_only_the_committed_shard_is_accepted(spec):
    (content, listed), (other, _) = encoded(spec), encoded(spec, ROWS + 1)
    with pytest.raises(dr.CorruptionError, match="not the shard that was committed"):
        read(spec, listed, other)
    with pytest.raises(dr.CorruptionError, match="does not match its size"):
        read(spec, listed._replace(size=listed.size + 1), content)
    with pytest.raises(dr.CorruptionError, match=f"not {listed.size}"):
        shard.verify_shard("x/c.0", spec, listed, content[:-1])
