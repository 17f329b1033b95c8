"""How much more RAM this process could have, on its machine and in its control groups."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT = Path("/")

# By controller, for versions 2 and 1: its folder, its limit, its use, and its statistics' prefix.
_GROUP_FILES = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def free_bytes() -> int:
    """Cached files count as free. It is 0 where the system does not say."""
    try:
        return min([1024 * _figures(ROOT / "proc/meminfo")["MemAvailable:"], *_free_in_groups()])
    except (OSError, KeyError, ValueError):
        return 0


def _free_in_groups() -> Iterator[int]:
    """A scheduler sets its limit on a group above ours, and a container sees its own as the top."""
    listing = ROOT / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller in _GROUP_FILES:
            top, *names = _GROUP_FILES[controller]
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                with suppress(FileNotFoundError, ValueError):  # It has no limit.
                    yield _free_in(ROOT / top / group, *names)


def _free_in(group: Path, limit: str, use: str, prefix: str) -> int:
    free = int((group / limit).read_text()) - int((group / use).read_text())
    figures = _figures(group / "memory.stat")
    return free + sum(figures.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))


def _figures(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, file.read_text().splitlines())}
