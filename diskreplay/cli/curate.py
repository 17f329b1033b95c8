"""`diskreplay tag`, `trim` and `fields`: they curate a store in place, each in one commit."""

from functools import partial
from typing import Annotated

import typer

from diskreplay.cli import arguments, dialogue, terminal
from diskreplay.cli.terminal import counted, say, shown


def tag(
    store: arguments.StoreArgument,
    tags: Annotated[
        list[str],
        typer.Argument(metavar="KEY=VALUE", help="A value is read as JSON, or else as text."),
    ],
    episodes: arguments.EpisodesOption = None,
    where: arguments.WhereOption = None,
) -> None:
    """Set keys in the metadata of episodes.

    Choose the episodes with --episodes or --where. Their other keys are kept, and the value null
    removes a key.
    """
    given, selection = arguments.pairs_of("KEY=VALUE", tags), arguments.selection(episodes, where)
    if not selection:
        raise typer.BadParameter("say which episodes to tag: --episodes or --where")

    from diskreplay.base.conditions import value_of
    from diskreplay.curation import edits

    count = edits.tag(store, selection, {key: value_of(text) for key, text in given.items()})
    say(f"Tagged {counted(count, 'episode')} in {shown(store)}")


def trim(
    store: arguments.StoreArgument,
    episodes: arguments.EpisodesOption = None,
    where: arguments.WhereOption = None,
    head: Annotated[int, typer.Option(min=0, metavar="N", help="Remove the first N steps.")] = 0,
    tail: Annotated[int, typer.Option(min=0, metavar="N", help="Remove the last N steps.")] = 0,
    idle: Annotated[
        str | None,
        typer.Option(
            metavar="FIELD",
            help="Remove the steps at each end in which this field does not change.",
        ),
    ] = None,
    tolerance: Annotated[
        float,
        typer.Option(min=0, metavar="X", help="Count values within X of the resting one as idle."),
    ] = 0,
    ended: Annotated[
        str | None,
        typer.Option(
            metavar="HOW",
            help="Have each shortened episode end as terminated or truncated, by setting that "
            "flag on its last step. By default, one that loses its end counts as cut.",
        ),
    ] = None,
    yes: arguments.YesFlag = False,
) -> None:
    """Remove steps from the start and end of episodes.

    What remains of each episode counts as a whole episode, and its steps keep their ids. By
    default, every episode is trimmed.
    """
    if bool(head or tail) == (idle is not None) or (tolerance and idle is None):
        raise typer.BadParameter("say what to trim: --head and --tail, or --idle and --tolerance")
    selection = arguments.selection(episodes, where)

    from diskreplay.curation import edits, trimming

    rule = trimming.Ends(head, tail) if idle is None else trimming.Idle(idle, tolerance)
    steps, count = edits.trim(store, selection, rule, partial(dialogue.confirm, yes=yes), ended)
    say(f"Trimmed {counted(steps, 'step')} from {counted(count, 'episode')} in {shown(store)}")


def fields(
    store: arguments.StoreArgument,
    drop: Annotated[
        list[str] | None, typer.Option(metavar="FIELD", help="Remove this field. May be repeated.")
    ] = None,
    rename: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="Rename a field. May be repeated.")
    ] = None,
    add: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIELD=VALUE",
            help="Add a field with this value at every step. May be repeated.",
        ),
    ] = None,
    yes: arguments.YesFlag = False,
    checkpoint: arguments.CheckpointOption = None,
) -> None:
    """List, drop, rename or add fields.

    Fields are dropped first, then renamed, then added. No stored data is rewritten.
    """
    renames, constants = arguments.pairs_of("--rename", rename), arguments.pairs_of("--add", add)
    if checkpoint is not None and (drop or renames or constants):
        raise typer.BadParameter("a checkpoint cannot be edited", param_hint="--checkpoint")

    from diskreplay.base.conditions import value_of
    from diskreplay.curation import edits
    from diskreplay.store.overview import describe

    if drop or renames or constants:
        values = {name: value_of(text) for name, text in constants.items()}
        confirm = partial(dialogue.confirm, yes=yes)
        edits.change_fields(store, arguments.items_of(drop), renames, values, confirm)
    terminal.print_fields(describe(store, checkpoint)["fields"])
