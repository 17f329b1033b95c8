"""Finding the frame of video that goes with each row of a LeRobot dataset."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.formats.containers import arrow
from diskreplay.formats.containers.folders import files_in
from diskreplay.formats.containers.video import Clip, Video
from diskreplay.formats.datasets.lerobot.names import field_name
from diskreplay.formats.job import Job
from diskreplay.formats.names import way_without
from diskreplay.formats.recording import Columns
from diskreplay.formats.rows import ReadAhead, Values

_DEPTH_BITS = 12
_WALL_CLOCK_SECONDS = 10**6
# In frames. A row whose own frame is missing lies a whole frame from the nearest.
_FURTHEST, _CLOSE = 0.75, 0.1


class Cameras:
    """Files are found by their numbers, as the templates in `info.json` can be wrong."""

    def __init__(
        self, root: Path, info: dict[str, Any], episodes: dict[int, dict[str, Any]], job: Job
    ) -> None:
        self._info, self._episodes, self._job = info, episodes, job
        self._names: dict[str, str] = {}
        self._files: dict[str, dict[tuple[int, ...], Path]] = {}
        self._latest: dict[str, Video] = {}
        videos, features = files_in(root, "videos/**/*.mp4"), info["features"]
        for key in (key for key in features if features[key].get("dtype") == "video"):
            if not (name := job.choose(key, field_name(key, features))):
                continue
            if own := [path for path in videos if key in path.relative_to(root).parts]:
                self._names[key], self._files[key] = name, {_numbers(path): path for path in own}
            else:
                job.note(f"the camera {key!r} is left out: it has no video files")
        job.videos, job.video_steps = list(self._names.values()), self._steps()

    def frames(self, number: int, table: Any) -> Columns | None:
        """Those of an episode by field, or None if it is to be skipped."""
        columns: Columns = {}
        for key, name in self._names.items():
            if (frames := self._frames(key, number, table)) is None:
                return None
            columns[name] = frames
        return columns

    def _steps(self) -> int:
        filmed = (n for n in self._episodes if all(self._file(key, n) for key in self._names))
        listed = sum(self._episodes[number].get("length", 0) for number in filmed)
        return listed or int(self._info.get("total_frames") or 0)

    def _file(self, key: str, number: int) -> Path | None:
        listed, prefix = self._episodes.get(number, {}), f"videos/{key}/"
        place: tuple[int, ...] = (number,)
        if f"{prefix}file_index" in listed:
            place = listed[f"{prefix}chunk_index"], listed[f"{prefix}file_index"]
        return self._files[key].get(place)

    def _video(self, key: str, number: int) -> Video | None:
        if (path := self._file(key, number)) is None:
            return None
        if key not in self._latest or self._latest[key].path != path:
            self._latest[key] = Video(path)
        return self._latest[key]

    def _frames(self, key: str, number: int, table: Any) -> Values | None:
        """Damage may show only as the frames are read. To skip it, they are decoded once before."""
        problem = f"the video {key!r} of episode {number} is missing, damaged or too short"
        video, job = self._video(key, number), self._job
        if video and (places := self._places(video, key, number, table)) is not None:
            depths = _depths(key, self._info["features"][key], job)
            clip = Clip(video, places, job.with_ways_on(problem, key), depths)
            if not job.complete_only or clip.is_whole():
                _check_bits(key, video.bits, depths is not None, job)
                return ReadAhead(clip).rows()
        job.incomplete(problem, key)
        return None

    def _places(self, video: Video, key: str, number: int, table: Any) -> Array | None:
        """Which frame of the file each row has, or None if one has none."""
        listed, times = self._episodes.get(number, {}), video.times
        start = listed.get(f"videos/{key}/from_timestamp", 0)
        end = listed.get(f"videos/{key}/to_timestamp", math.inf)
        period = video.period or 1 / float(self._info["fps"])
        first, stop = np.searchsorted(times, [start - period / 2, end - period / 2])
        if stop - first == len(table):  # The timestamps may then be those of any clock.
            return np.arange(first, stop)
        if stop <= first:
            return None
        times, wanted = times[first:stop], start + self._row_times(table)
        nearest = np.searchsorted((times[1:] + times[:-1]) / 2, wanted)
        distances = np.abs(times[nearest] - wanted) / period
        if not (distances < _FURTHEST).all():
            return None
        self._job.count(
            f"rows between frames of {key!r}, given the nearest", (distances > _CLOSE).sum()
        )
        return np.asarray(first + nearest)

    def _row_times(self, table: Any) -> Array:
        """Seconds from the start of the episode's video."""
        if "timestamp" in table.column_names:
            times = arrow.to_numpy("timestamp", table["timestamp"]).ravel().astype(np.float64)
            if times[0] < _WALL_CLOCK_SECONDS and (len(times) == 1 or times[-1] > times[0]):
                return times
            self._job.note(
                "the timestamps are no times in the video, so frames are found by number"
            )
        first = table["frame_index"][0].as_py() if "frame_index" in table.column_names else 0
        return (int(np.ravel(first)[0]) + np.arange(len(table))) / float(self._info["fps"])


def _depths(key: str, feature: dict[str, Any], job: Job) -> Array | None:
    """For a depth camera, the distance that each grey level of its video stands for."""
    about = feature.get("info") or feature.get("video_info") or {}
    if not (about.get("is_depth_map") or about.get("video.is_depth_map")):
        return None
    if about.get("video.depth_max") is None:
        job.note(f"{key!r} is a depth map with no scale, so it is kept as the video's RGB")
        return None
    near, far = float(about["video.depth_min"]), float(about["video.depth_max"])
    if about.get("video.use_log", True):
        shift = float(about["video.shift"])
        metres = np.geomspace(near + shift, far + shift, 2**_DEPTH_BITS) - shift
    else:
        metres = np.linspace(near, far, 2**_DEPTH_BITS)
    if about.get("depth_unit", "mm") == "mm" and far < 2**16 / 1000:
        job.note(f"{key!r} is depth in millimetres, from {_DEPTH_BITS}-bit video")
        return np.rint(metres * 1000).astype(np.uint16)
    job.note(f"{key!r} is depth in metres, from {_DEPTH_BITS}-bit video")
    return metres.astype(np.float32)


def _check_bits(key: str, bits: int, is_depth: bool, job: Job) -> None:
    if is_depth and bits != _DEPTH_BITS:
        raise UsageError(
            f"the depth video {key!r} has {bits} bits a pixel where {_DEPTH_BITS} are due"
            + way_without(key)
        )
    if not is_depth and bits > 8:
        job.note(f"{key!r} is {bits}-bit video, and is reduced to 8-bit RGB")


def _numbers(path: Path) -> tuple[int, ...]:
    """A video's episode in v2, and its chunk and file in v3."""
    name = path.stem if path.stem.startswith("episode") else f"{path.parent.name}/{path.stem}"
    return tuple(int(digits) for digits in re.findall(r"[0-9]+", name))
