"""Imports spoiled datasets, under a cap on memory and time: `python -m tests.formats.fuzz SEED N`.

Each is spoiled inside its checksums and compression, so that the damage reaches our own parsers.
It prints what raised anything but `dr.Error`, and fails if anything did.
"""

import base64
import io
import json
import os
import pickle
import random
import re
import resource
import shutil
import signal
import struct
import sys
import tempfile
import traceback
import warnings
import zipfile
from collections import Counter
from pathlib import Path

import lz4.frame
import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import diskreplay as dr
from diskreplay.formats import export_dataset, import_dataset
from tests.formats import test_csv, test_rlds, test_rllib
from tests.formats.support import write_hdf5, write_npz
from tests.support import episode

MEMORY, SECONDS = 2**30, 30
ODD_BYTES = [b"\xff" * 8, b"\0" * 4, b"\x80", b'"', b"\n", b",", b"-", b"[" * 99, b"9" * 12]
ODD_VALUES = [None, -1, 0, 2**31, 2**70, 1e308, float("nan"), "", "../x", [], {}, [[1], 2], True]
TOKEN = re.compile(rb'"[^"\\]*"|-?\d+(?:\.\d+)?|\[[^\[\]{}]*\]|true|false|null')
NAMES = ["obs", "obs/a", "next_obs", "actions", "action/b", "rewards", "done", "timeouts", "x"]
NAMES += ["episode_ends", "episode", "is_first", "discount", "indices", "acts", "terminal", "t"]
PLACES = ["{k}", "traj_{n}/{k}", "data/demo_{n}/{k}", "{k}_{n}", "a/b{n}/{k}"]


def spoiled(content, rng):
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, tokens = rng.randrange(len(content) + 1), list(TOKEN.finditer(content))
        if tokens and rng.random() < 0.6:
            start, stop = rng.choice(tokens).span()
            content = content[:start] + json.dumps(rng.choice(ODD_VALUES)).encode() + content[stop:]
        else:
            new = rng.choice([rng.randbytes(1), rng.choice(ODD_BYTES), b"", content[at // 2 : at]])
            content = content[:at] + new + content[at + rng.choice([len(new), 0, 3]) :]
    return content


def csv(folder, rng):
    text = rng.choice([text for text in test_csv.SAVED.values() if isinstance(text, str)])
    (folder / "a.csv").write_bytes(spoiled(text.encode(), rng))


def json_lines(folder, rng):
    lines = "\n".join(json.dumps(test_rllib.batch(n, 0, 3, "terminateds")) for n in range(2))
    (folder / "a.json").write_bytes(spoiled(lines.encode(), rng))


def pickles(folder, rng):
    content = spoiled(pickle.dumps({"a": np.eye(3)}, rng.choice([3, 5])), rng)
    packed = base64.b64encode(lz4.frame.compress(content)).decode()
    test_rllib.write(folder / "a.json", test_rllib.batch(0, 0, 3, extra=packed))


def packed_episodes(folder, rng):
    def array(rows):
        return {b"nd": True, b"type": "<i8", b"shape": [rows], b"data": bytes(8 * rows)}

    state = {"id_": "a", "t": 2, "t_started": 0, "is_terminated": True, "is_truncated": False}
    for key, rows in {"observations": 3, "actions": 2, "rewards": 2}.items():
        state[key] = {"data": array(rows), "lookback": 0, "finalized": True}
    pq.write_table(pa.table({"item": [spoiled(msgpack.packb(state), rng)]}), folder / "a.parquet")


def tfrecords(folder, rng):
    shard = test_rlds.write_shard(folder)
    example = test_rlds.record(1)[12:-4]
    if rng.random() < 0.3:
        spoil_one(shard.parent.glob("*.json"), rng)
    else:
        example = spoiled(example, rng)
    length = struct.pack("<Q", len(example))
    shard.write_bytes(test_rlds.checked(length) + test_rlds.checked(example))


def npy(folder, rng):
    with zipfile.ZipFile(folder / "a.npz", "w") as archive:
        for name in ("obs", "action", "episode_ends"):
            np.save(content := io.BytesIO(), np.array([1, 3]) if name[0] == "e" else np.eye(3))
            whole = content.getvalue()
            archive.writestr(f"{name}.npy", spoiled(whole, rng) if rng.random() < 0.4 else whole)


def layouts(folder, rng):
    place, columns = rng.choice(PLACES), {}
    names = rng.sample(NAMES, rng.randint(1, 6))
    for number in range(rng.randint(1, 3)):
        for name in names:
            shape = rng.choice([(4,)] * 9 + [(5,), (4, 2), (), (0,), (1,), (4, 0), (2, 4)])
            values = np.array(rng.choices([0, 0, 1, 2, 4, -1], k=int(np.prod(shape)))).reshape(
                shape
            )
            columns[place.format(n=number, k=name)] = values.astype(rng.choice("qqfd?SD"))
    try:
        rng.choice([write_hdf5, write_npz])(folder / "a.npz", columns)
    except (OSError, TypeError, ValueError):  # HDF5 refuses a name that is also a group.
        write_npz(folder / "a.npz", columns)


def descriptions(folder, rng):
    """The JSON that describes a Minari, LeRobot or zarr dataset."""
    format = rng.choice(["minari", "lerobot", "zarr"])
    if not (original := folder.parent / format).exists():
        with dr.open(folder.parent / f"{format}-store") as buffer:
            buffer.add_episode(episode(0, 4))
            export_dataset(buffer, original, format)
    shutil.copytree(original, folder, dirs_exist_ok=True)
    spoil_one([file for kind in ("*.json*", ".z*") for file in folder.rglob(kind)], rng)


def spoil_one(files, rng):
    file = rng.choice(sorted(files))
    file.write_bytes(spoiled(file.read_bytes(), rng))


KINDS = [csv, json_lines, pickles, packed_episodes, tfrecords, npy, layouts, descriptions]


def outcome(kind, seed, root):
    folder, rng = root / "source", random.Random(seed)
    for old in (folder, root / "store"):
        shutil.rmtree(old, ignore_errors=True)
    folder.mkdir()
    kind(folder, rng)
    options = {name: rng.random() < 0.2 for name in ("complete_only", "derive_next_obs")}
    signal.alarm(SECONDS)  # Its default action ends the process.
    try:
        import_dataset(folder, root / "store", **options)
    except dr.Error:
        return "refused"
    except Exception:
        print(kind.__name__, seed, traceback.format_exc(-3))
        return "failed"
    finally:
        signal.alarm(0)
    return "imported"


def cap_memory():
    """Beyond what the libraries have reserved by now."""
    used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (used + MEMORY, used + MEMORY))


def main(first, count):
    warnings.simplefilter("ignore")
    os.fsync = lambda descriptor: None
    counts = Counter()
    with tempfile.TemporaryDirectory() as root:
        write_npz(sound := Path(root, "sound.npz"), {"action": np.arange(3)})
        import_dataset(sound, Path(root, "store"))  # Libraries load before memory is capped.
        if sys.platform == "linux":
            cap_memory()
        for kind in KINDS:
            own = Counter(outcome(kind, seed, Path(root)) for seed in range(first, first + count))
            print(kind.__name__, dict(own), flush=True)
            counts += own
    return counts["failed"] > 0 or not (counts["refused"] and counts["imported"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
