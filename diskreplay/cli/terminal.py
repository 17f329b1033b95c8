"""What all commands share: safe text, JSON, tables, progress bars and confirmations."""

import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from diskreplay.errors import UsageError

StoreArgument = Annotated[str, typer.Argument(metavar="STORE", help="A store's path or URL.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
YesFlag = Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")]


def safe_text(text: str) -> str:
    """Stored text with control characters escaped, so that it cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(line: str = "") -> None:
    print(safe_text(line))


def print_json(report: Any) -> None:
    """Strict JSON: NaN and the infinities become text."""
    print(json.dumps(_plain(report), indent=2))


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[Any]], right: Iterable[str] = ()
) -> None:
    """`right` names the columns to align on the right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table, right = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False), set(right)
    for heading in headings:
        justify: Any = "right" if heading in right else "left"
        table.add_column(Text(safe_text(heading)), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*(Text(safe_text(str(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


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
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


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
