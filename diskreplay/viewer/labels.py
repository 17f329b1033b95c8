"""The words on the page: names of episodes, tags, metadata and types."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from diskreplay.base import conditions
from diskreplay.errors import UsageError
from diskreplay.schema.facts import DATASET_KEYS
from diskreplay.schema.field import Field, is_text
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


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
