"""Files that are damaged, too large, or out to run code or read other files."""

import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr

import diskreplay as dr
from diskreplay.formats import export_dataset, import_dataset
from tests.formats.support import flat_columns, write_hdf5
from tests.support import episode


@pytest.fixture
def trap(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    yield Trap()
    assert not (tmp_path / "ran").exists()


def test_pickles_in_an_npz_are_not_loaded(tmp_path, path, trap):
    np.savez(source := tmp_path / "a.npz", **flat_columns(), infos=np.array([trap] * 10))
    with pytest.raises(dr.UsageError, match=r"'infos' is a pickle.*--exclude infos"):
        import_dataset(source, path)
    assert import_dataset(source, path, exclude="infos").steps == 10


def test_a_zarr_array_cannot_choose_the_pickle_codec(tmp_path, path, trap):
    root = zarr.open_group(source := tmp_path / "a.zarr", mode="w", zarr_format=2)
    root.create_array("meta/episode_ends", data=np.array([1]))
    root.create_array("data/action", data=np.array([1]))
    header = source / "data/action/.zarray"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"compressor": {"id": "pickle"}}))
    (source / "data/action/0").write_bytes(pickle.dumps(trap))
    with pytest.raises(dr.UsageError, match="codec 'pickle'"):
        import_dataset(source, path)


def link_out(file, folder):
    file["extra"] = h5py.ExternalLink(write_hdf5(folder / "b.h5", {"x": np.ones(10)}), "x")


def store_outside(file, folder):
    (folder / "private").write_bytes(bytes(10))
    file.create_dataset("extra", (10,), "u1", external=[(folder / "private", 0, 10)])


def write_half(file, folder):
    file.create_dataset("extra", (10,), "f4", chunks=(5,))[:5] = 1


def claim_terabytes(file, folder):
    file.create_dataset("extra", (10, 2**20, 2**20), "u1", chunks=(1, 8, 8))


def loop(file, folder):
    group = file.create_group("a")
    group["b"] = group


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (link_out, "link to somewhere else"),
        (store_outside, "other files"),
        (write_half, "never written"),
        (claim_terabytes, "over the limit of 8 GiB"),
        (loop, "nested more than 16"),
    ],
)
def test_hdf5_is_read_only_where_it_holds_its_own_data(tmp_path, path, spoil, cause):
    with h5py.File(source := write_hdf5(tmp_path / "a.h5", flat_columns()), "r+") as file:
        spoil(file, tmp_path)
    with pytest.raises(dr.UsageError, match=cause):
        import_dataset(source, path)


@pytest.mark.parametrize(("shape", "cause"), [((2**40,), "limit"), ((100,), "shorter")])
def test_an_npz_header_is_not_believed(tmp_path, path, shape, cause):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("obs.npy", "w") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(dr.UsageError, match=cause):
        import_dataset(tmp_path / "a.npz", path)


@pytest.mark.parametrize("format", ["minari", "hdf5", "zarr", "lerobot", "parquet", "npz"])
def test_a_file_cut_short_is_refused_or_does_not_matter(tmp_path, format):
    with dr.open(tmp_path / "store") as buffer:
        buffer.add_episode(episode(0, 5))
        export_dataset(buffer, source := tmp_path / "out", format)
    refusals = 0
    for number, file in enumerate(filter(os.path.isfile, [source, *sorted(source.rglob("*"))])):
        file.write_bytes((whole := file.read_bytes())[: len(whole) // 2])
        try:
            import_dataset(source, copy := tmp_path / f"copy{number}")
        except dr.UsageError:
            refusals += 1
            assert not copy.exists()
        else:
            with dr.open(copy, "r") as buffer:
                np.testing.assert_array_equal(buffer.get(buffer.ids())["obs"], episode(0, 5)["obs"])
        file.write_bytes(whole)
    assert refusals


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"format": "xlsx"}, "must be one of minari"),
        ({"format": "minari"}, "as minari"),
        ({"format": "rlds"}, "as rlds"),
        ({"exclude": "imgs"}, "no field 'imgs' to exclude; there are: action"),
        ({"map": {"cmd": "action"}}, "no column 'cmd' to map; there are: action"),
        ({"map": {"actions": "x", "rewards": "x"}}, "two columns the name 'x'"),
        ({"map": "actions=x"}, "as a dict"),
        ({"observed": "late"}, "before"),
        ({"compression": "mp3"}, "h264"),
        ({"exclude": 3}, "must be names"),
        ({"ends_at": "goal"}, "no 'goal'"),
        ({"last_row": "step"}, "is for RLDS"),
        ({"episode_length": 0}, "whole number"),
    ],
)
def test_wrong_options_are_named(tmp_path, path, options, cause):
    with pytest.raises(dr.UsageError, match=cause):
        import_dataset(write_hdf5(tmp_path / "a.h5", flat_columns()), path, **options)
    assert not path.exists()


def test_what_is_not_a_dataset_is_told_apart(tmp_path, path):
    (tmp_path / "notes.txt").write_text("hello")
    dr.open(tmp_path / "other").close()
    write_hdf5(tmp_path / "empty.h5", flat_columns(0))
    causes = {"notes.txt": "not a dataset", "gone": "no file or folder", "other": "store already"}
    for name, cause in (causes | {"empty.h5": "no episode"}).items():
        with pytest.raises(dr.UsageError, match=cause):
            import_dataset(tmp_path / name, path)


@pytest.mark.slow
def test_spoiled_datasets_raise_only_our_errors():
    command = [sys.executable, "-m", "tests.formats.fuzz", "0", "60"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
