"""Real camera video under each codec, beside the MP4 files that it came in."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np

import diskreplay as dr
from diskreplay.formats import import_dataset
from diskreplay.store.overview import describe
from tests.support import DATA, disk_use
from tools.benchmarks import recordings
from tools.benchmarks.results import HEADINGS, Remark
from tools.benchmarks.timing import duration, print_setting, print_table

DATASETS = {"G1": "lerobot-v21-g1", "GR00T": "lerobot-v2-gr00t"}
LEAST_PSNR, RATE = 37.5, 30
IMPORT = """
import re, sys
from diskreplay.formats import import_dataset
import_dataset(sys.argv[1], sys.argv[2], compression=sys.argv[3], complete_only=True)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def videos_of(dataset: str) -> list[Path]:
    return sorted((DATA / dataset).rglob("*.mp4"))


def frames_of(video: Path) -> Iterator[Any]:
    with av.open(video) as file:
        yield from (frame.to_ndarray(format="rgb24") for frame in file.decode(video=0))


def camera_of(buffer: dr.Buffer) -> str:
    return next(name for name, field in buffer.schema.items() if len(field.shape) == 3)


def imported(folder: Path, dataset: str, codec: str) -> Path:
    if not (store := folder / f"{dataset}-{codec}").exists():
        import_dataset(DATA / dataset, store, compression=codec, complete_only=True)
    return store


def sizes(folder: Path, options: argparse.Namespace) -> Iterator[Remark]:
    for label, dataset in DATASETS.items():
        theirs = sum(video.stat().st_size for video in videos_of(dataset))
        for codec in "h264", "jpeg", "auto":
            store = imported(folder, dataset, codec)
            with dr.open(store, "r") as buffer:
                name, psnr = camera_of(buffer), _psnr(buffer, dataset)
            is_whole = label == "G1"  # GR00T's other fields are a fifth of its MP4s' size.
            ours = disk_use(store) if is_whole else describe(str(store))["fields"][name]["bytes"]
            most = 0.75 if is_whole else 1.5
            quality = "exact" if psnr == np.inf else f"{psnr:.1f} dB"
            cells = f"{ours / 1e6:.3g} MB, {quality}", f"MP4 {theirs / 1e6:.3g} MB"
            row = Remark(f"{label}, {'store' if is_whole else 'camera'}, `{codec}`", *cells)
            row = row._replace(ratio=f"{ours / theirs:.2f}")
            met = bool(ours <= most * theirs and psnr >= LEAST_PSNR)
            yield row._replace(target=f"{most}, 37.5 dB", met=met) if codec == "h264" else row


def _psnr(buffer: dr.Buffer, dataset: str) -> float:
    """Of the mean squared error over every frame, against PyAV's reading of the MP4s."""
    name, errors = camera_of(buffer), []
    for episode_id, video in zip(buffer.episodes.ids(), videos_of(dataset), strict=True):
        stored = buffer.episodes.get(episode_id, fields=[name])[name]
        for ours, theirs in zip(stored, frames_of(video), strict=True):
            errors.append(np.square(ours.astype(np.float32) - theirs).mean())
    with np.errstate(divide="ignore"):
        return float(10 * np.log10(255**2 / np.mean(errors, dtype=np.float64)))


def random_frames(folder: Path, options: argparse.Namespace) -> Iterator[Remark]:
    for label, dataset in DATASETS.items():
        for codec in "h264", "jpeg":
            with dr.open(imported(folder, dataset, codec), "r") as buffer:
                seconds = _cpu_for_a_frame(buffer)
            yield Remark(f"{label}, CPU for a random frame, `{codec}`", duration(seconds))


def _cpu_for_a_frame(buffer: dr.Buffer) -> float:
    """One frame a call, so that no two share a group."""
    name, times = camera_of(buffer), []
    for ids in np.random.default_rng(0).choice(buffer.ids(), size=(6, 50, 1)):
        start = time.process_time()
        for one in ids:
            buffer.get(one, fields=[name])
        times.append((time.process_time() - start) / len(ids))
    return float(np.median(times[1:]))


def recording(folder: Path, options: argparse.Namespace) -> Iterator[Remark]:
    for has_depth in False, True:
        store = folder / f"recording-{has_depth}"
        command = "--record", store, "--seconds", options.seconds, *["--depth"] * has_depth
        found = json.loads(_output(sys.executable, "-m", __spec__.name, *command))
        hourly, written = (
            disk_use(store) * 3600 / options.seconds,
            found["written"] / disk_use(store),
        )
        for work, figure, target, met in (
            ("first `add`", duration(found["first"]), "33 ms", found["first"] <= 0.033),
            ("slowest later `add`", duration(found["slowest"]), "33 ms", found["slowest"] <= 0.033),
            ("growth an hour", f"{hourly / 1e9:.3g} GB", "2 GB", hourly <= 2e9),
            ("bytes written for each kept", f"{written:.2f}", "3", written <= 3),
        ):
            row = Remark(f"Recording{' with depth' * has_depth}, {work}", figure)
            is_judged = not has_depth or "`add`" in work
            yield row._replace(target=target, met=met) if is_judged else row


def record(store: str, seconds: int, has_depth: bool) -> None:
    """Two cameras play G1's two videos back and forth, in real time, in episodes of 20 seconds."""
    cameras = [list(frames_of(video)) for video in videos_of(DATASETS["G1"])]
    cameras = [frames + frames[::-1] for frames in cameras]
    depths = _depth_frames() if has_depth else []
    compression = {"obs/images/*": "h264"} | ({"obs/depth": "depth"} if has_depth else {})
    times, before = [], _bytes_written()
    with dr.open(store, compression=compression) as buffer:
        start = time.perf_counter()
        for tick in range(seconds * RATE):
            images = {f"camera{n}": frames[tick % len(frames)] for n, frames in enumerate(cameras)}
            obs = {"images": images, "state": np.full(26, tick, np.float32)}
            obs |= {"depth": depths[tick % len(depths)]} if has_depth else {}
            time.sleep(max(start + tick / RATE - time.perf_counter(), 0))
            began = time.perf_counter()
            buffer.add(obs=obs, action=obs["state"], truncated=(tick + 1) % (20 * RATE) == 0)
            times.append(time.perf_counter() - began)
    written = _bytes_written() - before
    with dr.open(store, "r") as buffer:
        last = buffer.get(buffer.ids()[-1:])["obs/images/camera1"][0]
        assert len(buffer) == seconds * RATE
        if has_depth:
            assert np.array_equal(buffer.get(buffer.ids()[-1:])["obs/depth"][0], obs["depth"])
        assert np.abs(last.astype(int) - images["camera1"]).mean() < 4
    print(json.dumps({"first": times[0], "slowest": max(times[1:]), "written": written}))


def _depth_frames() -> list[Any]:
    """Real Kinect frames, tiled to 480x640. Each is moved along, so that no two are alike."""
    real = np.load(DATA / "kinect-depth" / "frames.npz")["depth"]
    tiled = np.tile(real, (15, 2, 2))[:, :480, :640]
    return [np.roll(frame, shift, axis=1) for shift, frame in enumerate(tiled)]


def _bytes_written() -> int:
    return int(Path("/proc/self/io").read_text().split()[3])


def import_memory(folder: Path, options: argparse.Namespace) -> Iterator[Remark]:
    for codec in "h264", "auto":
        source, store = DATA / DATASETS["G1"], folder / f"memory-{codec}"
        peak = int(_output(sys.executable, "-c", IMPORT, source, store, codec)) * 1024
        cells = f"{peak / 1e6:.0f} MB", "", "", "500 MB", peak < 500e6
        yield Remark(f"G1, peak memory of `import`, `{codec}`", *cells)


def loaders(folder: Path, options: argparse.Namespace) -> Iterator[Remark]:
    """Needs `--lerobot`, as LeRobot cannot share our environment."""
    if not options.lerobot:
        return
    for label, dataset in DATASETS.items():
        row = _race(options.lerobot, dataset, imported(folder, dataset, "h264"))
        yield row._replace(work=f"{label}, {row.work}")
    store = folder / "short-groups"
    import_dataset(DATA / DATASETS["G1"], store, compression=dr.H264(group=2), complete_only=True)
    row = _race(options.lerobot, DATASETS["G1"], store)
    yield row._replace(work=f"G1 with `group=2`, in {disk_use(store) / 1e6:.3g} MB, {row.work}")


def _race(python: str, dataset: str, store: Path) -> Remark:
    script = "tools.benchmarks.lerobot_loader"
    found = json.loads(_output(python, "-m", script, DATA / dataset, store, store.parent))
    ours, theirs = found["diskreplay"], found["LeRobot"]
    cells = f"{ours:,.0f}", f"LeRobot {theirs:,.0f}", f"{ours / theirs:.1f}", "2 or more"
    return Remark("samples a second through `DataLoader`", *cells, ours >= 2 * theirs)


def _output(*command: Any) -> str:
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    words = list(map(str, command))
    output = subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, env=environment)
    return output.stdout.splitlines()[-1]


PARTS = {
    "sizes": sizes,
    "frames": random_frames,
    "recording": recording,
    "import": import_memory,
    "loaders": loaders,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seconds", type=int, default=120, help="the length of each recording")
    parser.add_argument(
        "--lerobot", help="the Python of an environment with LeRobot and diskreplay"
    )
    parser.add_argument("--record", help=argparse.SUPPRESS)
    parser.add_argument("--depth", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not all(map(videos_of, DATASETS.values())):
        parser.error(f"this needs the datasets {' and '.join(DATASETS.values())} in {DATA}")
    if options.record:
        return record(options.record, options.seconds, options.depth)
    with recordings.workspace() as folder:
        rows = [row.cells() for part in options.only for row in PARTS[part](Path(folder), options)]
    print_table(HEADINGS, rows)
    return print_setting("av", "simplejpeg")


if __name__ == "__main__":
    main()
