"""Running the manual's examples in this process or in a new one."""

import re
import subprocess
import sys
from contextlib import chdir

from tests.support import ROOT


def snippet(page, containing):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (block,) = [block for block in blocks if containing in block]
    return block


def run_here(code, folder):
    """The code's variables. This saves the seconds that a trainer takes to import."""
    variables = {"__name__": "__main__"}
    with chdir(folder):
        exec(code, variables)
    return variables


def run(code, folder):
    """The last line that the code prints."""
    command = [sys.executable, "-c", code]
    result = subprocess.run(command, capture_output=True, text=True, check=False, cwd=folder)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip().rpartition("\n")[2]
