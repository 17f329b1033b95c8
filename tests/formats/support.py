"""Reading stores back, and writing small datasets, with no code of the importers."""

import io

import h5py
import numpy as np
from PIL import Image

import diskreplay as dr
from diskreplay.formats import import_dataset


def episodes_of(path):
    with dr.open(path, "r") as buffer:
        return list(buffer.episodes)


def imported(source, path, **options):
    report = import_dataset(source, path, **options)
    episodes = episodes_of(path)
    assert (report.episodes, report.steps) == (len(episodes), sum(e.size for e in episodes))
    return report, episodes


def joined(episodes, name):
    return np.concatenate([episode[name] for episode in episodes])


def sizes(episodes):
    return [episode.size for episode in episodes]


def endings(episodes):
    return [episode.ended for episode in episodes]


def same(actual, expected):
    """Equal in values, shape and dtype."""
    np.testing.assert_array_equal(actual, expected, strict=True)


def mentions(report, *words):
    return any(all(word in note for word in words) for note in report.notes)


def flag(rows, *where):
    return np.isin(np.arange(rows), where)


def flat_columns(rows=10, terminals=(3,), timeouts=(6, 9)):
    """D4RL's columns, with values that tell their row."""
    count = np.arange(rows)
    return {
        "observations": np.stack([count, -count], axis=1).astype(np.float32),
        "actions": count * 10,
        "rewards": count.astype(np.float32) / 2,
        "terminals": flag(rows, *terminals),
        "timeouts": flag(rows, *timeouts),
    }


def write_hdf5(path, columns):
    with h5py.File(path, "w") as file:
        for name, values in columns.items():
            file[name] = values
    return path


def write_npz(path, columns):
    np.savez_compressed(path, **columns)
    return path


def write_aloha(folder, mode="RGB"):
    """Two episodes as ALOHA records them. Returns their JPEGs."""
    folder.mkdir()
    jpegs = []
    for number, length in ((2, 3), (10, 1)):
        padded = np.zeros((length, 1500), np.uint8)
        for row in range(length):
            picture = Image.new("RGB", (24, 16), (200, 20 * len(jpegs), 10)).convert(mode)
            picture.save(content := io.BytesIO(), "JPEG")
            jpegs.append(content.getvalue())
            padded[row, : len(jpegs[-1])] = np.frombuffer(jpegs[-1], np.uint8)
        columns = {"action": np.ones((length, 2)), "observations/qpos": np.zeros((length, 2))}
        columns |= {"observations/images/top": padded, "compress_len": np.ones((1, length))}
        with h5py.File(write_hdf5(folder / f"episode_{number}.hdf5", columns), "r+") as file:
            file.attrs["compress"] = True
    return jpegs
