"""Connectors as JSON. A config names a registered class, so reading one imports nothing."""

import inspect
import math
from collections.abc import Mapping
from typing import Any, TypeVar

from diskreplay.errors import UsageError
from diskreplay.store import connector_state

Class = TypeVar("Class", bound=type)

_classes: dict[str, type] = {}


def register(cls: Class) -> Class:
    """Registers a connector class, so that `from_config` can build it by name.

    Use it as a decorator. A class without a `to_config` method is given one, which reads each
    argument of the constructor from the attribute of the same name.

    Returns: the class.

    Raises: `UsageError` if `cls` is not a class, or another class is registered under its name.
    """
    if not isinstance(cls, type):
        raise UsageError(f"register takes a class, not {cls!r}")
    known = _classes.get(cls.__name__, cls)
    if _path(known) != _path(cls):  # The same path is the same class, defined again.
        raise UsageError(f"the name {cls.__name__!r} is already registered, for {_path(known)}")
    if not hasattr(cls, "to_config"):
        cls.to_config = Configurable.to_config  # type: ignore[attr-defined]
    _classes[cls.__name__] = cls
    return cls


def to_config(connector: Any) -> dict[str, Any]:
    """Describes a connector's settings, but not its state, as JSON that `from_config` reads.

    Returns: a dict of the form `{"type": name, "options": {argument: value}}`.

    Raises: `UsageError` if its class is not registered, or a setting cannot be written as JSON.
    """
    _require_registered(connector)
    return connector.to_config()


def from_config(config: Mapping[str, Any]) -> Any:
    """Builds a connector from the JSON that `to_config` gives.

    It builds only registered classes, and imports nothing.

    Returns: a new connector, with no state.

    Raises: `UsageError` if the class is not registered, or the options do not fit it.
    """
    if not isinstance(config, Mapping) or set(config) - {"options"} != {"type"}:
        raise UsageError(f'a config has the keys "type" and "options", unlike {config!r:.200}')
    name, options = config["type"], config.get("options", {})
    if not isinstance(name, str) or name not in _classes:
        raise UsageError(
            f"no connector named {name!r} is registered (there are {', '.join(sorted(_classes))})"
        )
    try:
        inspect.signature(_classes[name]).bind(**options)
    except TypeError as error:
        raise UsageError(f"these options do not fit {name}: {error}") from None
    return _classes[name](**{key: _decode(key, value) for key, value in options.items()})


class Configurable:
    def to_config(self) -> dict[str, Any]:
        """Describes this connector's settings, but not its state, as JSON for `from_config`.

        Raises: `UsageError` if its class is not registered, or a setting cannot be written as JSON.
        """
        options = {}
        for name, parameter in inspect.signature(type(self)).parameters.items():
            is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if not (is_named and hasattr(self, name)):
                raise UsageError(
                    f"{type(self).__name__} must keep its argument {name!r} in an attribute of "
                    "that name, or define to_config"
                )
            options[name] = getattr(self, name)
        return config_of(self, options)


def config_of(connector: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    _require_registered(connector)
    encoded = {name: _encode(name, value) for name, value in options.items()}
    return {"type": type(connector).__name__, "options": encoded}


def _require_registered(connector: Any) -> None:
    if not _is_registered(connector):
        raise UsageError(f"{type(connector).__name__} has no config until it is given to register")


def _is_registered(value: Any) -> bool:
    known = _classes.get(type(value).__name__)
    return known is not None and _path(known) == _path(type(value))


def _path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _encode(name: str, value: Any) -> Any:
    if _is_json(value):
        return value.copy() if isinstance(value, list | dict) else value
    if _is_registered(value):
        return {"$connector": value.to_config()}
    try:
        return {"$value": connector_state.encode(value)}
    except UsageError:
        raise UsageError(
            f"option {name!r} cannot be JSON: {value!r:.80}; pass data, or an object of a "
            "registered class"
        ) from None


def _decode(name: str, value: Any) -> Any:
    if isinstance(value, Mapping) and set(value) == {"$connector"}:
        return from_config(value["$connector"])
    if isinstance(value, Mapping) and set(value) == {"$value"}:
        try:
            return connector_state.decode(value["$value"])
        except (TypeError, ValueError) as error:
            raise UsageError(f"option {name!r} is damaged: {error}") from None
    return value


def _is_json(value: Any) -> bool:
    """Whether JSON gives it back as it is."""
    if type(value) is list:
        return all(map(_is_json, value))
    if type(value) is dict:
        return all(type(k) is str and k[:1] != "$" and _is_json(v) for k, v in value.items())
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (bool, int, str)
