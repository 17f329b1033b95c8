"""Samples a second through `DataLoader`, from a store and from the same video in LeRobot's files.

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
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torch.utils.data import DataLoader, RandomSampler

import diskreplay as dr
from diskreplay.formats import export_dataset
from diskreplay.integrations.torch import ReplayDataset

BATCH, BATCHES, WORKERS = 8, 60, 2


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


def rate(dataset: Any) -> float:
    """From when the workers have started."""
    sampler = RandomSampler(dataset, replacement=True, num_samples=BATCH * (BATCHES + 4))
    for number, _ in enumerate(DataLoader(dataset, BATCH, sampler=sampler, num_workers=WORKERS)):
        if number == 3:
            start = time.perf_counter()
        end = time.perf_counter()
    return BATCH * BATCHES / (end - start)


def main(source: str, store: str, folder: str) -> None:
    with_original_videos(Path(source), store, root := Path(folder, Path(source).name))
    ours, theirs = ReplayDataset(store), LeRobotDataset("local/bench", root=root)
    rates = np.median([[rate(ours), rate(theirs)] for _ in range(3)], axis=0).tolist()
    with dr.open(store, "r") as buffer:
        name = next(name for name, field in buffer.schema.items() if len(field.shape) == 3)
    for at in 0, len(ours) // 2, len(ours) - 1:
        picture = theirs[at][theirs.meta.camera_keys[0]].permute(1, 2, 0) * 255
        assert (picture - ours[at][name]).abs().mean() < 4
    print(json.dumps({"diskreplay": rates[0], "LeRobot": rates[1]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
