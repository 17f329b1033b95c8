"""`diskreplay import` and `diskreplay export`."""

import json
import re

import numpy as np

from tests.formats.support import flat_columns, write_hdf5
from tests.support import cli


def test_a_dataset_goes_in_and_comes_out(run, tmp_path, path):
    source = write_hdf5(tmp_path / "a.h5", flat_columns() | {"\x1b[2J": np.arange(10)})
    result = run("import", source, path, "--derive-next-obs", "--exclude", "rewards")
    assert result.status == 0, result.err
    assert "3 episodes, 8 steps, from hdf5" in result.out and "\x1b" not in result.out
    assert "last steps dropped: 2; terminal observations repeated: 1" in result.out
    report = json.loads(run("export", path, tmp_path / "a-v0", "--format", "minari", "--json").out)
    assert (report["episodes"], report["steps"]) == (3, 8)
    assert any("no reward" in note for note in report["notes"])


def test_a_dry_run_prints_the_plan_and_warnings_come_first(run, tmp_path, path):
    source = write_hdf5(tmp_path / "a.h5", flat_columns())
    result = run("import", source, path, "--dry-run", "--map", "actions=command")
    assert result.err.startswith("warning: the store will have no action") and not path.exists()
    assert result.out.startswith("Would import 3 episodes, 10 steps")
    assert re.search(r"layout: .*\nsize: about \d.*command +int64.*float32\[2]", result.out, re.S)


def test_a_refusal_is_one_line_and_wrong_usage_is_status_two(run, tmp_path, path):
    (source := tmp_path / "a.h5").write_text("not HDF5")
    result = cli("import", source, path)
    assert result.returncode == 1 and result.stderr.startswith(f"error: {source} cannot be read")
    assert len(result.stderr.splitlines()) == 1 and not path.exists()
    assert run("export", path, tmp_path / "out", "--format", "rlds").status == 2
