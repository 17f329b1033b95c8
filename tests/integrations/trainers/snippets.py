"""Running the manual's examples as a user would: each in a new process."""

import re
import subprocess
import sys

from tests.support import ROOT


def snippet(page, containing):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (block,) = [block for block in blocks if containing in block]
    return block


def run(code, folder):
    """The last line that the code prints."""
    command = [sys.executable, "-c", code]
    result = subprocess.run(command, capture_output=True, text=True, check=False, cwd=folder)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip().rpartition("\n")[2]
