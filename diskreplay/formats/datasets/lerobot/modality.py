"""GR00T's `modality.json`, which names the parts of the state and action, and the cameras."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from diskreplay.formats.datasets.lerobot.names import is_annotation
from diskreplay.formats.job import Job

Described = Mapping[str, Mapping[str, Any]]  # The `features` of `info.json`.
_VECTORS = {"state": "observation.state", "action": "action"}
_PREFIXES = {"video": "observation.images.", "annotation": "annotation."}


def kept(file: dict[str, Any], features: Described) -> dict[str, Any]:
    """What a store keeps, if it could not make the file: that, and the elements that it slices."""
    if file == _made(features):
        return {}
    elements = {key: _elements(f) for key, f in features.items() if _section_of(key, f) in _VECTORS}
    return {"modality": {"file": file, "elements": elements}}


def for_export(known: list[Any], features: Described, job: Job) -> dict[str, Any]:
    """The imported file, with each section that no longer fits made anew."""
    made, imported = _made(features), known[0] if len(known) == 1 else None
    if not (isinstance(imported, dict) and isinstance(imported.get("file"), dict)):
        cause = ", as the episodes came with different ones" * (len(known) > 1)
        job.note(f"modality.json is made from the fields{cause}; each field is one part")
        return made
    file = dict(imported["file"])
    for section in (each for each in made if each in file):
        if not _fits(section, imported, features):
            job.note(f"{section!r} of modality.json no longer fits, and is made from the fields")
            file[section] = made[section]
    return file


def _fits(section: str, imported: dict[str, Any], features: Described) -> bool:
    with suppress(KeyError, TypeError, AttributeError):  # Metadata may hold anything.
        for name, part in imported["file"][section].items():
            key = part.get("original_key") or _usual_key(section, name)
            now = _elements(features[key])
            if section in _VECTORS and now != imported["elements"][key]:
                return False
        return True
    return False


def _made(features: Described) -> dict[str, dict[str, Any]]:
    made: dict[str, dict[str, Any]] = {section: {} for section in (*_VECTORS, *_PREFIXES)}
    for key, feature in features.items():
        if section := _section_of(key, feature):
            name = key.removeprefix(_PREFIXES.get(section, f"{_VECTORS.get(section)}."))
            if section != "annotation":
                name = name.removeprefix("observation.").replace(".", "_")
            part = {"start": 0, "end": feature["shape"][0]} if section in _VECTORS else {}
            made[section][name] = part | {"original_key": key}
    if not made["annotation"]:
        made["annotation"]["human.task_description"] = {"original_key": "task_index"}
    return made


def _section_of(key: str, feature: Mapping[str, Any]) -> str | None:
    if feature.get("dtype") == "video":
        return "video"
    if is_annotation(key):
        return "annotation"
    if len(feature.get("shape") or ()) != 1 or feature.get("dtype") in ("string", "language"):
        return None
    return {"observation": "state", "action": "action"}.get(key.partition(".")[0])


def _usual_key(section: str, name: str) -> str:
    return _VECTORS.get(section) or _PREFIXES[section] + name


def _elements(feature: Mapping[str, Any]) -> list[Any]:
    return [list(feature.get("shape") or ()), feature.get("names")]
