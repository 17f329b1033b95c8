"""A store's contents as plain values, to compare."""

from collections.abc import Mapping

import diskreplay as dr


def plain(value):
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    return value.tolist()


def episodes_of(url, **options):
    """Everything about each episode but its ids, by episode id."""
    with dr.open(url, "r", **options) as buffer:
        streams = buffer.episodes.table()["stream"]
        return {
            each.id: {
                "steps": plain(each),
                "lengths": plain(each.lengths),
                "priorities": buffer.priorities(each.ids).tolist(),
                "ended": each.ended,
                "metadata": each.metadata,
                "stream": stream,
            }
            for each, stream in zip(buffer.episodes, streams, strict=True)
        }
