"""What LeRobot calls its columns and files, and the fields that they become."""

import re
from collections.abc import Collection

INDEXES = ("frame_index", "episode_index", "index", "task_index")
NAMES = {"next.reward": "reward", "next.terminated": "terminated", "next.truncated": "truncated"}
METADATA = "meta/diskreplay_episodes.jsonl"
MANIFEST = "meta/diskreplay.json"
MODALITY = "meta/modality.json"


def field_name(key: str, keys: Collection[str]) -> str:
    """Dots nest, except after a part that is a feature by itself."""
    if key in NAMES:
        return NAMES[key]
    parts = key.split(".")
    depth = next((n for n in range(1, len(parts)) if ".".join(parts[:n]) in keys), len(parts))
    name = "/".join([*parts[: depth - 1], ".".join(parts[depth - 1 :])])
    return re.sub(r"^observation(?=/|$)", "obs", name)


def is_annotation(key: str) -> bool:
    """GR00T's columns of this name hold places in the table of tasks."""
    return key.startswith("annotation.")
