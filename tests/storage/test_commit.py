import numpy as np
import pytest

import diskreplay as dr
from diskreplay.storage import commit
from diskreplay.storage.commit import Blob, Commit

HEADER = {"number": 3, "base": 1}
NOISE = np.random.default_rng(0).bytes(100)


def encoded(blobs, header=HEADER):
    return np.frombuffer(b"".join(commit.encode(header, blobs).parts), np.uint8)


def test_blobs_come_back_and_are_compressed_only_where_that_helps():
    plain = {"zeros": bytes(1000), "noise": NOISE, "empty": b""}
    blobs = {name: Blob(content) for name, content in plain.items()}
    read = Commit("c", encoded(blobs | {"kept": Blob(bytes(1000), compress=False)}))
    assert {name: read.blob(name).tobytes() for name in plain} == plain
    assert read.sizes("zeros")[0] < 100
    assert (read.sizes("noise"), read.sizes("kept")) == ((100, 100), (1000, 1000))
    assert (read.header["number"], read.is_snapshot, read.has("other")) == (3, False, False)


def test_the_header_can_be_read_without_the_blobs():
    content = encoded({"noise": Blob(NOISE)})
    assert commit.header_end("c", content[:64]) == len(content) - len(NOISE)
    assert Commit("c", content[: -len(NOISE)]).digest == Commit("c", content).digest


def test_any_flip_cut_or_added_byte_is_noticed():
    content = encoded({"zeros": Blob(bytes(1000)), "noise": Blob(NOISE)})
    Commit("c", content).verify()
    flips = (content ^ (np.arange(len(content)) == at) for at in range(len(content)))
    cuts = (content[:length] for length in range(len(content)))
    for damaged in *flips, *cuts, np.append(content, np.uint8(0)):
        with pytest.raises(dr.CorruptionError, match="c is damaged"):
            Commit("c", damaged).verify()


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(dr.UsageError, match=r"version 99.*upgrade"):
        Commit("c", encoded({}, HEADER | {"format": 99}))
