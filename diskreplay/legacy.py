"""Loading the pickles of release 1.0, which name private modules, classes and attributes."""

import sys
from dataclasses import MISSING
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each module that is gone, and the one that now has what it held.
_MODULES = {
    "connectors.normalizing": "connectors.normalizer",
    "engine": "store",
    "engine.chain": "store.connectors",
    "engine.config": "options",
    "engine.opening": "options",
    "formats.exporting": "formats.exporter",
    "formats.importing": "formats.importer",
    "health.repairing": "health.repair",
    "health.surveying": "health.verify",
    "integrations.gymnasium.collecting": "integrations.gymnasium.rollout",
    "integrations.ray.collecting": "integrations.ray.driver",
    "multi.finding": "multi.discovery",
    "multi.fleet": "multi.members",
    "multi.joined": "episodes",
    "multi.mixing": "multi.mix",
    "multi.parts": "multi.numbering",
    "multi.picking": "sampling.sampler",
    "policies": "options",
    "reading": "store",
    "reading.copies": "handle",
    "reading.episodes": "episodes",
    "reading.view": "view",
    "sampling.drawer": "sampling.sampler",
    "storage.objects": "backends.backend",
}
_NAMES = {
    "Drawer": "DrawState",
    "SetDrawer": "DrawState",
    "Fleet": "Members",
    "JoinedEpisodes": "Episodes",
}
_ATTRIBUTES = {
    "_buffer": "_handle",
    "_copies": "copies",
    "_drawer": "_draw_state",
    "_draws": "_population",
    "_fleet": "_members",
    "_pass": "current_pass",
    "_shuffler": "shuffler",
}


class Unpickled:
    """The base of classes whose attributes had other names, and of dataclasses that may grow.

    An attribute that is added to a pickled class needs a default, on the class or in its field.
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("_buffer") is not None:  # A view held its buffer, and now holds the handle.
            state = state | {"_buffer": vars(state["_buffer"])["_handle"]}
        for field in getattr(self, "__dataclass_fields__", {}).values():
            if field.default_factory is not MISSING:
                vars(self)[field.name] = field.default_factory()
        vars(self).update({_ATTRIBUTES.get(name, name): value for name, value in state.items()})


class _Importer:
    """Makes a stand-in for a module that is gone, when a pickle asks for it."""

    def find_spec(self, name: str, *search: object) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        is_gone = package == "diskreplay" and old in _MODULES
        return ModuleSpec(name, self, is_package=True) if is_gone else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        home = import_module(f"diskreplay.{_MODULES[module.__name__.partition('.')[2]]}")

        def find(name: str) -> object:
            return getattr(home, _NAMES.get(name, name))

        vars(module)["__getattr__"] = find


def install() -> None:
    sys.meta_path.append(_Importer())
