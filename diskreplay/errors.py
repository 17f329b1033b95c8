"""The errors that diskreplay raises."""

import errno
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from importlib import import_module
from types import ModuleType
from typing import ParamSpec, TypeVar

# What reading JSON of the wrong form can raise.
NONSENSE = ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Error(Exception):
    """The base class of diskreplay's errors."""


class UsageError(Error, ValueError):
    """A call was refused, and changed nothing."""


class SchemaError(UsageError):
    """A step, a value or another store does not fit the store's fields. It names the field."""


class NoSuchEpisode(UsageError, KeyError):
    """An episode id is unknown, or its episode is gone."""

    def __str__(self) -> str:
        return str(self.args[0])


class NotEnoughData(Error):
    """There are too few eligible steps, groups or episodes to sample. The message says why."""


class RateTimeout(Error, TimeoutError):
    """An add has waited for draws as long as the rate limit allows."""


class LockedError(Error):
    """Another writer has the store open, or another server has the address."""


class CorruptionError(Error):
    """A stored file is missing or damaged. `diskreplay repair` salvages the rest."""


class StorageError(Error, OSError):
    """The disk, the bucket or the learner failed a request. What was committed is intact."""


class OutOfMemory(StorageError, MemoryError):
    """The process could not get memory. The call can be made again once there is some."""

    @classmethod
    def like(cls, error: MemoryError) -> "OutOfMemory":
        detail = f" ({error})" if str(error) else ""
        result = cls(errno.ENOMEM, f"the process is out of memory{detail}")
        vars(result).update(vars(error))  # Its notes.
        return error if isinstance(error, OutOfMemory) else result


def reporting_memory(call: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Have a call that runs out of memory raise an error of ours."""

    @wraps(call)
    def reported(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        try:
            return call(*arguments, **keywords)
        except OutOfMemory:
            raise
        except MemoryError as error:
            raise OutOfMemory.like(error) from error

    return reported


@contextmanager
def storage_errors(action: str) -> Iterator[None]:
    """Turn the system's errors into a `StorageError` that says what could not be done."""
    try:
        yield
    except Error:
        raise
    except OSError as error:
        raise StorageError(error.errno, f"could not {action}: {error}") from error


@contextmanager
def concerning(subject: str) -> Iterator[None]:
    """Have a refusal begin with what it concerns."""
    try:
        yield
    except UsageError as error:
        raise type(error)(f"{subject}: {error}") from None


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UsageError(
            f"this needs {module}, which did not import ({error}); "
            f"install it with: pip install 'diskreplay[{extra}]'"
        ) from error


@contextmanager
def explaining_failures(what: str) -> Iterator[None]:
    """A user's environment or policy may raise anything. One line says what, and where."""
    try:
        yield
    except (Error, BrokenPipeError):
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise UsageError(
            f"{what} failed at {place.filename}, line {place.lineno}, with "
            f"{type(error).__name__}: {' '.join(str(error).split())}"
        ) from error
