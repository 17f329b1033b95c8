"""RLDS that follows its specification, which the public sample does not."""

import io
import json
import struct
import zlib

import google_crc32c
import numpy as np
import pytest
from PIL import Image

import diskreplay as dr
from diskreplay.formats import import_dataset
from tests.formats.support import endings, imported, mentions, same, sizes

STATES = np.arange(8).reshape(4, 2) / 3
DEPTHS = np.arange(4 * 6, dtype=np.uint16).reshape(4, 2, 3) * 1000
ACTIONS = np.array([-1, 2**40, 300, 0])


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def feature(values):
    if isinstance(values[0], bytes):
        return field(1, b"".join(field(1, value) for value in values))
    if isinstance(values[0], float):
        return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
    return field(3, field(1, b"".join(map(varint, values))))


def checked(content):
    crc = google_crc32c.value(content)
    return content + struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def record(terminal):
    steps = {
        "observation/state": [zlib.compress(row.tobytes()) for row in STATES],
        "observation/depth": [png(depth) for depth in DEPTHS],
        "action": ACTIONS.tolist(),
        "reward": [0.0, 0.5, 1.0, float(terminal)],
        "is_last": [0, 0, 0, 1],
        "is_terminal": [0, 0, 0, terminal],
    }
    entries = (field(1, f"steps/{k}".encode()) + field(2, feature(v)) for k, v in steps.items())
    example = field(1, b"".join(field(1, entry) for entry in entries))
    return checked(struct.pack("<Q", len(example))) + checked(example)


def group(**features):
    return {"featuresDict": {"features": features}}


def leaf(dtype, *shape, kind="tensor", **more):
    return {kind: {"dtype": dtype, "shape": {"dimensions": list(map(str, shape))}, **more}}


@pytest.fixture
def shard(tmp_path):
    return write_shard(tmp_path)


def write_shard(tmp_path):
    (folder := tmp_path / "arm").mkdir()
    seen = group(
        state=leaf("float64", 2, encoding="zlib"), depth=leaf("uint16", 2, 3, 1, kind="image")
    )
    flags = {"is_last": leaf("bool"), "is_terminal": leaf("bool")}
    step = group(observation=seen, action=leaf("int64"), reward=leaf("float32"), **flags)
    (folder / "features.json").write_text(json.dumps(group(steps={"sequence": {"feature": step}})))
    (folder / "dataset_info.json").write_text(
        '{"splits": [{"name": "train", "shardLengths": ["2"]}]}'
    )
    (file := folder / "arm-train.tfrecord-00000-of-00001").write_bytes(record(0) + record(1))
    return file


def test_the_last_row_is_the_final_observation(shard, path):
    report, episodes = imported(shard.parent, path)
    assert endings(episodes) == ["truncated", "terminated"]
    same(episodes[1]["obs/state"], STATES[:-1])
    same(episodes[1]["next_obs/depth"], DEPTHS[1:, ..., None])
    same(episodes[1]["action"], ACTIONS[:-1])
    assert episodes[1].metadata == {"split": "train", "last_row": {"reward": 1.0}}
    assert mentions(report, "--last-row step", ": 1")


def test_the_last_row_can_be_kept_as_a_step(shard, path):
    _, episodes = imported(shard, path, last_row="step")
    assert episodes[1]["reward"].tolist() == [0, 0.5, 1, 1] and "next_obs" not in episodes[1]
    assert endings(episodes) == ["truncated", "terminated"]


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-20] + b"?" + b[-19:]])
def test_a_damaged_record_is_never_imported(shard, path, damage):
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(dr.UsageError, match=f"at byte {len(record(0))}.*--complete-only"):
        import_dataset(shard.parent, path)
    assert sizes(imported(shard.parent, path, complete_only=True)[1]) == [3]
