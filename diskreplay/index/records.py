"""The layout of the index's records. It is part of the stored format."""

import numpy as np

# Steps lie in id order. A step's place in that order is its *position*. `before` and `after` are
# the positions of its stream's neighbouring live steps, or -1.
STEP = np.dtype(
    [
        ("id", "<i8"),
        ("row", "<i8"),
        ("episode", "<i8"),
        ("before", "<i4"),
        ("after", "<i4"),
        ("flags", "u1"),
    ]
)
LIVE = 1
FIRST = 2
LAST = 4
TERMINAL = 8
GAP_BEFORE = 16  # The stream's previous step is gone.
GAP_AFTER = 32

# Episodes lie in id order. `first` is the position of the oldest live step.
EPISODE = np.dtype(
    [
        ("id", "<i8"),
        ("key", "<i8"),
        ("length", "<i8"),
        ("live", "<i4"),
        ("first", "<i4"),
        ("stream", "<i4"),
        ("ended", "u1"),
    ]
)
OPEN, TERMINATED, TRUNCATED, CUT = range(4)
ENDINGS = ("open", "terminated", "truncated", "cut")

# `episode` is the latest one's id, `last` the position of the newest live step, and `digest` a
# hash of the latest `next_obs`. `ended` is how the latest step left its episode.
STREAM = np.dtype(
    [
        ("episode", "<i8"),
        ("digest", "<u8"),
        ("last", "<i4"),
        ("ended", "u1"),
        ("gap", "u1"),
        ("turned_away", "u1"),
        ("awaits_reset", "u1"),
    ]
)
# `awaits_reset`: whether the stream's next row, from a next-step environment, is only its reset.
NO, YES, IF_ON_FINAL_OBS = range(3)
NEW_STREAM = (-1, 0, -1, CUT, 0, 0, 0)

COUNTERS = (
    "end",  # One past the newest position.
    "limit",  # The `end` at which dead records are next squeezed out.
    "head",  # No position below this is live.
    "live",
    "episodes",  # Records in the episode table.
    "live_episodes",
    "next_id",
    "next_episode",
    "offered",  # Steps that the reservoir has seen.
    "threshold",  # The episode reservoir turns away keys from this one up.
    "added",
    "evicted",
    "uses_at_eviction",
    "deleted",
    "sampled",
)
(
    END,
    LIMIT,
    HEAD,
    LIVE_STEPS,
    EPISODES,
    LIVE_EPISODES,
    NEXT_ID,
    NEXT_EPISODE,
    OFFERED,
    THRESHOLD,
    ADDED,
    EVICTED,
    USES_AT_EVICTION,
    DELETED,
    SAMPLED,
) = range(len(COUNTERS))

# An id is an epoch times this, plus a count of the steps added. A crash or a rewind skips at least
# one whole epoch, and a commit is forced long before that many ids are given out.
EPOCH = 2**32
NO_THRESHOLD = 2**62
MAX_POSITIONS = 2**31 - 1
FIFO, STEP_RESERVOIR, EPISODE_RESERVOIR = range(3)

# An arriving step's *event* is how it ends its episode, plus any of these. The caller may ask for
# its stream to be cut just before or just after it, and placing it adds the others.
ENDING, BEGINS, CUTS_PREVIOUS, BEGINS_ON_FINAL_OBS, CUT_BEFORE, CUT_AFTER = 3, 4, 8, 16, 32, 64
