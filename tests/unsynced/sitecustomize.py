"""Turns syncs off in every Python process that has this folder on its path.

A sync matters only if the power fails. The tests of that bring their own `os.fsync`.
"""

import os

os.fsync = os.fstat  # It refuses a closed descriptor, as a sync would.
