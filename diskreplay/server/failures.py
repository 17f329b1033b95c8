"""The learner's errors on their way to a client, and the error for a learner that is absent."""

import builtins
from typing import Any

from diskreplay import errors
from diskreplay.errors import Error, StorageError


def described(error: Exception) -> list[Any]:
    """An error of a connector's own class goes as its nearest base that the client has too."""
    kind = next(each for each in type(error).__mro__ if _class_named(each.__name__) is each)
    arguments = error.args
    if kind is not type(error):
        arguments = (f"{type(error).__name__}: {error}",)
    elif not all(type(each) in (int, str, type(None)) for each in arguments):
        arguments = (str(error),)
    return ["Error" if kind is Exception else kind.__name__, arguments]


def rebuilt(name: str, arguments: list[Any]) -> Exception:
    try:
        return (_class_named(name) or Error)(*arguments)
    except TypeError:  # A few of Python's own need arguments that were not sent.
        return Error(f"{name}: {', '.join(map(str, arguments))}")


def unreachable(learner: str, timeout: float, error: OSError | None) -> StorageError:
    cause = (error.strerror or error) if error else "it has not answered"
    return StorageError(
        f"could not reach the learner at {learner} within {timeout:g} seconds: {cause}"
    )


def _class_named(name: str) -> type[Exception] | None:
    found = getattr(errors, name, None) or getattr(builtins, name, None)
    return found if isinstance(found, type) and issubclass(found, Exception) else None
