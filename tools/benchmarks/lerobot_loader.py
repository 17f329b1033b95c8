"""Samples a second through `DataLoader`, from a linked store and from the same video as MP4.

`tools/bench cameras --lerobot PYTHON` runs this in LeRobot's own environment.
"""

import json
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torch.utils.data import DataLoader, RandomSampler

from diskreplay.formats import export_dataset
from diskreplay.integrations.lerobot import link, plugin  # noqa: F401

BATCH, BATCHES, WORKERS, ROUNDS = 8, 60, 2, 5


def with_original_videos(source: Path, store: str, root: Path) -> None:
    """LeRobot reads only its version 3, so it gets our tables for that, and the source's MP4s."""
    export_dataset(store, root, "lerobot", video=True)

    (exported,) = (root / "videos").rglob("*.mp4")
    key, index = exported.parts[-3], root / "meta/episodes/chunk-000/file-000.parquet"
    episodes = pq.read_table(index).to_pylist()
    for number, video in enumerate(sorted(source.rglob("*.mp4"))):
        shutil.copyfile(video, exported.with_name(f"file-{number:03d}.mp4"))
        episode = episodes[number]
        episode[f"videos/{key}/to_timestamp"] -= episode[f"videos/{key}/from_timestamp"]
        episode[f"videos/{key}/from_timestamp"], episode[f"videos/{key}/file_index"] = 0.0, number
    pq.write_table(pa.Table.from_pylist(episodes), index)


def loader_of(dataset: Any) -> Any:
    sampler = RandomSampler(dataset, replacement=True, num_samples=BATCH * BATCHES)
    return DataLoader(dataset, BATCH, sampler=sampler, num_workers=WORKERS, persistent_workers=True)


def rate(loader: Any) -> float:
    start = time.perf_counter()
    samples = sum(len(batch["index"]) for batch in loader)
    return samples / (time.perf_counter() - start)


def main(source: str, store: str, folder: str) -> None:
    exported, linked = (Path(folder, f"{Path(store).name}-{end}") for end in ("mp4", "link"))
    with_original_videos(Path(source), store, exported)
    link(store, linked)
    ours = LeRobotDataset("local/bench", root=linked, return_uint8=True)
    theirs = LeRobotDataset(
        "local/bench", root=exported, return_uint8=True, video_backend="torchcodec"
    )
    loaders = loader_of(ours), loader_of(theirs)
    rounds = [[rate(loader) for loader in loaders] for _ in range(1 + ROUNDS)]
    rates = np.median(rounds[1:], axis=0).tolist()  # The first starts the workers.
    (camera,) = theirs.meta.camera_keys
    for at in 0, len(ours) // 2, len(ours) - 1:
        one, other = ours[at][camera], theirs[at][camera]
        assert one.dtype == other.dtype == torch.uint8
        assert (one.float() - other).abs().mean() < 4
    print(json.dumps({"diskreplay": rates[0], "LeRobot": rates[1]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
