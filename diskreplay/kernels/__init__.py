"""The inner loops, in Cython's pure-Python mode. They are compiled when the package is built."""

import hashlib
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

FOLDER = Path(__file__).parent
STAMP = FOLDER / f"built{EXTENSION_SUFFIXES[0]}.txt"


def sources_digest() -> str:
    files = sorted(file for file in FOLDER.iterdir() if file.suffix in (".py", ".pxd", ".h"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


# Python would import a kernel's source in place of a missing build, and fail obscurely.
if __name__ == "diskreplay.kernels" and not (
    STAMP.exists() and STAMP.read_text() == sources_digest()
):
    raise ImportError(
        f"the kernels in {FOLDER} have not been compiled for this Python, or have changed since; "
        "install diskreplay again with pip, or in a clone, run `python tools/build_kernels.py`"
    )
