"""Each option that a refusal names is followed as it is printed, and gives the right store."""

import re
import shlex
import shutil

import numpy as np
import pytest
import zarr

import diskreplay as dr
from diskreplay.formats import import_dataset
from tests.formats.support import (
    flag,
    flat_columns,
    imported,
    joined,
    mentions,
    same,
    sizes,
    write_hdf5,
    write_npz,
)

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
COUNT = np.arange(10)
ALL = (COUNT * 10).tolist()


def advice_in(message):
    """Each way on, as arguments. The user knows that the time limit is 5."""
    ways = []
    for option, value in re.findall(r"--([a-z-]+)(?: ('[^']+'|[^\s,;]+))?", message):
        name, value = option.replace("-", "_"), "".join(shlex.split(value))
        if name == "map":
            ways = [{"map": (ways[0]["map"] if ways else {}) | dict([value.split("=")])}]
        else:
            ways.append({name: {"complete_only": True, "episode_length": 5}.get(name, value)})
    return ways


def without(*names, **changes):
    return {k: v for k, v in flat_columns().items() if k not in names} | changes


def groups(folder, spoil):
    named = {
        f"traj_{n}/{k}": v[5 * n : 5 * n + 5]
        for n in (0, 1)
        for k, v in without("timeouts", "terminals").items()
    }
    spoil(named)
    return write_hdf5(folder / "a.h5", named)


def interrupted(folder, ahead):
    root = zarr.open_group(folder / "a.zarr", mode="w", zarr_format=2)
    for name in ("action", "state"):
        root.create_array(f"data/{name}", data=np.arange(12 if name == ahead else 10) * 10)
    root.create_array("meta/episode_ends", data=np.array([5, 10]))
    return folder / "a.zarr"


def unnumbered_files(folder):
    for name, rows in (("ab", slice(5)), ("cd", slice(5, 10))):
        write_hdf5(folder / f"{name}.h5", {"obs": COUNT[rows], "action": COUNT[rows] * 10})
    return folder


def dreamer(folder):
    rows = np.append(COUNT, 0)
    steps = {"move": rows * 10, "jump": rows, "height": np.arange(11), "reward": rows}
    steps |= {"is_first": flag(11, 0), "is_last": flag(11, 10), "is_terminal": flag(11)}
    write_npz(folder / "20240101T000000-a-b-11.npz", steps)
    return folder


def spreadsheet(folder):
    rows = "".join(f"{n},{n * 10},{n or 'n/a'}\n" for n in COUNT)
    (folder / "a.csv").write_text("obs,action,Speed (m/s)\n" + rows)
    return folder


def flat(*names, **changes):
    return lambda folder: write_hdf5(folder / "a.h5", without(*names, **changes))


# A source, and for each way on, the sizes of the episodes and their actions.
CASES = {
    "short column": (flat(rewards=np.zeros(9)), {"exclude": ([4, 3, 3], ALL)}),
    "goals": (flat(terminals=flag(10, 1, 2, 3, 4)), {"ends_at": ([7, 3], ALL)}),
    "goals alone": (
        flat("timeouts", terminals=flag(10, 1, 2, 3, 4)),
        {"episode_length": ([5, 5], ALL)},
    ),
    "no endings": (flat("timeouts", terminals=flag(10)), {"episode_length": ([5, 5], ALL)}),
    "pickle": (
        lambda folder: write_npz(folder / "a.npz", without(infos=np.array([{}] * 10))),
        {"exclude": ([4, 3, 3], ALL)},
    ),
    "a group lacks a field": (
        lambda folder: groups(folder, lambda named: named.pop("traj_0/rewards")),
        {"exclude": ([5, 5], ALL), "complete_only": ([5], ALL[5:])},
    ),
    "a group lacks its actions": (
        lambda folder: groups(folder, lambda named: named.pop("traj_1/actions")),
        {"complete_only": ([5], ALL[:5])},
    ),
    "a group's observations are short": (
        lambda folder: groups(folder, lambda d: d.update({"traj_1/observations": np.ones((3, 2))})),
        {"complete_only": ([5], ALL[:5])},
    ),
    "states ahead": (lambda folder: interrupted(folder, "state"), {"complete_only": ([5, 5], ALL)}),
    "actions ahead": (lambda f: interrupted(f, "action"), {"complete_only": ([5, 5], ALL)}),
    "unnumbered files": (unnumbered_files, {"format": ([5, 5], ALL)}),
    "unnamed actions": (dreamer, {"map": ([10], ALL)}),
    "bad cell": (spreadsheet, {"exclude": ([10], ALL)}),
    "short observations": (flat(observations=np.ones(7)), {}),
    "pickled actions": (lambda f: write_npz(f / "a.npz", without(actions=np.array([{}] * 10))), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_advice_gives_the_right_store(tmp_path, case):
    (folder := tmp_path / "source").mkdir()
    source, expected = CASES[case][0](folder), CASES[case][1]
    with pytest.raises(dr.UsageError) as refusal:
        import_dataset(source, tmp_path / "refused")
    ways = advice_in(str(refusal.value))
    assert [name for way in ways for name in way] == list(expected), refusal.value
    for way, (name, (lengths, actions)) in zip(ways, expected.items(), strict=True):
        report, episodes = imported(source, tmp_path / name, **way)
        assert sizes(episodes) == lengths
        assert joined(episodes, "action/move" if name == "map" else "action").tolist() == actions
        assert any(field.startswith("obs") for field in report.fields)


def test_episodes_that_disagree_on_their_first_row_ask_how_to_align(tmp_path, path):
    columns = {"obs": COUNT, "action": COUNT * 10, "discount": np.ones(10), "episode": COUNT // 5}
    with pytest.raises(dr.UsageError, match=r"--observed before.*--observed after"):
        import_dataset(source := write_npz(tmp_path / "a.npz", columns), path)
    same(joined(imported(source, path, observed="before")[1], "action"), COUNT * 10)
    _, episodes = imported(source, tmp_path / "after", observed="after")
    same(joined(episodes, "action"), joined(episodes, "next_obs") * 10)


@pytest.mark.parametrize(
    "name", ["a.hdf5", "a.npz", "a.parquet", "a.csv", "a.json", "meta/info.json"]
)
def test_a_git_lfs_pointer_is_named_with_its_command(tmp_path, path, name):
    (file := tmp_path / "clone" / name).parent.mkdir(parents=True)
    file.write_text(POINTER)
    for source in (tmp_path / "clone", file):
        with pytest.raises(dr.UsageError, match=rf"{name} is a Git LFS pointer.*`git lfs pull`"):
            import_dataset(source, path)


def test_a_pointer_that_costs_episodes_is_named_in_a_note(tmp_path, path):
    shutil.copytree(dreamer(tmp_path), folder := tmp_path / "clone")
    (folder / "20240101T000000-c-d-11.npz").write_text(POINTER)
    report = import_dataset(folder, path, complete_only=True, map={"move": "action"})
    assert report.steps == 10 and mentions(report, "git lfs pull")
