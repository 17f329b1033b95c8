"""The kernels are compiled once, at the build, and a user is told if they cannot be or were not."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, python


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


FIRST_CALLS = """
import os, sys
import numpy as np
import diskreplay as dr

def note(event, arguments):
    is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if (is_write or event == "os.mkdir") and isinstance(arguments[0], str):
        written.append(os.path.abspath(arguments[0]))

written, sys.dont_write_bytecode = [], True
sys.addaudithook(note)
with dr.open(sys.argv[1], sampler=dr.Prioritized()) as buffer:
    buffer.extend({"obs": np.zeros((50, 84, 84), "u1"), "reward": np.ones(50)})
    buffer.update_priorities(buffer.sample(4, n_step=3).ids, np.ones(4))
print(*written, sep="\\n")
"""


def test_the_first_calls_write_nothing_outside_the_store(path):
    written = python(FIRST_CALLS, path).splitlines()
    assert written and [name for name in written if not name.startswith(str(path))] == []
