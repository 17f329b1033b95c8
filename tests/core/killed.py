"""The store that a writer of release 1.0 left when it was killed: how it was made.

`PYTHONPATH=A_CLONE_OF_1.0 python tests/core/killed.py` made killed-1.0.zip. It is never made again.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import diskreplay as dr
from tests.core import frozen

ARCHIVE = Path(__file__).resolve().parent / "killed-1.0.zip"


def write_and_die(path):
    """Steps 0 to 199 are committed. It dies with the rest in shards, and their commit unnamed."""
    options = {"capacity": 150, "sampler": dr.Prioritized(), "schema": frozen.SCHEMA}
    buf = dr.open(path, seed=1, flush_every=None, **options)
    frozen.add(buf, range(120))
    buf.compact()
    buf.checkpoint("early")
    frozen.add(buf, range(120, 200))
    buf.flush()
    frozen.add(buf, range(200, 230))
    link = os.link

    def link_or_die(staged, name):
        if "/commits/" in name:
            os.kill(os.getpid(), signal.SIGKILL)
        link(staged, name)

    os.link = link_or_die
    buf.close()


def make(path):
    assert subprocess.call([sys.executable, __file__, path]) == -signal.SIGKILL
    (path / "_log/lock").write_text("process 4242 on host")
    reserve = path / "_log/reserve"
    reserve.write_bytes(bytes(reserve.stat().st_size))  # Its noise would not compress.
    shutil.make_archive(str(ARCHIVE)[:-4], "zip", path)


if __name__ == "__main__":
    assert dr.__version__ == "1.0.0" and not ARCHIVE.exists(), "the killed store is frozen"
    if sys.argv[1:]:
        write_and_die(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        make(Path(folder) / "store")
