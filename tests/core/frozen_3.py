"""The stores of format version 3 that every later release must open, and how they are made.

`python -m tests.core.frozen_3` made format-3.zip and format-3.json. They are never made again.
Every value follows from its step's `t`. All but "rig" were copied while open, with a tail.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

import diskreplay as dr
from tests.core.frozen_2 import freeze
from tests.support import cli

ARCHIVE = Path(__file__).parent / "format-3.zip"
DRAWS = Path(__file__).parent / "format-3.json"

LABEL = dr.Field((), str, mutable=True)
NOTES = 3000  # Enough different texts to lie in page files.


def takes(t):
    depth = 500 + 7 * np.asarray(t)[:, None, None] + np.arange(18)[:, None] * np.arange(20)
    return {"t": t, "obs": {"depth": depth.astype(np.uint16)}}


def label_of(t):
    return ["", "grasp", "lâcher"][t // 4 % 3]


def record(path, starts, fps):
    with dr.open(path, compression={"obs/depth": "depth"}, seed=1) as buf:
        buf.update_metadata({"fps": fps})
        for start in starts:
            buf.add_episode(takes(np.arange(start, start + 10)))


def make_master(folder):
    """A merge, an append at another rate, a deleted take, labels, a view, and a crashed take."""
    first, rig, master = (folder / "live" / name for name in ("first", "rig", "master"))
    record(first, [0, 10], 30)
    record(rig, [20, 30], 10)
    assert not cli("merge", first, master).returncode
    assert not cli("merge", rig, master, "--append").returncode
    freeze(folder, "rig")
    with dr.open(master, flush_every=None) as buf:
        buf.add_field("subtask", LABEL, fill="")
        buf.checkpoint("unlabelled")
        buf.update(buf.ids(), subtask=[label_of(t) for t in range(40)])
        buf.delete_episodes([2])
        buf.extend(takes(np.arange(40, 46)) | {"subtask": [label_of(t) for t in range(40, 46)]})
        grasps = buf.view(steps="subtask=grasp")
        grasps.sample(5)
        buf.flush()
        freeze(folder, "master")


def make_queue(folder):
    """Steps 0 to 9 are acknowledged, and 10 to 19 are used but not."""
    options = {"max_uses": 1, "acknowledge": "checkpoint", "schema": {"note": LABEL}}
    with dr.open(folder / "live/queue", seed=2, flush_every=None, **options) as buf:
        t = np.arange(NOTES)
        buf.extend({"t": t, "group": t // 5, "note": [f"note {each}" for each in t]})
        buf.compact()
        buf.sample_groups(2, "group", order="oldest")
        buf.checkpoint("model")
        buf.sample_groups(2, "group", order="oldest")
        buf.update([NOTES - 1], note="last")
        buf.flush()
        freeze(folder, "queue")


def draws(folder, name, mode):
    with dr.open(folder / name, mode, seed=9) as buf:
        view = buf.view(steps="subtask=grasp" if name == "master" else "note~7")
        return [source.sample(8)["t"].tolist() for source in (view, buf)]


CASES = [(name, mode) for name in ("master", "queue") for mode in "ra"]


def make(folder):
    make_master(folder)
    make_queue(folder)
    shutil.make_archive(str(ARCHIVE.with_suffix("")), "zip", folder / "frozen")
    expected = {}
    for case in CASES:
        shutil.unpack_archive(ARCHIVE, copy := folder / str(len(expected)))
        expected[" ".join(case)] = draws(copy, *case)
    DRAWS.write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    assert not ARCHIVE.exists(), "format version 3 is frozen"
    with tempfile.TemporaryDirectory() as made:
        make(Path(made))
