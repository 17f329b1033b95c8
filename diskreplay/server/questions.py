"""The messages of a call whose result a client waits for: a *question*, and its answer.

A question's number travels among its arrays, so that the same call has the same JSON each time.
Both sides remember the JSON that they have written and read.
"""

import json
import marshal
import struct
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from diskreplay.batch import Array
from diskreplay.errors import NONSENSE, UsageError
from diskreplay.server import failures, wire
from diskreplay.server.layouts import Build, Encoder, builder
from diskreplay.server.wire import Malformed, Message

# A question's number, and how many seconds the rate limit has held it.
STAMP = struct.Struct("<qd")

# The answer to a draw that the rate limit holds. It is asked again, if the client still lives.
HELD = Message.of({"held": True})

_REMEMBERED = 256
_LONGEST_REMEMBERED = 2**13

_written: dict[bytes, bytes] = {}


class Question(NamedTuple):
    name: str
    number: int
    waited: float
    arguments: list[Any]
    options: dict[str, Any]


def question(name: str, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> Message:
    """Its first part is left for the stamp."""
    encoder = Encoder(False, STAMP.size)
    encoder.parts.append(None)
    try:
        layouts = list(map(encoder.encode, arguments)), encoder.encode(options)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} cannot send an argument: {error}") from None
    text = _text({"call": name, "arguments": layouts[0], "options": layouts[1]})
    wire.require_fit(name, len(text), encoder.size)
    return Message(text, encoder.parts, encoder.size)


def read_question(message: Message) -> Question:
    text, (data,), _ = message
    try:
        read = _known_question if len(text) < _LONGEST_REMEMBERED else _question_builders
        name, arguments, options = read(text)
        number, waited = STAMP.unpack_from(data)
        return Question(name, number, waited, [build(data) for build in arguments], options(data))
    except (*NONSENSE, struct.error) as error:
        raise Malformed.because(error) from None


def answer(result: Any) -> Message:
    encoder = Encoder(False)
    try:
        layout = encoder.encode_result(result)
    except (TypeError, ValueError) as error:
        raise UsageError(f"the result cannot be sent: {error}") from None
    return Message(_text({"result": layout}), encoder.parts, encoder.size)


def failure(error: Exception) -> Message:
    return Message.of({"error": failures.described(error)})


def read_answer(message: Message) -> Any:
    """The result, or `HELD`. It raises the error that the call raised."""
    text, (data,), _ = message
    return (_known_answer if len(text) < _LONGEST_REMEMBERED else _answer_builder)(text)(data)


def _text(header: dict[str, Any]) -> bytes:
    key = marshal.dumps(header, 2)  # Far quicker than JSON, and it too tells 1 from True.
    if (text := _written.get(key)) is None:
        text = wire.as_json(header).encode()
        if len(_written) >= _REMEMBERED:
            _written.clear()
        if len(text) < _LONGEST_REMEMBERED:
            _written[key] = text
    return text


def _question_builders(text: bytes) -> tuple[str, list[Build], Build]:
    header = json.loads(text)
    name, arguments, options = header["call"], header["arguments"], header["options"]
    if type(name) is not str or type(arguments) is not list or options[0] != "dict":
        raise ValueError("it is not a call")
    return name, list(map(builder, arguments)), builder(options)


def _answer_builder(text: bytes) -> Callable[[Array], Any]:
    header = json.loads(text)
    if "result" in header:
        return builder(header["result"])
    if "held" in header:
        return lambda data: HELD
    if "hung_up" in header:
        raise Malformed(f"the learner hung up on {header['hung_up']}")
    raise failures.rebuilt(*header["error"])


_known_question = lru_cache(_REMEMBERED)(_question_builders)
_known_answer = lru_cache(_REMEMBERED)(_answer_builder)
