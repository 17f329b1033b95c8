"""Saves the items that LeRobot gives for a dataset: `python items.py ROOT FILE`.

It imports nothing of ours, so that it runs beside any release of LeRobot.
"""

import sys

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

FRAME_STRIDE = 16


def items_of(root):
    """By key, each item's values. Decoding is slow, so a camera has only some of its frames."""
    dataset = LeRobotDataset("lab/check", root=root, video_backend="pyav")
    cameras, rows = dataset.meta.video_keys, list(dataset.hf_dataset)
    found = {key: np.stack([row[key] for row in rows]) for key in rows[0]}
    tasks = dataset.meta.tasks
    for key in found:
        if key == "task_index" or key.startswith("annotation."):
            found[key] = np.array([tasks[int(number)] for number in found[key]])
    items = [dataset[row] for row in range(0, len(rows), FRAME_STRIDE)]
    found["task"] = np.array([item["task"] for item in items])
    for key in cameras:
        found[key] = np.stack([(item[key] * 255).round().byte() for item in items])
    return found


if __name__ == "__main__":
    np.savez(sys.argv[2], **items_of(sys.argv[1]))
