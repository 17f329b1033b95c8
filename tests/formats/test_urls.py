"""Datasets that come from a URL, or go to one."""

import uuid

import fsspec
import numpy as np
import pytest

import diskreplay as dr
from diskreplay.formats import export_dataset, import_dataset
from tests.formats.support import imported, joined, same, write_hdf5
from tests.s3 import moto_server
from tests.support import episode

__all__ = ["moto_server"]


@pytest.fixture
def store(tmp_path):
    with dr.open(tmp_path / "original") as buffer:
        buffer.add_episode(episode(0, 5))
    return tmp_path / "original"


@pytest.fixture
def url():
    return f"memory://{uuid.uuid4().hex}"


@pytest.mark.parametrize("format", ["minari", "hdf5", "zarr", "lerobot", "parquet", "npz"])
def test_an_export_to_a_url_imports_from_there(store, path, url, format):
    export_dataset(store, f"{url}/out", format)
    same(joined(imported(f"{url}/out", path)[1], "obs"), episode(0, 5)["obs"])
    with pytest.raises(dr.UsageError, match="already exists"):
        export_dataset(store, f"{url}/out", format)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["lerobot", "npz"])
def test_a_bucket_takes_its_own_options(store, path, moto_server, format):
    url, options = moto_server.new_url(), moto_server.options
    export_dataset(store, url, format, dest_options=options)
    _, episodes = imported(url, path, source_options=options)
    same(joined(episodes, "obs"), episode(0, 5)["obs"])
    with pytest.raises(dr.UsageError, match="no file or folder s3://"):
        import_dataset(f"{url}-absent", path, source_options=options)


def test_a_file_comes_with_the_json_that_describes_it(tmp_path, path, url):
    file = write_hdf5(tmp_path / "a.h5", {"traj_0/actions": np.ones(2), "traj_0/obs": np.ones(3)})
    about = b'{"env_info": {"env_id": "Push"}, "episodes": [{"episode_id": 0, "episode_seed": 7}]}'
    fsspec.filesystem("memory").pipe({f"{url}/a.h5": file.read_bytes(), f"{url}/a.json": about})
    _, (only,) = imported(f"{url}/a.h5", path)
    assert (only.metadata["env_id"], only.metadata["episode_seed"]) == ("Push", 7)


def test_a_refusal_names_the_url(path, url):
    fsspec.filesystem("memory").pipe(f"{url}/a.csv", b"obs,action\n1,2,3\n")
    with pytest.raises(dr.UsageError, match=f"^{url}/a.csv, line 2"):
        import_dataset(url, path)
    with pytest.raises(dr.UsageError, match=r"could not read nowhere://host/a: .*not known"):
        import_dataset("nowhere://user:hunter22@host/a", path)


def test_a_failed_upload_leaves_nothing_and_shows_no_secret(store, url, monkeypatch):
    files = fsspec.filesystem("memory")
    put = type(files).put_file

    def put_some(self, local, remote):
        if remote.endswith("info.json"):
            raise ConnectionError("refused the token hunter22")
        put(self, local, remote)

    monkeypatch.setattr(type(files), "put_file", put_some)
    with pytest.raises(dr.StorageError, match=r"refused the token \*\*\*"):
        export_dataset(store, url, "lerobot", dest_options={"token": "hunter22"})
    assert not files.find(url)
