"""A link's files: LeRobot's usual `meta` folder, and two of ours that say where each row is."""

import json
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.errors import UsageError
from diskreplay.formats.datasets.lerobot.versions import V3
from diskreplay.formats.datasets.lerobot.writer import summary_of
from diskreplay.integrations.lerobot.frames import Frames, Origin, Survey
from diskreplay.integrations.lerobot.pins import Options, Pin
from diskreplay.schema.schema import fields_from_json, fields_to_json

STORAGE_FORMAT = "diskreplay"
_LINK, _ROWS = "meta/diskreplay_link.json", "meta/diskreplay_rows.npz"
_VERSION = 1
_CACHE_BYTES = 512 * 10**6  # For all of a link's stores together.


def write(root: Path, found: Survey, pins: list[Pin]) -> None:
    """`pins` has one for each origin of the frames."""
    frames, features, episode_tasks = found
    (root / "meta").mkdir(parents=True)
    with closing(V3(root / "meta")) as version:
        for number, length in enumerate(np.diff(frames.edges).tolist()):
            row = {"episode_index": number, "tasks": episode_tasks[number], "length": length}
            version.list_episode(row, 0, {}, {})
        version.list_tasks(frames.tasks)
    info = summary_of(features, version, 0) | {"storage_format": STORAGE_FORMAT}
    info["features"] = {key: features.describe(key) for key in frames.fields}
    link = {
        "version": _VERSION,
        "origins": [
            {"pin": pin._asdict(), "names": origin.names}
            for pin, origin in zip(pins, frames.origins, strict=True)
        ],
        "fields": fields_to_json(frames.fields),
        "fps": frames.fps,
        "tasks": frames.tasks,
        "corrections": frames.corrections,
    }
    documents = {"meta/info.json": info, "meta/stats.json": frames.statistics(), _LINK: link}
    for name, content in documents.items():
        (root / name).write_text(json.dumps(content, indent=4, default=np.ndarray.tolist))
    np.savez_compressed(root / _ROWS, homes=frames.homes, ids=frames.ids, **frames.added)


def read(root: Path, options: Options) -> Frames:
    link, pins = _document(root), pins_in(root)
    readers = [pin.open(options, cache=_CACHE_BYTES // len(pins)) for pin in pins]
    origins = [
        Origin(readers[pins.index(Pin(**each["pin"]))], each["names"]) for each in link["origins"]
    ]
    with np.load(root / _ROWS) as file:
        added = dict(file)
    fields, rows = fields_from_json(link["fields"]), (added.pop("homes"), added.pop("ids"))
    return Frames(fields, link["fps"], link["tasks"], link["corrections"], added, origins, *rows)


def is_link(root: Path) -> bool:
    return (root / _LINK).is_file()


def pins_in(root: Path) -> list[Pin]:
    pins = [Pin(**each["pin"]) for each in _document(root)["origins"]]
    return list({(pin.path, pin.checkpoint): pin for pin in pins}.values())


def _document(root: Path) -> dict[str, Any]:
    try:
        link = json.loads((root / _LINK).read_text())
    except (FileNotFoundError, ValueError) as error:
        raise UsageError(
            f"{root} is not a whole link ({error}); remove it and link again"
        ) from None
    if link.get("version") != _VERSION:
        raise UsageError(f"{root} was linked by a newer diskreplay; upgrade this one")
    return link
