"""The words on the page: names of episodes, tags, metadata, types, and names of joints."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from diskreplay import conditions
from diskreplay.errors import UsageError
from diskreplay.schema.field import Field, is_text
from diskreplay.store.tags import DATASET_KEYS
from diskreplay.viewer.numbers import Report

_MAX_CHARACTERS = 20_000
_MAX_TAGS = 12
_MAX_TAG_CHARACTERS = 200


def reference(store: str, episode_id: int) -> str:
    """Names an episode for good: by its store's name, and the id that it has there."""
    return f"{store}:{episode_id}"


def type_of(field: Field) -> str:
    sizes = ", ".join("n" if size is None else str(size) for size in field.shape)
    return "text" if is_text(field) else field.dtype.name + (f" [{sizes}]" if sizes else "")


def tags_of(metadata: Any) -> list[Report]:
    """The short entries of an episode's metadata, each with the condition that finds its like."""
    return list(islice(_tags(metadata), _MAX_TAGS)) if isinstance(metadata, dict) else []


def metadata_lines(metadata: Any) -> str:
    if isinstance(metadata, dict):
        return cut("\n".join(f"{key}: {_text(value)}" for key, value in metadata.items()))
    return "" if metadata is None else cut(_text(metadata))


def element_names(metadata: Mapping[str, Any], field: str) -> list[str]:
    """What a LeRobot dataset calls the elements of a field, if the store's metadata says."""
    wanted = "obs/state" if field == "obs" else field.replace(".", "/")
    with suppress(KeyError, TypeError, AttributeError):  # Metadata may hold anything.
        for key, feature in metadata["dataset"]["features"].items():
            if re.sub(r"^observation\b", "obs", key).replace(".", "/") in (wanted, field):
                return list(_names_in(feature["names"]))
    return []


def cut(text: str) -> str:
    extra = len(text) - _MAX_CHARACTERS
    return text if extra <= 0 else f"{text[:_MAX_CHARACTERS]}… ({extra:,} more characters)"


def _tags(metadata: dict[str, Any]) -> Iterator[Report]:
    for key, value in metadata.items():
        sign, items = ("~", value) if isinstance(value, list) else ("=", [value])
        if key in DATASET_KEYS or len(items) > _MAX_TAGS:
            continue
        for item in items:
            if not isinstance(item, list | dict) and len(_text(item)) <= _MAX_TAG_CHARACTERS:
                yield {"key": key, "value": _text(item), "where": _finding(key, sign, item)}


def _finding(key: str, sign: str, value: Any) -> str | None:
    """None if no condition can name the key, as when it holds an operator."""
    for spelling in (_text(value), json.dumps(value, ensure_ascii=False)):
        with suppress(UsageError):
            (condition,) = conditions.checked(text := f"{key}{sign}{spelling}")
            if (condition.key, condition.value) == (key, value):
                return text
    return None


def _names_in(names: Any) -> Iterator[str]:
    """Datasets give a list, a list of lists, lists under keys, or each name's position."""
    if isinstance(names, dict):
        are_positions = all(isinstance(value, int) for value in names.values())
        names = sorted(names, key=names.__getitem__) if are_positions else list(names.values())
    for name in names:
        yield from [name] if isinstance(name, str) else _names_in(name)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
