"""What metadata says of a dataset: its rate, its elements' names, its tasks and its times.

An episode's own word counts first, and its store's otherwise. But if all episodes say one thing
about their dataset and the store says another, the store's is a correction, and counts.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from math import inf, prod
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import SchemaError, UsageError
from diskreplay.schema.field import Field, is_text, varies

# The keys of an episode's metadata that may describe its whole dataset.
DATASET_KEYS = (
    "dataset",
    "fps",
    "robot_type",
    "env_id",
    "env_spec",
    "observation_space",
    "action_space",
)
_FEATURES = ("dataset", "features")
_INSTRUCTION = re.compile(r"(.*[/_.])?(instruction|prompt|task)", re.IGNORECASE)

# A fact's place in metadata: a key, one under "dataset", or a field under its "features".
Place = tuple[str, ...]


class Facts:
    """Those of a store, or of some of its episodes.

    Attributes:
        episodes: lists the episodes' metadata. It may be slow, and is called only if need be.
        label: what a message calls the dataset.
    """

    def __init__(
        self,
        metadata: Mapping[str, Any],
        episodes: Callable[[], Iterable[Any]] = tuple,
        label: str = "the store",
        is_corrected: bool = False,
        gone: Iterable[str] = (),
    ) -> None:
        """Only all of a store's episodes show a correction, so a choice of them `is_corrected`.

        What all the chosen say replaces the store's word, which would pass for a correction of
        them wherever they are written together.
        """
        self._is_corrected, self._gone = is_corrected, dict.fromkeys(gone)
        self.metadata: dict[str, Any] = following(dict(metadata), self._gone)
        if is_corrected:
            self.metadata |= said_otherwise(episodes, self.metadata)
        self.episodes, self.label, self.stated = episodes, label, _by_place(self.metadata)

    @cached_property
    def corrections(self) -> dict[str, Any]:
        keys = () if self._is_corrected else said_otherwise(self.episodes, self.metadata)
        return {key: self.metadata[key] for key in keys}

    @cached_property
    def _by_episode(self) -> list[dict[Place, Any]]:
        return [_by_place(self.corrected(episode)) for episode in self.episodes()]

    def corrected(self, episode: Any) -> Any:
        """An episode's metadata as it counts."""
        episode = following(episode, self._gone) if self._gone else episode
        return episode | self.corrections if self.corrections else episode

    def without(self, fields: Iterable[str]) -> "Facts":
        """Those that remain when some fields are left out."""
        return Facts(self.metadata, self.episodes, self.label, self._is_corrected, fields)

    def values(self, *place: str) -> list[Any]:
        """Each different value that the episodes have for a fact."""
        found: list[Any] = []
        for own in self._by_episode:
            value = own.get(place, self.stated.get(place))
            if value is not None and value not in found:
                found.append(value)
        return found or ([self.stated[place]] if place in self.stated else [])

    def agreed(self, *place: str) -> Any:
        """None if the episodes lack the fact, or differ in it."""
        found = self.values(*place)
        return found[0] if len(found) == 1 else None

    def rate(self, way: str) -> float | None:
        """Steps a second, if known. `way` tells the user how to choose among several."""
        rates = [rate for rate in self.values("fps") if rate]
        for rate in rates:
            if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 < rate < inf:
                raise UsageError(f"the fps of {self.label} is {rate!r:.40}, not a rate; {way}")
        if len(rates) > 1:
            listed = ", ".join(f"{rate:g}" for rate in sorted(rates)[:6])
            raise UsageError(f"the episodes of {self.label} differ in fps ({listed}); {way}")
        return rates[0] if rates else None

    def feature(self, field: str) -> dict[str, Any]:
        """What the source of a field said of it, as far as the episodes agree."""
        found = [each for each in self.values(*_place_of(field)) if isinstance(each, dict)]
        return _in_common(found)

    def names(self, name: str, field: Field) -> list[str]:
        """The names of a field's elements, or none if they are unknown or disputed."""
        return _fitting(self.feature(name), field)

    def namings(self, name: str, field: Field) -> list[list[str]]:
        """The store's names for a field's elements, or else each list that an episode gives."""
        place = _place_of(name)
        features = [self.stated[place]] if place in self.stated else self.values(*place)
        return [names for feature in features if (names := _fitting(feature, field))]


class Joining:
    """The facts of several datasets as one. What they dispute goes to their episodes.

    Attributes:
        metadata: what the whole can say.
        handed_down: for each dataset, the facts that its episodes must now state themselves.
    """

    def __init__(self, parts: Sequence[Facts], fields: Mapping[str, Field]) -> None:
        self._parts, agreed = parts, dict[Place, Any]()
        instructions = [*filter(None, (_instructions(part.metadata) for part in parts))]
        disputed = {(key,) for own in instructions if own != instructions[0] for key in own}
        disputed |= {(key,) for key in instructions[0]} if disputed else set()
        # On an episode, these would pass for a correction of its steps' own instructions.
        instruction = instruction_field(fields)
        correcting = ("task", instruction) if instruction else ()
        moved: dict[Place, Place] = {(key,): ("dataset", key) for key in correcting}
        self.handed_down: list[dict[Place, Any]] = [{} for _ in parts]
        for place in dict.fromkeys(place for part in parts for place in part.stated):
            values = [part.stated[place] for part in parts if place in part.stated]
            silent = [part for part in parts if place not in part.stated]
            said = chain(values, _episodes_on(place, silent))
            if place not in disputed and all(value == values[0] for value in said):
                agreed[place] = values[0]
                continue
            if place[:2] == _FEATURES:  # Its names may agree though its type does not.
                common = _in_common([*values, *_episodes_on(place, silent)])
                agreed |= {place: common} if common.get("names") else {}
            for part, own in zip(parts, self.handed_down, strict=True):
                if place in part.stated and _is_worth_a_copy(place, part):
                    own[moved.get(place, place)] = part.stated[place]
        keys = {place: key for part in parts[::-1] for place, key in _feature_keys(part.metadata)}
        self._keys, self.metadata = keys, _as_metadata(agreed, keys)

    def episode(self, part: int, metadata: Any) -> Any:
        """The metadata that an episode of one of the datasets has in the whole."""
        metadata = self._parts[part].corrected(metadata)
        if not self.handed_down[part]:
            return metadata
        own = metadata if isinstance(metadata, dict) else {"metadata": metadata}
        keys = self._keys | dict(_feature_keys(own))
        return _as_metadata(self.handed_down[part] | _by_place(own), keys)


def require_same_order(parts: Sequence[Facts], fields: Mapping[str, Field], way_out: str) -> None:
    """Refuse datasets that have an element of one of `fields` in different places."""
    for name, field in fields.items():
        if len(parts) < 2 or not any(_fitting(p.stated.get(_place_of(name)), field) for p in parts):
            continue
        seen: dict[str, tuple[int, str]] = {}
        for part in parts:
            namings = part.namings(name, field)
            for names in namings:
                _require_in_place(name, names, part.label, seen, way_out)
            seen = {e: (at, part.label) for n in namings for e, at in _places(n).items()} | seen


def following(metadata: Any, renames: Mapping[str, str | None]) -> Any:
    """The metadata of a store or an episode, after some fields get new names, or go (None)."""
    moves = {_place_of(old): new for old, new in renames.items() if old != new}
    moves = dict.fromkeys(_place_of(new) for new in moves.values() if new) | moves
    if not moves.keys() & (keys := dict(_feature_keys(metadata))).keys():
        return metadata
    features = {
        _feature_key(moves.get(place) or "") or key: metadata["dataset"]["features"][key]
        for place, key in keys.items()
        if moves.get(place, key)
    }
    return metadata | {"dataset": metadata["dataset"] | {"features": features}}


def with_names(metadata: Any, field: str, names: list[str]) -> Any:
    """Metadata that gives these names to a field's elements, if it gave them any."""
    if (key := dict(_feature_keys(metadata)).get(_place_of(field))) is None:
        return metadata
    features = metadata["dataset"]["features"]
    features = features | {key: features[key] | {"names": names}}
    return metadata | {"dataset": metadata["dataset"] | {"features": features}}


def described_fields(metadata: Any) -> dict[str, str]:
    """For each feature that some metadata describes, the field that it usually becomes."""
    return {key: place[-1] for place, key in _feature_keys(metadata)}


def instruction_field(fields: Mapping[str, Field]) -> str | None:
    texts = [name for name in fields if is_text(fields[name]) and _INSTRUCTION.fullmatch(name)]
    return "task" if "task" in texts else next(iter(texts), None)


def corrected_task(episode: Any, instruction: str | None) -> str | None:
    """A tag corrects the instruction, as it does for a condition."""
    tags = (episode.get(key) for key in ("task", instruction) if isinstance(episode, dict))
    return next((tag for tag in tags if tag and isinstance(tag, str)), None)


def tasks(
    texts: Collection[str], instruction: str | None, episode: Any, metadata: Mapping[str, Any]
) -> list[str]:
    """Each step's task, from what the field `instruction` holds. Without one, `texts` are blank."""
    if corrected := corrected_task(episode, instruction):
        return [corrected] * len(texts)
    if instruction == "task":  # Exports write it nowhere else, so its blanks must stay.
        return list(texts)
    described = [each for each in (episode, metadata) if isinstance(each, Mapping)]
    about = described[0].get("dataset") if len(described) > 1 else None
    described[1:1] = [about] if isinstance(about, Mapping) else []
    named = (text for each in described for text in _instructions(each).values())
    usual = chain(named, (each.get("env_id") for each in described))
    fallback = next((text for text in usual if text and isinstance(text, str)), "")
    return [text or fallback for text in texts]


def elapsed(timestamps: Array) -> Array:
    """Seconds since an episode's first step. Unix times would not survive float32."""
    return timestamps.astype(np.float64) - float(timestamps[0])


@lru_cache(1024)
def _place_of(field: str) -> Place:
    """LeRobot's spelling of a field's name has the same place as ours."""
    name = re.sub(r"^observation(?=/|$)", "obs", field.replace(".", "/"))
    return (*_FEATURES, "obs/state" if name == "obs" else name)


def _feature_key(field: str) -> str:
    return re.sub(r"^obs(?=\.)", "observation", field.replace("/", "."))


def _feature_keys(metadata: Any) -> Iterator[tuple[Place, str]]:
    for key in _FEATURES:  # Metadata may hold anything.
        metadata = metadata.get(key) if isinstance(metadata, Mapping) else None
    if isinstance(metadata, dict) and len({_place_of(key) for key in metadata}) == len(metadata):
        yield from ((_place_of(key), key) for key in metadata)


def _by_place(metadata: Any) -> dict[Place, Any]:
    if not isinstance(metadata, Mapping):
        return {}
    facts: dict[Place, Any] = {(key,): value for key, value in metadata.items()}
    if isinstance(about := metadata.get("dataset"), dict) and about:
        del facts["dataset",]
        facts |= {("dataset", key): value for key, value in about.items()}
        if features := {place: about["features"][key] for place, key in _feature_keys(metadata)}:
            del facts[_FEATURES]
            facts |= features
    return facts


def _as_metadata(facts: Mapping[Place, Any], feature_keys: Mapping[Place, str]) -> dict[str, Any]:
    """Where one dataset has a plain value in the place of another's group, the group stays."""
    metadata: dict[str, Any] = {}
    groups = {place[:depth] for place in facts for depth in range(1, len(place))}
    for place, value in facts.items():
        if place not in groups:
            group = metadata
            for key in place[:-1]:
                group = group.setdefault(key, {})
            group[feature_keys.get(place, place[-1])] = value
    return metadata


def _episodes_on(place: Place, parts: Iterable[Facts]) -> Iterator[Any]:
    stated = (_by_place(episode) for part in parts for episode in part.episodes())
    return (facts[place] for facts in stated if place in facts)


def _instructions(metadata: Mapping[str, Any]) -> dict[str, Any]:
    keys = ("task", *filter(_INSTRUCTION.fullmatch, metadata))
    return {key: metadata[key] for key in keys if key in metadata}


def said_otherwise(
    episodes: Callable[[], Iterable[Any]], metadata: Mapping[str, Any]
) -> dict[str, Any]:
    """What all episodes say of their dataset, where the store's metadata says something else."""
    found = {}
    for key in (key for key in DATASET_KEYS[1:] if key in metadata):
        said = (each.get(key) if isinstance(each, dict) else None for each in episodes())
        first = next(said, None)
        if first not in (None, metadata[key]) and all(value == first for value in said):
            found[key] = first
    return found


def _is_worth_a_copy(place: Place, part: Facts) -> bool:
    """A table of tasks can be huge, and adds nothing to their texts unless a column indexes it."""
    return place != ("dataset", "tasks") or any(
        each[:2] == _FEATURES and each[-1].startswith("annotation/") for each in part.stated
    )


def _in_common(features: list[Any]) -> dict[str, Any]:
    """Names count as the same however they are nested, and a feature without any has no say."""
    features = [each for each in features if isinstance(each, dict)]
    first, named = features[0] if features else {}, [e for e in features if _names_in(e)]
    common = {k: v for k, v in first.items() if all(each.get(k) == v for each in features)}
    if named and all(_names_in(each) == _names_in(named[0]) for each in named):
        common["names"] = named[0]["names"]
    return common


def _fitting(feature: Any, field: Field) -> list[str]:
    """A picture's names are those of its axes."""
    names = _names_in(feature) if isinstance(feature, dict) else []
    return names if not varies(field) and len(names) == prod(field.shape) else []


def _names_in(feature: dict[str, Any]) -> list[str]:
    return list(_flat(feature.get("names")))


def _flat(names: Any) -> Iterator[str]:
    """Datasets give a list, a list of lists, lists under keys, or each name's position."""
    if isinstance(names, dict):
        are_positions = all(isinstance(value, int) for value in names.values())
        names = sorted(names, key=names.__getitem__) if are_positions else list(names.values())
    for name in names if isinstance(names, list) else ():
        yield from [name] if isinstance(name, str) else _flat(name)


def _places(names: list[str]) -> dict[str, int]:
    return {each: at for at, each in enumerate(names) if names.count(each) == 1}


def _require_in_place(
    field: str, names: list[str], label: str, seen: Mapping[str, tuple[int, str]], way_out: str
) -> None:
    own = _places(names)
    due = {seen[each][0]: each for each in own if each in seen}
    if stray := next((each for each in own if each in seen and seen[each][0] != own[each]), None):
        others = (each for each in names if each not in due.values())
        order = ",".join(due.get(at) or next(others) for at in range(len(names)))
        raise SchemaError(
            f"field {field!r} has {stray!r} as element {seen[stray][0]} in {seen[stray][1]}, and "
            f"as element {own[stray]} in {label}; `diskreplay rewrite STORE DEST --reorder "
            f"{field}={order}` mends a store of the latter, or {way_out}"
        )
