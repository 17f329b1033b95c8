"""The metadata that describes a store as a whole."""

from typing import Any

from diskreplay.store.state import State

# The keys of an episode's metadata that may describe its whole dataset.
DATASET_KEYS = (
    "dataset",
    "fps",
    "robot_type",
    "env_id",
    "env_spec",
    "observation_space",
    "action_space",
)


def dataset_metadata(state: State) -> dict[str, Any]:
    """The store's metadata. Release 1.0 described a dataset only in its first episode's."""
    own = dict(state.metadata)
    oldest = [] if "dataset" in own else state.index.episode_span()[:1]
    for first in state.episode_metadata.some(map(str, oldest)).values():
        if isinstance(first, dict) and "dataset" in first:
            return {key: first[key] for key in DATASET_KEYS if key in first} | own
    return own
