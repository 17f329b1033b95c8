"""`diskreplay import` and `diskreplay export`."""

import json
import re

import numpy as np
import pytest

from tests.formats.support import flat_columns, write_hdf5
from tests.support import cli


@pytest.mark.slow
def test_a_dataset_goes_in_and_comes_out(tmp_path, path):
    source = write_hdf5(tmp_path / "a.h5", flat_columns() | {"\x1b[2J": np.arange(10)})
    result = cli("import", source, path, "--derive-next-obs", "--exclude", "rewards")
    assert result.returncode == 0, result.stderr
    assert "3 episodes, 8 steps, from hdf5" in result.stdout and "\x1b" not in result.stdout
    assert "last steps dropped: 2; terminal observations repeated: 1" in result.stdout
    report = json.loads(
        cli("export", path, tmp_path / "a-v0", "--format", "minari", "--json").stdout
    )
    assert (report["episodes"], report["steps"]) == (3, 8)
    assert any("no reward" in note for note in report["notes"])


@pytest.mark.slow
def test_a_dry_run_prints_the_plan_and_warnings_come_first(tmp_path, path):
    source = write_hdf5(tmp_path / "a.h5", flat_columns())
    result = cli("import", source, path, "--dry-run", "--map", "actions=command")
    assert result.stderr.startswith("warning: the store will have no action") and not path.exists()
    assert result.stdout.startswith("Would import 3 episodes, 10 steps")
    assert re.search(
        r"layout: .*\nsize: about \d.*command +int64.*float32\[2]", result.stdout, re.S
    )


def test_a_refusal_is_one_line_and_wrong_usage_is_status_two(tmp_path, path):
    (source := tmp_path / "a.h5").write_text("not HDF5")
    result = cli("import", source, path)
    assert result.returncode == 1 and result.stderr.startswith(f"error: {source} cannot be read")
    assert len(result.stderr.splitlines()) == 1 and not path.exists()
    assert cli("export", path, tmp_path / "out", "--format", "rlds").returncode == 2
