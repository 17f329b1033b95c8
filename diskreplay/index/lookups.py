"""Finding episodes, and their steps."""

from diskreplay.batch import Array
from diskreplay.index.table import Table
from diskreplay.kernels import tables


def find_episodes(episodes: Table, ids: Array) -> Array:
    """Each episode's record, or -1 if it has no live step."""
    episodes.load_ids(ids)
    return tables.find_live(episodes, ids.ravel(), True)


def members_of(steps: Table, episodes: Array) -> Array:
    """The positions of some episodes' live steps, one episode after another."""
    steps.load_along(episodes["first"], episodes["live"] - 1, True, 0)
    return tables.follow(steps, episodes["first"], episodes["live"])
