"""What a user meets when the kernels cannot be compiled, or have not been."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.fixture
def unbuilt(tmp_path):
    """A copy of the sources, as a fresh clone has them."""
    if not (ROOT / "tools/build_kernels.py").exists():
        pytest.skip("the sources are not here")
    built = shutil.ignore_patterns("*.so", "built*.txt", "__pycache__")
    for folder in "diskreplay", "tools":
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=built)
    return tmp_path


def failure(folder, *arguments, **variables):
    command, environment = [sys.executable, *arguments], os.environ | variables
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    return result.stderr


def test_building_without_a_compiler_says_what_to_install(unbuilt):
    message = failure(unbuilt, "tools/build_kernels.py", CC="missing-cc -pthread")
    assert "needs the C compiler 'missing-cc'" in message and "apt install gcc" in message
    assert "Traceback" not in message


def test_using_sources_that_were_not_built_says_how_to_build_them(unbuilt):
    message = failure(unbuilt, "-c", "import diskreplay.kernels.rng")
    assert "have not been compiled" in message and "tools/build_kernels.py" in message
