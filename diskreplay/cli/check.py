"""`diskreplay check`."""

import shlex
from typing import TYPE_CHECKING, Annotated, Any

import typer

from diskreplay.cli import arguments, dialogue, terminal
from diskreplay.cli.terminal import counted, say

if TYPE_CHECKING:
    from diskreplay.review import Problem

_TAG = "problems"
_JSON_KEYS = ("episode", "kind", "field", "step", "detail")
_MOST_NAMED = 20
_DELETE = "diskreplay delete {store} {which}"
_LOOK = "see it with `diskreplay view {store}`; drop the episodes with `" + _DELETE + "`"
_REMEDIES = {
    "nan": _LOOK,
    "frozen": _LOOK,
    "gap": _LOOK,
    "idle": "cut the rest off with `diskreplay trim {store} {which} --idle {field} --tolerance T`, "
    "where T is the distance above",
    "outlier": _LOOK,
    "duplicate": f"drop the copies with `{_DELETE}`",
    "short": f"drop them with `{_DELETE}`",
    "interrupted": f"drop them with `{_DELETE}`",
}


def check(
    store: arguments.StoreArgument,
    tag: Annotated[
        bool,
        typer.Option("--tag", help="Put the kinds found in each checked episode's problems list."),
    ] = False,
    as_json: arguments.JsonFlag = False,
    episodes: arguments.EpisodesOption = None,
    where: arguments.WhereOption = None,
    checkpoint: arguments.CheckpointOption = None,
) -> None:
    """Find bad episodes, such as those with a frozen camera.

    Reports nan, frozen, gap, idle, outlier, duplicate, short and interrupted, by episode and step,
    and exits with status 1 if it finds any. To look for damaged files, use verify.
    """
    selection = arguments.selection(episodes, where)
    if tag and checkpoint is not None:
        raise typer.BadParameter("a checkpoint cannot be changed", param_hint="--tag")

    import diskreplay as dr
    from diskreplay.curation import edits
    from diskreplay.review.survey import Survey
    from diskreplay.store.overview import require_no_writer
    from diskreplay.store.scan import Scan

    if tag:
        require_no_writer(store)
    with (
        Scan(store, checkpoint) as scan,
        dr.open(store, mode="r", checkpoint=checkpoint, cache="64MB") as reader,
        dialogue.progress("checking") as report,
    ):
        records = selection.required(scan)
        problems = Survey(scan, reader).problems(records, report)
    if tag:
        metadata = {each: scan.metadata(each) for each in records["id"].tolist()}
        if changes := _changed_tags(metadata, problems):
            edits.tag_each(scan, changes)
    if as_json:
        rows = [{key: getattr(problem, key) for key in _JSON_KEYS} for problem in problems]
        terminal.print_json({"problems": rows})
    else:
        _print(problems, len(records), terminal.shown(store), tag)
    raise typer.Exit(1 if problems else 0)


def _changed_tags(metadata: dict[int, Any], problems: list["Problem"]) -> dict[int, Any]:
    """Names that the user has put in a list stay."""
    kinds: dict[int, set[str]] = {}
    for problem in problems:
        kinds.setdefault(problem.episode, set()).add(problem.kind)
    changes = {}
    for episode, own in metadata.items():
        old = own.get(_TAG) if isinstance(own, dict) else None
        listed = old if isinstance(old, list) else [] if old is None else [old]
        new = [name for name in listed if not (isinstance(name, str) and name in _REMEDIES)]
        new += [kind for kind in _REMEDIES if kind in kinds.get(episode, ())]
        if new != listed:
            changes[episode] = {_TAG: new or None}
    return changes


def _print(problems: list["Problem"], checked: int, store: str, is_tagged: bool) -> None:
    if not problems:
        say(f"Found no problems in {counted(checked, 'episode')} of {store}")
        return
    rows = [
        (p.episode, terminal.ranges_text([[p.step, p.stop - 1]]), p.kind, p.field or "-", p.detail)
        for p in problems
    ]
    terminal.print_table(["episode", "steps", "problem", "field", "detail"], rows, ["episode"])
    bad = len({problem.episode for problem in problems})
    say()
    say(f"Found {counted(len(problems), 'problem')} in {bad:,} of {counted(checked, 'episode')}.")
    for kind in _REMEDIES:
        if found := [problem for problem in problems if problem.kind == kind]:
            say(f"{kind}: {_remedy(found, store, is_tagged)}")


def _remedy(found: list["Problem"], store: str, is_tagged: bool) -> str:
    ids, (_, kind, field, *_) = sorted({problem.episode for problem in found}), found[0]
    if len(ids) <= _MOST_NAMED:
        which, first = f"--episodes {','.join(map(str, ids))}", ""
    else:
        which, first = f"--where {_TAG}~{kind}", "" if is_tagged else "check with --tag, and then "
    names = {"store": shlex.quote(store), "which": which, "field": shlex.quote(field or "")}
    return first + _REMEDIES[kind].format(**names)
