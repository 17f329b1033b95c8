"""`diskreplay show`."""

from typing import Annotated, Any

import typer

from diskreplay.cli import arguments, terminal
from diskreplay.cli.terminal import figure, say

_NEWEST = 10
# The most numbers of one value to spell out, and of characters: in a table, and for a lone step.
_IN_A_TABLE = 8, 40
_ALONE = 64, 2000


def show(
    store: arguments.StoreArgument,
    ids: Annotated[
        list[str] | None,
        typer.Option("--ids", "--id", metavar="IDS", help="Print these steps, as in 3,7,10-19."),
    ] = None,
    episodes: Annotated[
        list[str] | None,
        typer.Option(
            "--episodes", "--episode", metavar="IDS", help="Print the steps of these episodes."
        ),
    ] = None,
    top: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Print the N steps of highest priority.")
    ] = None,
    fields: arguments.FieldsOption = None,
    limit: arguments.LimitOption = None,
    as_json: arguments.JsonFlag = False,
    checkpoint: arguments.CheckpointOption = None,
) -> None:
    """Print steps, chosen by id, episode or priority.

    By default it prints the newest 10 steps. A table leaves out next_obs, and shows only the range
    of a large array. A single step shows more, and --json shows everything.
    """
    step_ranges, episode_ranges = (
        arguments.id_ranges("--ids", ids),
        arguments.id_ranges("--episodes", episodes),
    )
    if sum(map(bool, (step_ranges, episode_ranges, top))) > 1:
        raise typer.BadParameter("choose one of --ids, --episodes and --top")

    from diskreplay.curation import steps
    from diskreplay.store.scan import Scan

    with Scan(store, checkpoint) as source:
        if step_ranges:
            picked = steps.by_id(source, step_ranges)
        elif episode_ranges:
            picked = source.steps(steps.episodes_by_id(source, episode_ranges)["id"])
        elif top:
            picked = steps.most_urgent(source, top)
        else:
            picked = source.newest_steps(_NEWEST if limit is None else limit or source.size)
        limit = arguments.most_rows(limit, is_table=not (as_json or top))
        shown, names = picked.take(slice(limit)), source.fields(arguments.items_of(fields) or None)
        if source.schema and not (as_json or fields) and len(shown.ids) > 1:
            names = [name for name in names if name not in source.schema.predecessors]
        rows = steps.read_steps(source, shown, names)
    if as_json:
        terminal.print_json(rows)
        return
    _print_steps(rows, names)
    if len(shown.ids) < len(picked.ids):
        say()
        say(f"{len(picked.ids):,} steps; {len(rows):,} shown (--limit 0 shows all)")


def _print_steps(rows: list[dict[str, Any]], names: list[str]) -> None:
    headings = "id", "episode", "step", "priority"
    room = _ALONE if len(rows) == 1 else _IN_A_TABLE
    cells = [
        (
            *(row["id"], row["episode"], row["step"], figure(row["priority"])),
            *(_value(row["fields"][name], *room) for name in names),
        )
        for row in rows
    ]
    if len(rows) == 1:
        terminal.print_table(("field", "value"), zip((*headings, *names), cells[0], strict=True))
    elif rows:
        terminal.print_table((*headings, *names), cells, right=headings)
    else:
        say("0 steps")


def _value(value: Any, most_numbers: int, most_characters: int) -> str:
    if isinstance(value, str):
        return terminal.shortened(repr(value), most_characters)
    if value.size <= most_numbers:
        return _spelled(value.tolist())
    outline = f"{value.dtype}[{'x'.join(map(str, value.shape))}]"
    if value.dtype.kind == "c":
        return outline
    return f"{outline} {_spelled(value.min().item())}..{_spelled(value.max().item())}"


def _spelled(value: Any) -> str:
    if isinstance(value, list):
        return f"[{' '.join(map(_spelled, value))}]"
    if isinstance(value, float) and 1000 <= abs(value) < 1e15:  # Such as a Unix time.
        return f"{value:.3f}".rstrip("0").rstrip(".")
    return f"{value:.4g}" if isinstance(value, float | complex) else str(value)
