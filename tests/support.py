"""Helpers that many tests share."""

import hashlib
import importlib.util
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT.parent / "shared" / "data"


def stay_on_loopback(environ):
    """Keep cloud libraries from looking for credentials or metadata anywhere else."""
    for name in list(environ):
        if name.startswith(("AWS_", "AZURE_", "GCE_", "GOOGLE_", "HF_")):
            del environ[name]
    environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing-secret",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL="http://127.0.0.1:9",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        NO_GCE_CHECK="true",
        GCSFS_NO_TELEMETRY="1",
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
        RAY_ENABLE_AUTO_CONNECT="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_ENDPOINT="http://127.0.0.1:9",
        OMP_NUM_THREADS="1",
    )


def missing(what):
    """Skip for want of an optional dependency, except in CI, which must have them all."""
    if os.environ.get("CI"):
        pytest.fail(f"{what} is missing")
    pytest.skip(f"{what} is missing", allow_module_level=True)


def need(module):
    try:
        return importlib.import_module(module)
    except ImportError:
        return missing(module)


def need_installed(package):
    """As `need`, without the cost of importing what only another process will use."""
    if importlib.util.find_spec(package) is None:
        missing(package)


def dataset(name):
    """A real dataset's folder. They are not part of the repository."""
    if not (DATA / name).exists():
        pytest.skip(f"the dataset {name} is not here")
    return DATA / name


def shrink(set_attribute, run_steps=0):
    """With a `run_steps` of 10, three streams lengthen the tail to several segments."""
    set_attribute("diskreplay.storage.array.MAX_SEGMENT_ROWS", 16)
    set_attribute("diskreplay.codecs.codec.SMALL_CHUNK_BYTES", 64)
    set_attribute("diskreplay.storage.array.VALUE_SHARD_CHUNKS", 2)
    set_attribute("diskreplay.native.maps.HEAP_LIMIT", 512)
    set_attribute("diskreplay.index.index.SLACK", 8)
    set_attribute("diskreplay.index.index.SMALL_BYTES", 256)
    set_attribute("diskreplay.index.table.HELD_BYTES", 512)
    set_attribute("diskreplay.storage.pages.PAGE_RECORDS", 8)
    set_attribute("diskreplay.storage.pages.FILE_PAGES", 2)
    set_attribute("diskreplay.sampling.population.LARGE", 16)
    set_attribute("diskreplay.sampling.groups.FEW", 4)
    set_attribute("diskreplay.store.writing.streams.KEPT_NAMES", 4)
    set_attribute("diskreplay.sampling.epochs.STRETCH", 8)
    set_attribute("diskreplay.store.writing.compactor.MAX_SHORT_SEGMENTS", 3)
    set_attribute("diskreplay.store.writing.committer.FOLD_WHILE_OPEN", (1.6, 2**14))
    set_attribute("diskreplay.store.writing.committer.OPEN_RESERVE", 2**15)
    set_attribute("diskreplay.store.writing.writer.RUN_STEPS", run_steps)


def cli(*arguments, **options):
    """Run the command line in a new process."""
    command = [sys.executable, "-m", "diskreplay", *map(str, arguments)]
    options = {"stdin": subprocess.DEVNULL, **options}
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def python(code, *arguments):
    """Run code in a new process, and return what it prints."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    return result.stdout


def fingerprint(folder):
    """The digest of each file under a folder."""
    files = sorted(file for file in Path(folder).rglob("*") if file.is_file())
    return {str(f.relative_to(folder)): hashlib.sha256(f.read_bytes()).hexdigest() for f in files}


def disk_use(folder):
    total = 0
    for file in Path(folder).rglob("*"):
        with suppress(FileNotFoundError):  # A writer's thread has just renamed it.
            total += file.stat().st_size if file.is_file() else 0
    return total


def episode(start, length, ending="terminated"):
    """Steps whose `obs`, `action` and `reward` count up from `start`."""
    count = np.arange(start, start + length)
    last = count == count[-1]
    return {
        "obs": np.stack([count, -count], axis=1).astype(np.float32),
        "action": count,
        "reward": count.astype(np.float32),
        "next_obs": np.stack([count + 1, -count - 1], axis=1).astype(np.float32),
        "terminated": last & (ending == "terminated"),
        "truncated": last & (ending == "truncated"),
    }
