"""The real data that benchmarks run on. It is recorded once, into DISKREPLAY_BENCH_DATA."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import zarr

import diskreplay as dr

ROOT = Path(__file__).resolve().parents[2]
FOLDER = Path(os.environ.get("DISKREPLAY_BENCH_DATA", ROOT / "runs" / "bench"))
ENDURO = "ALE/Enduro-v5"
PACMAN, SEAQUEST, CHEETAH = "ALE/MsPacman-v5", "ALE/Seaquest-v5", "HalfCheetah-v5"

Steps = dict[str, np.ndarray[Any, Any]]


def workspace() -> tempfile.TemporaryDirectory[str]:
    """A folder on the same disk as the recordings, as the system's may be in RAM."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=FOLDER)


def recording(env_id: str, steps: int) -> Path:
    """A store of random play, made by `diskreplay collect`."""
    store = FOLDER / f"{env_id.replace('/', '-')}-{steps}"
    if not store.exists():
        with workspace() as partial:
            command = ["collect", env_id, f"{partial}/store", "--steps", str(steps), "--seed", "0"]
            subprocess.run([sys.executable, "-m", "diskreplay", *command], check=True, stdout=2)
            Path(partial, "store").rename(store)
    return store


def recompressed(store: Path, place: Path, codec: str) -> Path:
    """The same steps, added anew with another codec."""
    with dr.open(store, "r") as source, dr.open(place, compression=codec) as buffer:
        for ids in np.array_split(source.ids(), len(source) // 1000 + 1):
            buffer.extend(source.get(ids))
    return place


def read_with_zarr(store: Path) -> Steps:
    """A recording in id order, read without diskreplay, so that draws can be checked."""
    group: Any = zarr.open_group(store, mode="r")
    rows = np.flatnonzero(group["_index/live"][:])
    rows = rows[group["_index/id"][:][rows].argsort()]
    steps = {name: group[name][:][rows] for name in ("action", "reward", "terminated", "truncated")}
    obs = group["obs"][:]
    return steps | {"obs": obs[rows], "next_obs": obs[rows + 1]}


def vectors(count: int) -> Steps:
    """HalfCheetah as float32: observations of 17 floats, and actions of 6."""
    cached = FOLDER / f"vectors-{count}.npz"
    if not cached.exists():
        steps = read_with_zarr(recording(CHEETAH, count))
        np.savez(cached, **{k: v if v.dtype == bool else v.astype("f4") for k, v in steps.items()})
    with np.load(cached) as stored:
        return dict(stored)


def episode_starts(steps: Steps) -> np.ndarray[Any, Any]:
    """For each step, the number of its episode's first step."""
    ended = np.roll(steps["terminated"] | steps["truncated"], 1)
    return np.maximum.accumulate(np.where(ended, np.arange(len(ended)), 0))


def stacks(steps: Steps, chosen: Any, depth: int = 4) -> tuple[Any, Any]:
    """The frame stacks of some steps, and the stacks that follow them."""
    frames = np.maximum(
        chosen[:, None] + np.arange(1 - depth, 1), episode_starts(steps)[chosen, None]
    )
    obs = steps["obs"][frames]
    return obs, np.concatenate([obs[:, 1:], steps["next_obs"][chosen, None]], axis=1)
