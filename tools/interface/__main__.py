"""`python -m tools.interface` rewrites docs/reference.md and the pages under docs/reference/.

With `--pins` it prints the lines that tests/interface.txt holds, one for each name, argument and
flag that later releases must keep.
"""

import os
import sys

from tests.support import stay_on_loopback
from tools.interface import entries, reference

stay_on_loopback(os.environ)  # The adapters import cloud libraries.
if "--pins" in sys.argv:
    print(*(line for name in entries.MODULES for line in entries.pins(name)), sep="\n")
    print(*entries.command_pins(), sep="\n")
else:
    reference.write()
