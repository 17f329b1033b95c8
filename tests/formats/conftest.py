"""Every test here needs the `formats` extra."""

from tests.support import need

for module in ("h5py", "pyarrow", "av", "PIL", "lz4", "msgpack"):
    need(module)
