"""The pickles and saves of release 1.0 that every later release must load, and how each is used.

`PYTHONPATH=A_CLONE_OF_1.0 python tests/core/saves.py` made saves-1.0.zip. It is never made again.
"""

import contextlib
import gc
import json
import os
import pickle
import pickletools
import pkgutil
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np

import diskreplay as dr
from diskreplay import connectors, formats, health
from tests.support import ROOT, stay_on_loopback

ARCHIVE = Path(__file__).resolve().parent / "saves-1.0.zip"
FOLDER = "/saves"  # The frozen pickles name their stores as if they were here.


def moved(pickled, old, new):
    """The same pickle with another folder in its text. Frames, which are optional, are left out."""
    operations, result = list(pickletools.genops(pickled)), b""
    stops = [start for _, _, start in operations[1:]] + [len(pickled)]
    for (operation, argument, start), stop in zip(operations, stops, strict=True):
        if isinstance(argument, str) and argument.startswith(str(old)):
            text = (str(new) + argument.removeprefix(str(old))).encode()
            result += pickle.BINUNICODE + len(text).to_bytes(4, "little") + text
        elif operation.name != "FRAME":
            result += pickled[start:stop]
    return result


def walk(start):
    """An episode of 6 steps, whose actions count up from `start`."""
    at = np.arange(start, start + 7, dtype=np.float32)[:, None]
    return {
        "obs": {"achieved_goal": at, "desired_goal": -at},
        "action": np.arange(start, start + 6),
        "reward": np.ones(6, np.float32),
        "terminated": np.arange(6) == 5,
    }


def filled(path, first, **options):
    buf = dr.open(path, seed=first, flush_every=None, **options)
    for start in range(first, first + 30, 10):
        buf.add_episode(walk(start), metadata={"start": start})
    return buf


def taught(connector, buf):
    for episode in buf.episodes:
        connector.observe(episode)
    return connector


def core_things(folder):
    """One of each kind of object that needs no extra, each in the middle of its work."""
    a = filled(folder / "stores/0", 0, sampler=dr.Prioritized(beta_steps=9), capacity=99)
    b = filled(folder / "stores/1", 100, sampler=dr.Epochs())
    hindsight = a.use(connectors.HindsightGoals(seed=3))
    a.use(taught(connectors.CountCuriosity(2.0), a))
    a.checkpoint("early")
    b.flush()
    many = dr.open_many(str(folder / "stores"), sampler=dr.Epochs(), seed=1)
    many.use(connectors.HindsightGoals("final"))
    mix = dr.mix([a.view(last=12), a], [1, 3])
    sources = {
        "buffer": a,
        "checkpoint": dr.open(a.url, "r", checkpoint="early"),
        "view": b.view(episodes=[0, 2]).view(last=8),
        "set": many,
        "view of a set": many.view(last=12),
        "mix": mix,
        "mix of a set": dr.mix([many, many.view(last=12)]),
        "view of a mix": mix.view(last=8),
    }
    for source in sources.values():
        source.sample(3)
    states, queue = connectors.StateBuffer(np.zeros(2), 0.5), connectors.ActionQueue(np.cumsum, 2)
    states({"obs": 1}, "left"), states.record([1.0, 2.0], 0.25, "left")
    return sources | {
        "episodes": a.episodes,
        "episodes of a set": many.episodes,
        "batch": a.get([1, 7], n_step=2, gamma=0.5, offsets={"action": [0, 9]}),
        "episode": a.episodes[1],
        "options": [
            dr.Fifo(),
            dr.Reservoir("episode"),
            dr.Uniform(),
            dr.Prioritized(0.5, 0.25, 0.125, 7, "batch"),
            dr.Epochs(),
            dr.Field((None, 2), "int16", compression="blosc"),
            dr.Field((), "float32", mutable=True),
        ],
        "reports": [
            health.Report(
                "run", faults=[health.Fault("obs", "gone", [1])], lost=health.Loss(2, [[0, 1]])
            ),
            formats.Report("npz", 1, 6, ["obs"], ["a note"], 0, 0),
        ],
        "errors": [
            dr.SchemaError("no field"),
            dr.StorageError(28, "no room"),
            raised(lambda: a.view(episodes=[9])),
        ],
        "euclidean": scored(taught(connectors.EuclideanCuriosity(0.5, 2), a)),
        "count": scored(taught(connectors.CountCuriosity(bin_size=4), a)),
        "normalizer": scored(taught(connectors.NormalizeObservations(), a)),
        "hindsight": hindsight,
        "state buffer": states,
        "action queue": queue,
    }


def torch_things(folder):
    from diskreplay.integrations.torch import IterableReplayDataset, ReplayDataset

    source = filled(folder / "torch", 200)
    return {
        "dataset": ReplayDataset(source, stack=2),
        "dataset of sequences": ReplayDataset(source.view(last=9), length=3),
        "iterable dataset": IterableReplayDataset(source, 4, batches=2, n_step=2),
    }


def raised(call):
    try:
        call()
    except dr.Error as error:
        return error


def scored(connector):
    connector({"obs": walk(3)["obs"]})
    return connector


def outcome(thing):
    """What using a thing gives, as JSON."""
    return json.loads(json.dumps(_use(thing), default=_plain))


def _use(thing):
    if isinstance(thing, list):
        return [_use(each) for each in thing]
    if isinstance(thing, dr.Buffer | dr.View | dr.Many | dr.Mix):
        # A copy's own draws are random by design, and those of a seeded view are not.
        own, seeded = thing.sample(40), thing.view(seed=5).sample(6, n_step=2)
        return [thing.ids(), np.isin(own.ids, thing.ids()).all(), sorted(own), seeded]
    if isinstance(thing, dr.Episodes):
        return [thing.ids(), list(thing)]
    if isinstance(thing, dr.Batch):
        return thing
    if isinstance(thing, dr.Error):
        return [type(thing).__name__, str(thing)]
    if isinstance(thing, connectors.StateBuffer):
        return thing({"obs": 2}, "left")
    if hasattr(thing, "observe"):
        thing.observe(walk(40))
        return [thing.to_config(), thing({"obs": walk(38)["obs"]})]
    if isinstance(thing, connectors.HindsightGoals):
        return [thing.to_config(), thing.state_dict()]
    if isinstance(thing, connectors.ActionQueue):
        return [thing.n_action_steps, thing.state_dict()]
    if hasattr(thing, "__getitems__"):
        return [len(thing), thing[0], thing[len(thing) - 1]]
    if hasattr(thing, "__iter__"):
        import torch

        torch.manual_seed(0)
        return list(thing)
    return type(thing).__name__


def _plain(value):
    if not isinstance(value, dr.Batch):
        return (np.asarray(value) * 1.0).round(3).tolist()
    names = "ids", "episode_ids", "weights", "discounts", "valid", "gamma", "metadata", "ended"
    return dict(value) | {f".{name}": getattr(value, name, None) for name in names}


def make_sb3_save(folder):
    """The model's own file names its store by a relative path."""
    from stable_baselines3 import DQN

    from diskreplay.integrations.sb3 import DiskReplayBuffer

    buffer = {"replay_buffer_class": DiskReplayBuffer, "replay_buffer_kwargs": {"path": "sb3"}}
    small = {"buffer_size": 100, "policy_kwargs": {"net_arch": []}}
    with contextlib.chdir(folder):
        model = DQN("MlpPolicy", "CartPole-v1", seed=0, **buffer, **small).learn(24)
        model.save("model.zip")
        model.save_replay_buffer("sb3.pickle")
        drawn = model.replay_buffer.sample(5).observations.tolist()
        model.learn(8, reset_num_timesteps=False)  # The save is no longer the newest commit.
        model.replay_buffer.close()
    return drawn


def public_names():
    """Each public class and function, which a pickled config may name."""
    lines = (ROOT / "tests/interface.txt").read_text().splitlines()
    return [line for line in lines if re.fullmatch(r"diskreplay[\w.]*:\w+", line)]


def make(folder):
    things = core_things(folder) | torch_things(folder)
    pickles = {name: pickle.dumps(thing) for name, thing in things.items()}
    del things
    gc.collect()  # Closes the stores.
    expected = {name: outcome(pickle.loads(pickled)) for name, pickled in pickles.items()}
    expected["sb3"] = make_sb3_save(folder)
    pickles["sb3"] = (folder / "sb3.pickle").read_bytes()
    for name, pickled in pickles.items():
        (folder / f"{name}.pickle").write_bytes(moved(pickled, folder, FOLDER))
    (folder / "expected.json").write_text(json.dumps(expected))
    names = {name: pickle.dumps(pkgutil.resolve_name(name)) for name in public_names()}
    (folder / "names.pickle").write_bytes(pickle.dumps(names))
    shutil.copytree(folder, folder / "kept", ignore=shutil.ignore_patterns("reserve", "lock"))
    shutil.make_archive(str(ARCHIVE)[:-4], "zip", folder / "kept")


if __name__ == "__main__":
    assert not ARCHIVE.exists(), "the saves of release 1.0 are frozen"
    stay_on_loopback(os.environ)
    with tempfile.TemporaryDirectory() as made:
        make(Path(made))
