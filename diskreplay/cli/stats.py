"""`diskreplay stats`."""

import sys
from itertools import pairwise
from typing import Annotated, Any

import typer

from diskreplay.cli import arguments, dialogue, terminal
from diskreplay.cli.terminal import counted, figure, say

_BAR = 40


def stats(
    store: arguments.StoreArgument,
    fields: arguments.FieldsOption = None,
    bins: Annotated[
        int, typer.Option(min=1, max=1000, metavar="N", help="Give a histogram at most N bins.")
    ] = 10,
    as_json: arguments.JsonFlag = False,
    episodes: arguments.EpisodesOption = None,
    where: arguments.WhereOption = None,
    elements: Annotated[
        bool,
        typer.Option(
            "--elements",
            help="Print a row, with quantiles, for each vector element or image channel.",
        ),
    ] = False,
    checkpoint: arguments.CheckpointOption = None,
) -> None:
    """Print statistics of the fields, and histograms.

    Reads every step. Prints each field's range, mean, standard deviation and number of NaNs and
    infinities, and then histograms of returns, episode lengths and priorities.
    """
    selection = arguments.selection(episodes, where)

    from diskreplay.curation.statistics import statistics
    from diskreplay.store.scan import Scan

    with Scan(store, checkpoint) as source, dialogue.progress("reading") as report:
        result = statistics(source, selection, arguments.items_of(fields) or None, bins, report)
    if not elements:
        del result["elements"]
    if as_json:
        terminal.print_json(result)
        return
    endings = ", ".join(f"{count:,} {name}" for name, count in result["ended"].items() if count)
    totals = f"{counted(result['steps'], 'step')}, {counted(result['episodes'], 'episode')}"
    say(totals + f" ({endings})" * bool(endings))
    if result["steps"]:
        _print_elements(result["elements"]) if elements else _print_fields(result["fields"])
        for name in ("returns", "lengths", "priorities"):
            if result[name]:
                _print_histogram(name, result[name])


def _print_fields(fields: dict[str, Any]) -> None:
    keys = "min", "max", "mean", "std", "nans", "infinities"
    headings = "min", "max", "mean", "std", "NaN", "infinite"
    rows = [(name, *(figure(about[key]) for key in keys)) for name, about in fields.items()]
    say()
    terminal.print_table(("field", *headings), rows, right=headings)


def _print_elements(fields: dict[str, Any]) -> None:
    import numpy as np

    keys, rows = ("min", "q01", "q50", "q99", "max", "mean", "std"), []
    for name, found in fields.items():
        for at in np.ndindex(np.shape(found["mean"])):
            rows.append(
                (name + str(list(at) or ""), *(figure(float(found[key][at])) for key in keys))
            )
    say()
    terminal.print_table(("field", *keys), rows, right=keys)


def _print_histogram(name: str, about: dict[str, Any]) -> None:
    odd = about["nans"] + about["infinities"]
    note = f" ({odd:,} not finite, and left out)" * bool(odd)
    say()
    if about["min"] == about["max"]:
        say(f"{name}: {'none' if about['min'] is None else 'all ' + figure(about['min'])}{note}")
        return
    figures = (f"{key} {figure(about[key])}" for key in ("min", "median", "mean", "max"))
    say(f"{name}: {', '.join(figures)}{note}")
    # Whole edges come with whole values, of which a bin's highest is one under the next edge.
    labels = [
        (figure(low), figure(high - isinstance(high, int)))
        for low, high in pairwise(about["edges"])
    ]
    width, tallest = max(len(label) for pair in labels for label in pair), max(about["counts"])
    mark = "█" if "utf" in (sys.stdout.encoding or "").lower() else "#"
    for (low, high), count in zip(labels, about["counts"], strict=True):
        bar = mark * -(-count * _BAR // tallest)
        say(f"  {low:>{width}} to {high:>{width}}  {count:>{len(figure(tallest))},} {bar}".rstrip())
