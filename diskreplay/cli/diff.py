"""`diskreplay diff`."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from diskreplay.cli import arguments, terminal
from diskreplay.cli.terminal import say

_VALUE_WIDTH = 60


def diff(
    store: arguments.StoreArgument,
    earlier: Annotated[
        str | None,
        typer.Option("--from", metavar="NAME", help="A checkpoint. By default, the newest."),
    ] = None,
    later: Annotated[
        str | None,
        typer.Option("--to", metavar="NAME", help="Another. By default, the store as it is now."),
    ] = None,
    as_json: arguments.JsonFlag = False,
) -> None:
    """List what has changed since a checkpoint.

    Prints the episodes that were added, removed, trimmed, continued and retagged, and the fields
    and metadata that changed. It exits with status 0 whether or not anything has.
    """
    from diskreplay.curation.difference import difference

    report = difference(store, earlier, later)
    if as_json:
        terminal.print_json(report)
        return
    say(f"From checkpoint {report['from']!r} to {'now' if later is None else repr(later)}:")
    for line in list(_lines(report)) or ["nothing has changed"]:
        say(f"  {line}")


def _lines(report: dict[str, Any]) -> Iterator[str]:
    for kind in ("added", "removed"):
        if report[kind]:
            yield f"{kind} {terminal.episodes_text(report[kind])}"
    for kind in ("trimmed", "continued"):
        for each in report[kind]:
            yield f"{kind} episode {each['id']}: {each['from']:,} -> {each['to']:,} steps"
    for each in report["retagged"]:
        yield f"retagged episode {each['id']}: {', '.join(_changes(each['changes']))}"
    fields = report["fields"]
    for kind in ("added", "removed", "changed"):
        yield from (f"{kind} field {name}" for name in fields[kind])
    yield from (f"renamed field {old} -> {new}" for old, new in fields["renamed"].items())
    yield from (f"changed metadata {change}" for change in _changes(report["metadata"]))


def _changes(changes: dict[str, Any]) -> Iterator[str]:
    for key, change in changes.items():
        texts = (json.dumps(value, ensure_ascii=False) for value in change.values())
        yield f"{key} " + " -> ".join(terminal.shortened(text, _VALUE_WIDTH) for text in texts)
