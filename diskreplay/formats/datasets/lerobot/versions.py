"""Where v3.0 and v2.1 differ: which file an episode goes in, and the lists under `meta`."""

import json
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.formats.containers import arrow

Stats = dict[str, dict[str, Any]]
Spans = dict[str, tuple[float, float]]  # By camera, the seconds of its file that an episode has.
_FILES_A_CHUNK, _FILE_MEGABYTES = 1000, 100


class V3:
    """Episodes share files, and the lists are Parquet."""

    name = "v3.0"
    data_path = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    video_path = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"

    def __init__(self, meta: Path) -> None:
        self._meta, self._frames = meta, 0
        self._episodes = arrow.Appender(meta / "episodes/chunk-000/file-000.parquet")

    def is_full(self, file_bytes: int) -> bool:
        return file_bytes > _FILE_MEGABYTES * 10**6

    def place(self, file: int) -> dict[str, int]:
        return {"chunk_index": file // _FILES_A_CHUNK, "file_index": file % _FILES_A_CHUNK}

    def list_episode(self, row: dict[str, Any], file: int, spans: Spans, stats: Stats) -> None:
        first, self._frames = self._frames, self._frames + row["length"]
        row = row | {f"data/{name}": value for name, value in self.place(file).items()}
        row |= {"dataset_from_index": first, "dataset_to_index": self._frames}
        for key, (start, end) in spans.items():
            where = self.place(file) | {"from_timestamp": start, "to_timestamp": end}
            row |= {f"videos/{key}/{name}": value for name, value in where.items()}
        for key, found in stats.items():
            row |= {f"stats/{key}/{name}": value for name, value in found.items()}
        row |= {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}
        self._episodes.add({key: [value] for key, value in row.items()})

    def list_tasks(self, tasks: list[str]) -> None:
        """LeRobot reads this with pandas, and expects the text as the index."""
        kinds = (("task_index", "int64", "int64"), ("task", "unicode", "object"))
        columns = [
            {"name": n, "field_name": n, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
            for n, kind, dtype in kinds
        ]
        pandas = json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": columns})
        with closing(arrow.Appender(self._meta / "tasks.parquet", {"pandas": pandas})) as file:
            file.add({"task_index": np.arange(len(tasks), dtype=np.int64), "task": tasks})

    def info(self, episodes: int, cameras: int) -> dict[str, int]:
        return {
            "chunks_size": _FILES_A_CHUNK,
            "data_files_size_in_mb": _FILE_MEGABYTES,
            "video_files_size_in_mb": 2 * _FILE_MEGABYTES,
        }

    def close(self) -> None:
        self._episodes.close()


class V21:
    """Each episode has its own files, and the lists are JSON lines."""

    name = "v2.1"
    data_path = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    video_path = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"

    def __init__(self, meta: Path) -> None:
        self._meta = meta
        self._episodes = (meta / "episodes.jsonl").open("x")
        self._stats = (meta / "episodes_stats.jsonl").open("x")

    def is_full(self, file_bytes: int) -> bool:
        return file_bytes > 0

    def place(self, file: int) -> dict[str, int]:
        return {"episode_chunk": file // _FILES_A_CHUNK, "episode_index": file}

    def list_episode(self, row: dict[str, Any], file: int, spans: Spans, stats: Stats) -> None:
        # LeRobot refuses any statistics but those of RGB for a key with "image" in it.
        stats = {key: found for key, found in stats.items() if key in spans or "image" not in key}
        self._episodes.write(json.dumps(row) + "\n")
        self._stats.write(json.dumps({"episode_index": file, "stats": stats}) + "\n")

    def list_tasks(self, tasks: list[str]) -> None:
        rows = ({"task_index": number, "task": task} for number, task in enumerate(tasks))
        (self._meta / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def info(self, episodes: int, cameras: int) -> dict[str, int]:
        return {
            "chunks_size": _FILES_A_CHUNK,
            "total_chunks": -(-episodes // _FILES_A_CHUNK),
            "total_videos": episodes * cameras,
        }

    def close(self) -> None:
        self._episodes.close()
        self._stats.close()
