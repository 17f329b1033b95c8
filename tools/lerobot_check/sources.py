"""Copies of the real datasets that LeRobot can load. As they are, their metadata is wrong."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.formats.lerobots import meta, read_lines, write_lines
from tests.support import dataset

FILMED = {"lerobot-v2-gr00t": [0, 1, 2, 3, 4], "lerobot-v21-g1": [1, 2]}


def loadable(name, root):
    """The episodes that have video, numbered from 0, with timestamps that start at 0."""
    source, numbers = dataset(name), FILMED[name]
    (camera,) = (folder.name for folder in source.glob("videos/chunk-000/*"))
    for folder in ("meta", "data/chunk-000", f"videos/chunk-000/{camera}"):
        (root / folder).mkdir(parents=True)
    listed, episodes = read_lines(source / "meta/episodes.jsonl"), []
    for new, old in enumerate(numbers):
        table = pq.read_table(source / f"data/chunk-000/episode_{old:06d}.parquet")
        columns, times = (
            dict(zip(table.column_names, table.columns, strict=True)),
            table["timestamp"].to_numpy(),
        )
        columns |= {"episode_index": np.full(len(table), new), "timestamp": times - times[0]}
        pq.write_table(pa.table(columns), root / f"data/chunk-000/episode_{new:06d}.parquet")
        video = f"videos/chunk-000/{camera}/episode_{{:06d}}.mp4"
        shutil.copyfile(source / video.format(old), root / video.format(new))
        episodes.append(listed[old] | {"episode_index": new})
    info = meta(source, "info")
    info["features"] = {
        k: f for k, f in info["features"].items() if f["dtype"] != "video" or k == camera
    }
    info |= {"codebase_version": "v2.1", "total_episodes": len(numbers)}
    info["total_frames"] = sum(episode["length"] for episode in episodes)
    for template in ("data_path", "video_path"):
        info[template] = info[template].replace("chunk-{episode_index", "chunk-{episode_chunk")
    (root / "meta/info.json").write_text(json.dumps(info))
    shutil.copyfile(source / "meta/tasks.jsonl", root / "meta/tasks.jsonl")
    write_lines(root / "meta/episodes.jsonl", episodes)
    stats = [{"episode_index": number, "stats": {}} for number in range(len(numbers))]
    write_lines(root / "meta/episodes_stats.jsonl", stats)
    return root, camera
