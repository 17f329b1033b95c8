"""What all commands share: options, safe text, tables, progress bars and confirmations."""

import json
import math
import re
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from diskreplay.errors import UsageError

if TYPE_CHECKING:
    from diskreplay.curation.selection import Selection

StoreArgument = Annotated[str, typer.Argument(metavar="STORE", help="A store's path or URL.")]
StoresArgument = Annotated[
    list[str],
    typer.Argument(metavar="STORE", help="Stores, folders of stores, or quoted glob patterns."),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
YesFlag = Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")]
FieldsOption = Annotated[
    list[str] | None,
    typer.Option("--fields", metavar="NAMES", help="Use only these fields, separated by commas."),
]

CheckpointOption = Annotated[
    str | None,
    typer.Option("--checkpoint", metavar="NAME", help="Read the store as it was at a checkpoint."),
]

EpisodesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--episodes", "--episode", metavar="IDS", help="Choose episodes by id, as in 3,7,10-19."
    ),
]
WhereOption = Annotated[
    list[str] | None,
    typer.Option(
        "--where",
        metavar="CONDITION",
        help="Choose the episodes that meet a condition, such as success=true or "
        "'length>100'. If it is repeated, all must hold.",
    ),
]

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


def figure(value: Any) -> str:
    """A number for a table: whole ones in full, others to a few digits, and a dash for none."""
    if value is None:
        return "-"
    if isinstance(value, float) and not 1000 <= abs(value) < 1e9:
        return f"{value:.4g}"
    return f"{value:,.0f}" if isinstance(value, float) else f"{value:,}"


def shown(url: str) -> str:
    """A path or URL as the user gave it, less any credentials."""
    from diskreplay.urls import shown_url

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


def items_of(values: Iterable[str] | None) -> list[str]:
    """An option that may be repeated, and whose values may be lists with commas."""
    return [item.strip() for value in values or () for item in value.split(",")]


def id_ranges(option: str, values: Iterable[str] | None) -> list[range]:
    """Ids given as in `3,7,10-19`, where a range includes both ends."""
    ranges = []
    for item in items_of(values):
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", item)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise typer.BadParameter(
                f"{item!r} is neither an id nor a rising range, such as 10-19", param_hint=option
            )
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return ranges


def selection(episodes: Iterable[str] | None, where: Iterable[str] | None) -> "Selection":
    """From `--episodes` and `--where`."""
    from diskreplay import conditions

    try:
        chosen = id_ranges("--episodes", episodes), conditions.checked(where or ())
    except UsageError as error:
        raise typer.BadParameter(str(error), param_hint="--where") from None

    from diskreplay.curation.selection import Selection

    return Selection(*chosen)


def pairs_of(option: str, values: Iterable[str] | None) -> dict[str, str]:
    """An option that may be repeated, with values of the form NAME=VALUE."""
    pairs: dict[str, str] = {}
    for text in values or ():
        name, equals, value = text.partition("=")
        if not (name and equals) or name in pairs:
            fault = f"{name!r} is named twice" if name in pairs else f"{text!r} is not NAME=VALUE"
            raise typer.BadParameter(fault, param_hint=option)
        pairs[name] = value
    return pairs


def shape_text(shape: Iterable[int | None]) -> str:
    return " x ".join("*" if size is None else str(size) for size in shape) or "scalar"


def byte_count(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int | None], None]]:
    """Yields `report(done, total)`. The bar shows on standard error, if that is a terminal."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task(escape(safe_text(label)), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def stopping_on_terminate() -> Iterator[None]:
    """A scheduler's SIGTERM acts as Ctrl-C does, even in a job started with that one ignored."""
    quiet_until = 0.0

    def stop(*_: object) -> None:
        """Several often come together, and the later ones must not cut the cleaning up short."""
        nonlocal quiet_until
        if (now := time.monotonic()) >= quiet_until:
            quiet_until = now + 1
            signal.raise_signal(signal.SIGINT)

    interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
    terminate = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGTERM, terminate)


def confirm(plan: str, yes: bool) -> None:
    """Say what is about to be destroyed, and stop unless the user agrees."""
    print(safe_text(plan), file=sys.stderr)
    if not yes and not (sys.stdin.isatty() and typer.confirm("Go on?", err=True)):
        raise UsageError("nothing was changed; pass --yes to go on")


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    is_odd = isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value))
    return str(value) if is_odd else value
