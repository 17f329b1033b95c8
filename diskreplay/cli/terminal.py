"""Printing text, tables, figures and JSON, so that no stored text can act on a terminal."""

import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

_LONGEST_RULE = 40


def safe_text(text: str) -> str:
    """Stored text with control characters escaped, so that it cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(line: str = "") -> None:
    print(safe_text(line))


def print_json(report: Any) -> None:
    """Strict JSON: NaN and the infinities become text."""
    print(json.dumps(_plain(report), indent=2))


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[Any]], right: Iterable[str] = ()
) -> None:
    """`right` names the columns to align on the right. One line a row, so that `grep` works."""
    from rich.cells import cell_len  # Rich's own tables take a millisecond a row.

    on_right = set(right)
    lines = [[safe_text(str(cell)) for cell in row] for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths[:-1]] + ["-" * min(widths[-1], _LONGEST_RULE)])
    for line in lines:
        cells = []
        for heading, cell, width in zip(headings, line, widths, strict=True):
            padding = " " * (width - cell_len(cell))
            cells.append(padding + cell if heading in on_right else cell + padding)
        print("  ".join(cells).rstrip())


def print_pairs(pairs: Mapping[str, Any]) -> None:
    width = max(map(len, pairs), default=0)
    for name, value in pairs.items():
        say(f"{name:<{width}}  {value}")


def print_fields(fields: Mapping[str, Any]) -> None:
    rows = [(name, about["dtype"], shape_text(about["shape"])) for name, about in fields.items()]
    print_table(("field", "dtype", "shape"), rows)


def figure(value: Any) -> str:
    """A number for a table: whole ones in full, others to a few digits, and a dash for none."""
    if value is None:
        return "-"
    if isinstance(value, float) and not 1000 <= abs(value) < 1e9:
        return f"{value:.4g}"
    return f"{value:,.0f}" if isinstance(value, float) else f"{value:,}"


def shown(url: str) -> str:
    """A path or URL as the user gave it, less any credentials."""
    from diskreplay.base.urls import shown_url

    return shown_url(url)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def episodes_text(ids: Collection[int]) -> str:
    runs: list[list[int]] = []
    for each in sorted(ids):
        if runs and runs[-1][1] == each - 1:
            runs[-1][1] = each
        else:
            runs.append([each, each])
    return f"episode{'s' * (len(ids) > 1)} {ranges_text(runs)}"


def ranges_text(runs: list[list[int]]) -> str:
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def shape_text(shape: Iterable[int | None]) -> str:
    return " x ".join("*" if size is None else str(size) for size in shape) or "scalar"


def byte_count(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    is_odd = isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value))
    return str(value) if is_odd else value
