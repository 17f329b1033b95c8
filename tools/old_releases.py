"""Check today's code against releases 1.0 and 2.0 themselves, which it takes from git.

    tools/run python -m tools.old_releases

It installs Numba, which they need, in a temporary folder. That takes a few minutes.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import diskreplay as dr
from diskreplay import health

ROOT = Path(__file__).resolve().parent.parent
RELEASES = {"1.0": "165936c", "2.0": "58c7fae"}
STEPS = 20_000

WRITE = f"""
import os, sys, numpy as np, diskreplay as dr
buf, t = dr.open(sys.argv[1], sampler=dr.Prioritized(), flush_every=None), np.arange({STEPS})
buf.extend({{"obs": t * 2.0, "next_obs": t * 2.0 + 2, "terminated": t % 99 == 98}}, priority=t + 1)
buf.checkpoint("all")
if sys.argv[2] == "killed":
    buf.extend({{"obs": -t[:9] * 1.0, "next_obs": -t[1:10] * 1.0, "terminated": t[:9] < 0}})
    os.kill(os.getpid(), 9)
buf.close()
"""
GO_ON = """
import sys, diskreplay as dr
with dr.open(sys.argv[1]) as buf:
    assert (buf.get(buf.ids())["obs"][:-1] == range(0, 2 * len(buf) - 2, 2)).all()
    buf.add(obs=1.0, next_obs=2.0, terminated=True)
"""


def run(code, *arguments, cwd, path=()):
    environ = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path or [ROOT]))}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environ, capture_output=True, text=True)


def require_whole(store):
    assert health.verify(store).ok
    for mode in "ra":
        with dr.open(store, mode) as buf:
            t = np.arange(STEPS)
            assert np.array_equal(buf.get(buf.ids())["next_obs"], t * 2.0 + 2)
            assert np.array_equal(buf.priorities(buf.ids()), t + 1) and "all" in buf.checkpoints
            if mode == "a":
                buf.add(obs=0.0, next_obs=1.0, terminated=True)


def check(release, folder, libraries):
    folder.mkdir()
    archive = subprocess.run(["git", "archive", RELEASES[release]], cwd=ROOT, capture_output=True)
    subprocess.run(["tar", "x"], cwd=folder, input=archive.stdout, check=True)
    (work := folder / "work").mkdir()
    old = {"cwd": work, "path": [folder, libraries]}
    example = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    assert not (done := run(example, cwd=work)).returncode, done.stderr
    print(f"The example of {release}'s README runs.")
    for how, status in (("closed", 0), ("killed", -signal.SIGKILL)):
        assert (done := run(WRITE, how, how, **old)).returncode == status, done.stderr
        require_whole(work / how)
        print(f"A store that {release} wrote opens whole, its writer having been {how}.")
    if release == "2.0":
        assert not run(WRITE, "new", "closed", cwd=work).returncode
        assert not (done := run(GO_ON, "new", **old)).returncode, done.stderr
        with dr.open(work / "new") as buf:
            assert len(buf) == STEPS + 1
            buf.add_field("label", dr.Field((), str, mutable=True), fill="")
        assert "upgrade diskreplay" in run(GO_ON, "new", **old).stderr
        print("2.0 reads and adds to a new store, and refuses it once it has a new feature.")


def main():
    with tempfile.TemporaryDirectory() as made:
        libraries = Path(made, "libraries")
        install = "-m", "pip", "install", "-q", "--no-deps", "--target", libraries
        subprocess.run([sys.executable, *install, "numba", "llvmlite"], check=True)
        for release in RELEASES:
            check(release, Path(made, release), libraries)


if __name__ == "__main__":
    main()
