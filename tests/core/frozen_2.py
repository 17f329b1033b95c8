"""The stores of format version 2 that every later release must open: how they are made and read.

`python -m tests.core.frozen_2` made format-2.zip and format-2.json. They are never made again.
Every value follows from its step's id, `t`. All but "closed" were copied while open, with a tail.
"""

import json
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.connectors import CountCuriosity

ARCHIVE = Path(__file__).parent / "format-2.zip"
DRAWS = Path(__file__).parent / "format-2.json"

CODECS = {"obs/screen": "delta", "obs/wrist": dr.Jpeg(95), "obs/top": dr.H264(crf=12, group=4)}
METADATA = {"fps": 30, "dataset": {"features": {"obs/state": {"names": ["hip", "knée"]}}}}
MAX_BYTES = 100_000


def freeze(folder, name):
    unneeded = shutil.ignore_patterns("reserve", "lock")
    shutil.copytree(folder / "live" / name, folder / "frozen" / name, ignore=unneeded)


# "cameras" and "closed": codecs, and every kind of edit


def camera_obs(t):
    screen = np.tile(np.arange(18, dtype=np.uint8), (15, 1))
    screen[t % 15, t % 18] = 255
    shade = np.arange(17)[:, None, None] + np.arange(23)[:, None] + [0, 20, 40] + t * 23 % 161
    top, state = shade.astype(np.uint8), np.float32([t / 8, -t])
    return {"screen": screen, "wrist": top[:16, :, 1], "top": top, "state": state}


def raw_step(t):
    """Episodes have 20 steps."""
    step = {"obs": camera_obs(t), "next_obs": camera_obs(t + 1), "terminated": t % 20 == 19}
    return step | {"action": t, "note": f"étape {t % 6}", "spare": t / 2}


def edited_step(t):
    """With the fields that have no constant fill."""
    step = raw_step(t)
    step["obs"]["speed"], step["next_obs"]["speed"] = 2 * t, 2 * t + 2
    step["task"], step["spare"] = step.pop("note"), np.full(t % 3, t)
    return step


def make_cameras(folder):
    schema = {"value": dr.Field((), "float32", mutable=True)}
    options = {"schema": schema, "compression": CODECS, "seed": 2, "flush_every": None}
    with dr.open(folder / "live/cameras", **options) as buf:
        for t in range(60):
            buf.add(raw_step(t), value=t / 4)
        buf.checkpoint("raw", metadata={"edits": 0})
        buf.update_metadata(METADATA)
        buf.update_episodes([0, 2], {"success": True})
        buf.trim(1, 3, -4)
        buf.rename_field("note", "task")
        buf.drop_field("spare")

        def speeds(episode):
            return 2 * np.append(episode.ids, episode.ids[-1] + 1)

        def spares(episode):
            return [np.full(t % 3, t) for t in episode.ids]

        buf.add_field("obs/speed", dr.Field((), "int32"), fill=speeds)
        buf.add_field("spare", dr.Field((None,), "int16"), fill=spares)
        buf.add_field("lab", dr.Field((), str), fill="east")
        buf.add_field("gain", dr.Field((2,), "float16"), fill=[0.5, 2])
        buf.add_field("score", dr.Field((), "int8", mutable=True), fill=7)
        for t in range(60, 70):
            buf.add(edited_step(t), value=t / 4, lab="west")
        buf.update([5, 65], score=-1)
        buf.flush()
        freeze(folder, "cameras")
    (folder / "live/cameras").rename(folder / "live/closed")
    freeze(folder, "closed")


# "large" and "paged": a paged index, and the samplers' methods for many steps


def large_steps(t):
    """Four streams take turns, and their episodes have 50 steps."""
    obs = (t // 4 + t % 4 * 50) % 200
    steps = {"obs": obs, "next_obs": (obs + 1) % 200, "group": t // 400}
    return {name: np.uint8(v) for name, v in steps.items()} | {"terminated": t // 4 % 50 == 49}


def add_large(buf, start, stop):
    t = np.arange(start, stop).reshape(-1, 4)
    options = {"streams": [0, 1, "two", "three"], "priority": 1 + t % 5, "autoreset": "disabled"}
    return buf.add_rollout(large_steps(t), **options).tolist()


def make_large(folder, name="large", unit=1000):
    path, schema = folder / "live" / name, {"value": dr.Field((), "uint8", mutable=True)}
    options = {"capacity": 40 * unit, "sampler": dr.Prioritized(beta_steps=10), "schema": schema}
    with dr.open(path, seed=3, flush_every=None, **options) as buf:
        add_large(buf, 0, 40 * unit)
        buf.update_episodes(buf.episodes.ids(), {"day": 1})
        buf.update(buf.ids(), value=buf.ids() % 3)
        buf.sample(16)
        buf.compact()
        buf.checkpoint("early")
        add_large(buf, 40 * unit, 50 * unit)
        buf.update_priorities(np.arange(12 * unit, 40 * unit), 0.5)
        buf.compact()
    with dr.open(path, flush_every=None) as buf:
        add_large(buf, 50 * unit, 50 * unit + 20)
        buf.delete(range(20 * unit + 1, 20 * unit + 10))
        buf.update_priorities(np.arange(15, 45) * unit, 500)
        buf.update_episodes(buf.get([30 * unit]).episode_ids, {"day": None, "odd": [1]})
        buf.update([15 * unit], value=9)
        buf.flush()
        freeze(folder, name)


def make_paged(folder):
    """With pages this short, every table has several files, as in a store of millions of steps."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("diskreplay.index.index.SMALL_BYTES", 256)
        patch.setattr("diskreplay.storage.pages.PAGE_RECORDS", 8)
        patch.setattr("diskreplay.storage.pages.FILE_PAGES", 32)
        make_large(folder, "paged", unit=20)


# "online": limits on bytes and uses, a pooled pass, a connector, an autoreset and an actor


def online_steps(t):
    """Episodes have 10 steps. They are stored uncompressed, so no library decides their size."""
    obs, next_obs = (np.repeat(np.uint8(each % 251)[:, None], 200, 1) for each in (t, t + 1))
    return {"obs": obs, "next_obs": next_obs, "room": t % 7 // 2, "terminated": t % 10 == 9}


def make_online(folder):
    schema = {"obs": dr.Field((200,), "uint8", compression=None)}
    options = {"max_bytes": MAX_BYTES, "max_uses": 2, "sampler": dr.Epochs(pool="20kB")}
    with dr.open(folder / "live/online", schema=schema, seed=4, flush_every=None, **options) as buf:
        buf.use(CountCuriosity(field="room"))
        buf.extend(online_steps(np.arange(900)))
        buf.sample(12)
        for t in range(900, 930):
            buf.add_batch(online_steps(np.array([t])), streams=[t // 10], autoreset="next_step")
        for episode in 90, 90, 91:  # Each view makes one pass.
            buf.view(episodes=[episode]).sample(10)
        with buf.serve(folder / "socket") as server, dr.connect(server.address) as out:
            for t in range(930, 935):
                out.extend(online_steps(np.array([t])))
            out.flush()
            freeze(folder, "online")


# "reservoir": its generator, and the name of a sampler that is not stored


class Newest(dr.Sampler):
    def propose(self, n, size, rng):
        return np.full(n, size - 1)


def add_reservoir(buf, episodes):
    return [buf.add_episode({"action": 5 * each + np.arange(5)}) for each in episodes]


def make_reservoir(folder):
    options = {"capacity": 30, "eviction": dr.Reservoir("episode"), "sampler": Newest()}
    with dr.open(folder / "live/reservoir", seed=5, flush_every=None, **options) as buf:
        add_reservoir(buf, range(20))
        buf.flush()
        freeze(folder, "reservoir")


def go_on_online(buf):
    reset = buf.add_batch(online_steps(np.array([930])), streams=[92], autoreset="next_step")
    return [*reset.tolist(), *buf.extend(online_steps(np.arange(1000, 1100)))[::20].tolist()]


# By store and checkpoint: how a writer goes on, and the field that makes groups.
CASES = {
    ("cameras", None): (lambda buf: [buf.add(edited_step(t)) for t in range(70, 76)], "task"),
    ("cameras", "raw"): (lambda buf: [buf.add(raw_step(t)) for t in range(60, 66)], "note"),
    ("closed", None): (lambda buf: [buf.add(edited_step(t)) for t in range(70, 76)], "task"),
    ("large", None): (lambda buf: add_large(buf, 50_020, 50_028), "group"),
    ("large", "early"): (lambda buf: add_large(buf, 40_000, 40_008), "group"),
    ("paged", None): (lambda buf: add_large(buf, 1020, 1028), "group"),
    ("paged", "early"): (lambda buf: add_large(buf, 800, 808), "group"),
    ("online", None): (go_on_online, "room"),
    ("reservoir", None): (lambda buf: add_reservoir(buf, range(20, 30)), "action"),
}


def draws(folder, name, checkpoint, mode):
    """Open a store, go on with it if it is writable, and draw in each way."""
    go_on, by = CASES[name, checkpoint]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Newest")
        buf = dr.open(folder / name, mode, checkpoint=checkpoint, seed=9)
    with buf:
        found = {"added": go_on(buf) if mode == "a" else [], "oldest": buf.ids()[:8].tolist()}
        batches = {
            "steps": buf.sample(8, offsets={by: [-1, 1]}),
            "sequences": buf.sample_sequences(3, 2, burn_in=1, stride=2),
            "groups": buf.sample_groups(2, by, size=2, pad=True),
            "episode": buf.sample_episodes(1)[0],
            "view": buf.view(last=20).sample(4),
        }
    for kind, batch in batches.items():
        found[kind], found[f"{kind}, weights"] = batch.ids[:8].tolist(), batch.weights[:8].tolist()
    return found


def make(folder):
    for make_store in make_cameras, make_large, make_paged, make_online, make_reservoir:
        make_store(folder)
    shutil.make_archive(str(ARCHIVE.with_suffix("")), "zip", folder / "frozen")
    expected = {}
    for key in [(*case, mode) for case in CASES for mode in "ra"]:
        shutil.unpack_archive(ARCHIVE, copy := folder / str(len(expected)))
        expected[" ".join(map(str, key))] = draws(copy, *key)
    DRAWS.write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    assert not ARCHIVE.exists(), "format version 2 is frozen"
    with tempfile.TemporaryDirectory() as made:
        make(Path(made))
