"""The store that a killed writer of release 2.0 left, and could not open again: how it was made.

Its prioritized index more than doubled between two commits. Run from a clone of 2.0, this file made
outgrown-2.0.zip, which is never made again.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import diskreplay as dr

ARCHIVE = Path(__file__).resolve().parent / "outgrown-2.0.zip"
STEPS = 270_000


def add(buf, start, stop):
    ticks = np.arange(start, stop)
    buf.extend({"tick": (ticks % 251).astype("uint8")}, priority=ticks % 3 + 1)


def write_and_die(path):
    """`next.json` has the batch that the writer drew after its checkpoint."""
    schema = {"tick": dr.Field((), "uint8", compression="zstd")}
    buf = dr.open(
        f"{path}/store", sampler=dr.Prioritized(), schema=schema, seed=0, flush_every=None
    )
    add(buf, 0, 70_000)
    buf.flush()
    add(buf, 70_000, STEPS)
    buf.checkpoint("here")
    batch = buf.sample(32)
    Path(path, "next.json").write_text(json.dumps([batch.ids.tolist(), batch.weights.tolist()]))
    os.kill(os.getpid(), signal.SIGKILL)


def make(path):
    assert subprocess.call([sys.executable, __file__, path]) == -signal.SIGKILL
    (path / "store/_log/lock").write_text("process 4242 on host")
    reserve = path / "store/_log/reserve"
    reserve.write_bytes(bytes(reserve.stat().st_size))  # Its noise would not compress.
    shutil.make_archive(str(ARCHIVE)[:-4], "zip", path)


if __name__ == "__main__":
    assert dr.__version__ == "2.0.0" and not ARCHIVE.exists(), "the killed store is frozen"
    if sys.argv[1:]:
        write_and_die(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        make(Path(folder))
