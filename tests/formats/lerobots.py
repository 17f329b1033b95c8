"""Writing and reading LeRobot datasets with PyArrow and PyAV alone."""

import json
from fractions import Fraction

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

CAMERA = "observation.images.top"


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def meta(root, name):
    return json.loads((root / f"meta/{name}.json").read_text())


def write_v2(root, episodes, tasks=("wave",), fps=10, listed=None, **info):
    """Each episode is a dict of columns, in which None removes a usual one."""
    (root / "meta").mkdir(parents=True)
    (root / "data/chunk-000").mkdir(parents=True)
    rows = []
    for number, own in enumerate(episodes):
        steps = np.arange(len(next(each for each in own.values() if each is not None)))
        usual = {"action": steps, "timestamp": steps / fps, "frame_index": steps}
        usual |= {"episode_index": steps * 0 + number, "task_index": steps * 0}
        table = pa.table({key: each for key, each in (usual | own).items() if each is not None})
        pq.write_table(table, root / f"data/chunk-000/episode_{number:06d}.parquet")
        rows.append({"episode_index": number, "length": len(steps)} | (listed or {}))
    features = {key: {"dtype": "int64", "shape": [1]} for key in table.column_names}
    features[CAMERA] = {"dtype": "video", "shape": [32, 32, 3]}
    info = {"codebase_version": "v2.1", "fps": fps, "features": features} | info
    (root / "meta/info.json").write_text(json.dumps(info))
    write_lines(root / "meta/episodes.jsonl", rows)
    if tasks:
        table = [{"task_index": number, "task": task} for number, task in enumerate(tasks)]
        write_lines(root / "meta/tasks.jsonl", table)
    return root


def write_video(root, colours, rate, ticks=None, codec="libx264", matrix=2, is_full=False):
    """The first episode's video, with a flat frame for each (Y, U, V)."""
    path = root / f"videos/chunk-000/{CAMERA}/episode_000000.mp4"
    path.parent.mkdir(parents=True)
    options = {"colorspace": str(matrix), "color_range": "pc" if is_full else "tv"}
    options |= {"qp": "0", "g": "4"} if codec == "libx264" else {"lossless": "1"}
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, rate, options=options)
        stream.codec_context.height = stream.codec_context.width = 32
        stream.codec_context.pix_fmt = "yuv420p"
        for tick, colour in zip(ticks or range(len(colours)), colours, strict=True):
            planes = np.repeat(np.uint8(colour), [1024, 256, 256]).reshape(48, 32)
            frame = av.VideoFrame.from_ndarray(planes, format="yuv420p")
            frame.pts, frame.time_base = tick, Fraction(1, rate)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


def tasks_of(root):
    if (root / "meta/tasks.jsonl").exists():
        return {row["task_index"]: row["task"] for row in read_lines(root / "meta/tasks.jsonl")}
    table = pq.read_table(root / "meta/tasks.parquet").to_pydict()
    return dict(zip(table.pop("task_index"), *table.values(), strict=True))


def rows_of(root):
    """Every column, with the numbers of tasks looked up."""
    files = sorted(root.glob("data/*/*.parquet"))
    columns, tasks = pa.concat_tables(map(pq.read_table, files)).to_pydict(), tasks_of(root)
    for key in columns:
        if key == "task_index" or key.startswith("annotation."):
            columns[key] = [tasks[number] for number in columns[key]]
    return columns


def frames_of(files):
    to_rgb = av.video.reformatter.VideoReformatter().reformat
    for path in files:
        with av.open(str(path)) as file:
            yield from (
                to_rgb(frame, format="rgb24").to_ndarray() for frame in file.decode(video=0)
            )
