"""The store of format version 1 that every later release must open: how it was made and is read.

`python -m tests.core.frozen` made format-1.zip and format-1.json. They are never made again; a new
format version gets files of its own.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

import diskreplay as dr
from diskreplay.connectors import EuclideanCuriosity

ARCHIVE = Path(__file__).parent / "format-1.zip"
DRAWS = Path(__file__).parent / "format-1.json"
SCHEMA = {
    "edges": dr.Field((None, 2), "int16"),
    "depth": dr.Field((6,), "uint16", compression="blosc"),
    "value": dr.Field((), "float32", mutable=True),
}


def step(t):
    """Step t of two interleaved streams. Every value follows from t."""

    def obs(t):
        return {"image": np.full((12, 12), t % 251, np.uint8), "state": np.float32([t / 8, t % 5])}

    return {
        "obs": obs(t),
        "action": t,
        "reward": t % 3 / 2,
        "next_obs": obs(t + 2),
        "terminated": t % 23 == 22,
        "truncated": t % 37 == 36,
        "edges": np.full((t % 4, 2), t),
        "note": f"étape {t % 6}",
        "depth": np.arange(6) * t,
    }


def add(buf, times):
    return [buf.add(step(t), stream=("left", 7)[t % 2], priority=1.0 + t % 4) for t in times]


def draws(path, checkpoint):
    """Resume the store, go on with its open episodes, and draw in each way."""
    with dr.open(path, checkpoint=checkpoint) as buf:
        buf.use(EuclideanCuriosity(memory=4, field="obs/state"))
        times = range(120, 126) if checkpoint else range(200, 206)
        found = {"added": add(buf, times), "episodes": buf.episodes.ids().tolist()}
        batches = {
            "steps": buf.sample(8, stack=2, n_step=2),
            "sequences": buf.sample_sequences(2, 3),
            "groups": buf.sample_groups(2, "note", size=2),
        }
    for name, batch in batches.items():
        found[name] = batch.ids.tolist()
        inexact = batch.weights, batch["intrinsic_reward"], batch["value"]
        found[f"{name}, inexact"] = np.concatenate([each.ravel() for each in inexact]).tolist()
    return found


def make(folder):
    """It is copied while open, so that it has segments, a tail, a snapshot and deltas."""
    options = {"capacity": 150, "sampler": dr.Prioritized(beta_steps=10), "schema": SCHEMA}
    with dr.open(folder / "live", seed=1, flush_every=None, **options) as buf:
        buf.use(EuclideanCuriosity(memory=4, field="obs/state"))
        add(buf, range(120))
        buf.update(buf.ids(), value=buf.ids() / 4)
        buf.compact()
        buf.checkpoint("early", metadata={"updates": 3})
        add(buf, range(120, 180))
        buf.sample(16)
    with dr.open(folder / "live", flush_every=None) as buf:
        buf.use(EuclideanCuriosity(memory=4, field="obs/state"))
        add(buf, range(180, 200))
        buf.delete([100, 101])
        buf.flush()
        unneeded = shutil.ignore_patterns("reserve", "lock")
        shutil.copytree(folder / "live", folder / "store", ignore=unneeded)
    shutil.make_archive(str(ARCHIVE.with_suffix("")), "zip", folder / "store")
    expected = {}
    for name in ("newest", "early"):
        shutil.unpack_archive(ARCHIVE, folder / name)
        expected[name] = draws(folder / name, None if name == "newest" else name)
    DRAWS.write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    assert not ARCHIVE.exists(), "format version 1 is frozen"
    with tempfile.TemporaryDirectory() as folder:
        make(Path(folder))
