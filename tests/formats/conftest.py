"""Every test here needs the `formats` extra."""

from tests.cli.runner import run
from tests.support import need

__all__ = ["run"]

for module in ("h5py", "pyarrow", "av", "PIL", "lz4", "msgpack"):
    need(module)
