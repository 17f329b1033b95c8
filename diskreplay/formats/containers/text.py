"""JSON and JSON lines, in whatever encoding and line endings an editor left them."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.formats import limits
from diskreplay.schema.casts import object_column

_PADDING = " \t\r\n\ufeff\x1a"
_NOT_PADDING = re.compile(f"[^{_PADDING}]")


def read_json(path: Path) -> dict[str, Any]:
    limits.check_json(str(path), path.stat().st_size)
    with open_text(path) as file:
        return _object(parse_json(file.read(), str(path)), str(path))


def parse_json(text: Any, where: str) -> Any:
    limits.check_json(where, len(text))
    with _parsing(where):
        value = json.loads(decoded(text).strip(_PADDING))
    return _shallow(value, where)


def json_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object and where it is. They come one a line; a small file may also be indented."""
    with open_text(path) as file:
        lines, is_first = iter(lambda: file.readline(limits.MAX_JSON_BYTES + 1), ""), True
        for number, line in enumerate(lines, 1):
            where = f"{path}, line {number},"
            if is_first and line.strip(_PADDING) in ("{", "[", "[{"):
                values = _indented(line + file.read(limits.MAX_JSON_BYTES), str(path))
            elif line.strip(_PADDING):
                values, is_first = [parse_json(line, where)], False
            else:
                continue
            for value in values:
                for record in value if isinstance(value, list) else [value]:
                    yield where, _object(record, where)


def open_text(path: Path) -> IO[str]:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    return path.open(encoding=encoding)


def decoded(text: Any) -> str:
    return text.decode() if isinstance(text, bytes) else str(text)


def text_column(values: Iterable[Any]) -> Array:
    return object_column([decoded(value) for value in values])


def plain(value: Any) -> Any:
    """Metadata as JSON can hold it."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {decoded(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _indented(text: str, where: str) -> list[Any]:
    limits.check_json(where, len(text))
    values, at = [], 0
    while start := _NOT_PADDING.search(text, at):
        with _parsing(where):
            value, at = json.JSONDecoder().raw_decode(text, start.start())
        values.append(_shallow(value, where))
    return values


def _object(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{where} must hold a JSON object, not {value!r:.40}")
    return value


@contextmanager
def _parsing(where: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise _too_deep(where) from None
    except ValueError as error:
        raise UsageError(f"{where} is not valid JSON: {error}") from None


def _shallow(value: Any, where: str) -> Any:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limits.MAX_JSON_DEPTH):
        groups = (node.values() if type(node) is dict else node for node in level)
        level = [child for group in groups for child in group if type(child) in (dict, list)]
        if not level:
            return value
    raise _too_deep(where)


def _too_deep(where: str) -> UsageError:
    return UsageError(f"{where} is nested more than {limits.MAX_JSON_DEPTH} deep")
