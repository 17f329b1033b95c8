"""Several stores as one. `dr.open_many` and `dr.mix` live here."""

from diskreplay.multi.discovery import find_stores

__all__ = ["find_stores"]
