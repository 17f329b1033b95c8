"""Which field a source's column becomes: by its usual spellings, or by `--map`."""

import re
import shlex
from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any

from diskreplay.errors import UsageError
from diskreplay.schema.nesting import is_under

SPELLINGS = {
    "obs": ("observations", "observation"),
    "next_obs": ("next_observations", "next_observation", "new_obs"),
    "action": ("actions", "acts"),
    "reward": ("rewards", "rews"),
    "terminated": (
        "terminals",
        "terminations",
        "terminateds",
        "terminal",
        "is_terminal",
        "dones",
        "done",
    ),
    "truncated": ("timeouts", "truncations", "truncateds", "timeout"),
    "info": ("infos",),
}
# Columns that are there to mark episodes, the likeliest first.
LAST_ROWS = ("episode_terminals", "is_last")
FIRST_ROWS = ("episode_starts", "is_first")
MARKERS = (*LAST_ROWS, *FIRST_ROWS, "episode_id", "episode_index", "episode", "eps_id", "step_type")
EPISODE_WORD = r"(?:traj(?:ectory)?|ep(?:isode)?|demo|rollout|trial|seq(?:uence)?)[_-]?"
EPISODE_NAME = re.compile(rf"(?:{EPISODE_WORD})?\d+", re.IGNORECASE)


def top(name: str) -> str:
    return name.partition("/")[0]


def usual_names(columns: Collection[str]) -> dict[str, str]:
    """Our name for each column. Of two spellings of one thing, the likelier one gets it."""
    tops, renames = set(map(top, columns)), {}
    in_any_case = {name.lower(): name for name in sorted(tops)}
    for usual, spellings in SPELLINGS.items():
        exact = (name for name in (usual, *spellings) if name in tops)
        if found := next(chain(exact, filter(None, map(in_any_case.get, (usual, *spellings)))), ""):
            renames[found] = usual
    parts = {name: name.partition("/") for name in columns}
    return {
        name: renames.get(one, one) + slash + rest for name, (one, slash, rest) in parts.items()
    }


def usual_name(column: str) -> str:
    return usual_names([column])[column]


def way_without(column: str) -> str:
    """Advice to end a refusal with, unless the dataset would be useless without the column."""
    name = usual_name(column)
    if name in ("obs", "terminated", "truncated", *MARKERS) or is_under(name, "action"):
        return ""
    return f"; pass --exclude {shlex.quote(column)} to import without it"


def listed(option: str, given: Any) -> tuple[str, ...]:
    """An option that takes one name or several."""
    try:
        found = (given,) if isinstance(given, str) else tuple(given)
    except TypeError:
        found = (given,)
    if not all(isinstance(name, str) and name for name in found):
        raise UsageError(f"{option} must be names, not {given!r}")
    return found


def checked_map(given: Any) -> dict[str, str]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise UsageError(f"map must give a field for each column, as a dict, not {given!r}")
    sources, fields = listed("map", given.keys()), listed("map", given.values())
    for field in fields:
        if "" in field.split("/"):
            raise UsageError(f"--map: {field!r} is not a field's name")
        if fields.count(field) > 1:
            raise UsageError(f"--map gives two columns the name {field!r}; make them {field}/NAME")
    return dict(zip(sources, fields, strict=True))


def mapping_rule(rules: Mapping[str, str], column: str, usual: str) -> tuple[str, str] | None:
    """The source in `rules` that covers a column most closely, and the name that it gives."""
    for spelling in (column, usual):
        if found := [source for source in rules if is_under(spelling, source)]:
            source = max(found, key=len)
            return source, rules[source] + spelling.removeprefix(source)
    if usual.startswith("next_"):  # It follows its observation.
        rule = mapping_rule(rules, column.removeprefix("next_"), usual.removeprefix("next_"))
        if rule and (is_under(rule[1], "obs") or is_under(usual, "next_obs")):
            return rule[0], f"next_{rule[1]}"
    return None
