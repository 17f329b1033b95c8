"""`diskreplay copy`, `merge`, `split` and `rewrite`: they never change their sources."""

import re
from typing import Annotated, Any

import typer

from diskreplay.cli import arguments
from diskreplay.cli.dialogue import progress, stopping_on_terminate
from diskreplay.cli.terminal import byte_count, counted, say, shown

NewStore = Annotated[
    str,
    typer.Argument(metavar="DEST", help="The new store's path or URL. It must be new or empty."),
]


def _destination(flag: str) -> Any:
    return typer.Argument(
        metavar="DEST", help=f"A path or URL. Without {flag}, a new or empty one."
    )


def copy(
    store: arguments.StoreArgument,
    dest: Annotated[str, _destination("--update")],
    update: Annotated[
        bool,
        typer.Option(
            "--update", help="Bring an earlier copy up to date, moving only what it lacks."
        ),
    ] = False,
    checkpoint: arguments.CheckpointOption = None,
) -> None:
    """Copy a store exactly, also to or from a bucket.

    The copy has the same ids, priorities, random state, checkpoints and connector state. Every
    checksum is verified on the way. If a writer is running, the copy is the store as of one commit.
    """
    if update and checkpoint is not None:
        raise typer.BadParameter("an update brings every checkpoint", param_hint="--checkpoint")

    from diskreplay.curation import copying

    with stopping_on_terminate(), progress("copying") as report:
        if update:
            moved = copying.update(store, dest, report)
        else:
            copying.copy(store, dest, report, checkpoint)
    if update:
        say(
            f"Updated {shown(dest)}: moved {counted(moved.files, 'file')}, {byte_count(moved.size)}"
        )
    else:
        _report(dest)


def merge(
    stores: arguments.StoresArgument,
    dest: Annotated[str, _destination("--append")],
    fields: arguments.FieldsOption = None,
    append: Annotated[
        bool,
        typer.Option(
            "--append", help="Add to an existing store the episodes that no merge has brought it."
        ),
    ] = False,
    checkpoint: arguments.CheckpointOption = None,
) -> None:
    """Combine the episodes of several stores in one.

    The stores must have the same fields. With --fields, only the named ones must agree. Episode
    endings, metadata and priorities are kept, and steps get new ids.
    """
    from diskreplay.curation import appending, regroup
    from diskreplay.multi import find_stores

    with stopping_on_terminate(), progress("merging") as report:
        given = find_stores(stores), dest, arguments.items_of(fields) or None, report, checkpoint
        if append:
            _report_appended(dest, appending.append(*given))
            return
        regroup.merge(*given)
    _report(dest)


def split(
    store: arguments.StoreArgument,
    dests: Annotated[
        list[str], typer.Argument(metavar="DEST", help="A new or empty path or URL for each part.")
    ],
    fractions: Annotated[
        str | None,
        typer.Option(
            metavar="A/B",
            help="Give the parts these shares of the episodes, as in 90/10. By default, they "
            "are equal.",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Seed the choice of episodes.")] = 0,
    episodes: arguments.EpisodesOption = None,
    where: arguments.WhereOption = None,
    checkpoint: arguments.CheckpointOption = None,
) -> None:
    """Split a store's episodes at random among new stores.

    Each episode goes whole to one of them. Episode endings, metadata and priorities are kept, and
    steps get new ids.
    """
    shares, chosen = _shares(fractions, len(dests)), arguments.selection(episodes, where)

    from diskreplay.curation import regroup

    with stopping_on_terminate(), progress("splitting") as report:
        regroup.split(store, dests, chosen, shares, seed, report, checkpoint)
    for dest in dests:
        _report(dest)


def rewrite(
    store: arguments.StoreArgument,
    dest: NewStore,
    episodes: arguments.EpisodesOption = None,
    where: arguments.WhereOption = None,
    fields: arguments.FieldsOption = None,
    cast: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD=DTYPE", help="Change a field's dtype. May be repeated."),
    ] = None,
    resize: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD=HxW", help="Resize a field's images. May be repeated."),
    ] = None,
    compression: arguments.CompressionOption = None,
    reorder: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIELD=NAME,...",
            help="Put a field's named elements in this order. May be repeated.",
        ),
    ] = None,
    derive_next_obs: Annotated[
        bool,
        typer.Option(
            "--derive-next-obs",
            help="Take next_obs from the following step. A terminal step repeats its observation, "
            "and the last step of any other episode is dropped.",
        ),
    ] = False,
    checkpoint: arguments.CheckpointOption = None,
) -> None:
    """Copy a store with other fields, dtypes, sizes or codecs.

    Episode endings, metadata and priorities are kept, and steps get new ids. Lossy images are
    encoded again only if they are given another size or codec.
    """
    chosen, codecs = arguments.selection(episodes, where), arguments.chosen_codecs(compression)
    sizes = {name: _size(text) for name, text in arguments.pairs_of("--resize", resize).items()}

    from diskreplay.curation import regroup
    from diskreplay.curation.conversion import Conversion
    from diskreplay.schema.compression import Rules

    orders = {
        name: arguments.items_of([text])
        for name, text in arguments.pairs_of("--reorder", reorder).items()
    }
    changes = (
        arguments.items_of(fields) or None,
        arguments.pairs_of("--cast", cast),
        sizes,
        Rules.checked(codecs),
    )
    with stopping_on_terminate(), progress("rewriting") as report:
        regroup.rewrite(
            store, dest, chosen, Conversion(*changes, orders, derive_next_obs), report, checkpoint
        )
    _report(dest)


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9][0-9]{0,4})[xX]([1-9][0-9]{0,4})", text)):
        raise typer.BadParameter(f"{text!r} is not a size such as 224x224", param_hint="--resize")
    return int(match[1]), int(match[2])


def _shares(fractions: str | None, parts: int) -> list[Any]:
    from fractions import Fraction

    if parts < 2:
        raise typer.BadParameter("name at least two parts", param_hint="DEST")
    texts = ["1"] * parts if fractions is None else re.split(r"[/,:]", fractions)
    are_numbers = all(re.fullmatch(r"[0-9]{0,12}\.?[0-9]{1,12}", text) for text in texts)
    if len(texts) != parts or not are_numbers or not all(map(Fraction, texts)):
        raise typer.BadParameter(
            f"{parts} parts need {parts} positive shares, as in 90/10, not {fractions!r}",
            param_hint="--fractions",
        )
    return list(map(Fraction, texts))


def _report_appended(url: str, outcomes: list[Any]) -> None:
    episodes, steps = sum(each.added for each in outcomes), sum(each.steps for each in outcomes)
    say(f"Appended {counted(episodes, 'episode')}, {counted(steps, 'step')}, to {shown(url)}")
    if skipped := sum(each.skipped for each in outcomes):
        say(f"Skipped {counted(skipped, 'episode')} that it has had before")
    for each in outcomes:
        if each.open:
            say(f"Left out {counted(each.open, 'open episode')} of {each.url}")


def _report(url: str) -> None:
    from diskreplay.store.overview import describe

    made = describe(url)
    counts = f"{counted(made['episodes'], 'episode')}, {counted(made['steps'], 'step')}"
    say(f"Wrote {shown(url)}: {counts}, {byte_count(made['bytes'])}")
