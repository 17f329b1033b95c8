"""Arrays that RLlib has pickled or packed with msgpack, decoded without running any of their code.

Not even NumPy's constructors are let in, as a crafted state can make them treat bytes as pointers.
Stand-ins record what the pickle asks for, and only plain numeric arrays are built from that.
"""

import base64
import io
import pickle
import pickletools
import re
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError, import_extra
from diskreplay.formats import limits
from diskreplay.formats.names import way_without

_LZ4_IN_BASE64 = "BCJNG"


def is_packed(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_LZ4_IN_BASE64)


def unpack(name: str, text: str) -> Any:
    """Base64 of an LZ4 frame of a pickle."""
    decompressor, parts, size = import_extra("lz4.frame", "formats").LZ4FrameDecompressor(), [], 0
    pending = base64.b64decode(text)
    while not decompressor.eof:
        parts.append(decompressor.decompress(pending, 2**18))
        pending, size = b"", size + len(parts[-1])
        limits.check_record(f"a compressed value of {name!r}", size)
        if not parts[-1] and not decompressor.eof:
            raise UsageError(f"a compressed value of {name!r} is cut short")
    content = b"".join(parts)
    for opcode, argument, _ in pickletools.genops(content):
        is_wild = opcode.name.endswith("PUT") and int(argument or 0) > size
        if is_wild or opcode.name.startswith("EXT"):
            raise UsageError(f"the pickle in {name!r} is malformed")
    return _built(_Unpickler(name, content).load(), [size], 0)


def unpack_msgpack(content: bytes) -> Any:
    """What msgpack-numpy wrote. Arrays of objects, which it pickles, come back as None."""
    msgpack = import_extra("msgpack", "formats")
    return msgpack.unpackb(content, object_hook=_msgpack_array, strict_map_key=False)


def _msgpack_array(entry: dict[Any, Any]) -> Any:
    if b"nd" not in entry:
        return entry
    if entry.get(b"kind") or not isinstance(entry[b"type"], str | bytes):
        return None
    values = np.frombuffer(entry[b"data"], _numeric_dtype(entry[b"type"]))
    return values.reshape(entry[b"shape"] if entry[b"nd"] else ())


def _numeric_dtype(code: Any) -> np.dtype[Any]:
    code = code.decode() if isinstance(code, bytes) else code
    if not (isinstance(code, str) and re.fullmatch(r"[<>|=]?[biufc]\d{1,2}", code)):
        raise UsageError(f"a packed array has dtype {code!r:.40}; only numbers are decoded")
    return np.dtype(code)


class _Call:
    """A call that the pickle asked for, and the state that it then wanted to set."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments, self.state = arguments, None

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _dtype(call: Any) -> np.dtype[Any]:
    return _numeric_dtype(call.state[1] + call.arguments[0])


def _array(content: Any, dtype: Any, shape: Any, order: Any) -> Array:
    if not isinstance(content, bytes | bytearray):
        raise UsageError("a pickled array holds Python objects; only numbers are decoded")
    return np.frombuffer(content, _dtype(dtype)).reshape(shape, order=order)


def _from_call(call: Any) -> Array:
    kind, *arguments = call.arguments
    if kind == "_frombuffer":
        return _array(*arguments)
    if kind == "scalar":
        return _array(arguments[1], arguments[0], (), "C")
    _, shape, dtype, is_fortran, content = call.state
    return _array(content, dtype, shape, "F" if is_fortran else "C")


class _Unpickler(pickle.Unpickler):
    def __init__(self, name: str, content: bytes) -> None:
        super().__init__(io.BytesIO(content))
        self._name = name

    def find_class(self, module: str, name: str) -> Any:
        """A new function each time, since a pickle can set attributes on what it is given."""
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        if module == "numpy" and name in ("dtype", "ndarray"):
            return lambda *arguments: _Call(*arguments)
        is_core = re.fullmatch(r"numpy\._?core\.(numeric|multiarray)", module)
        if is_core and name in ("_frombuffer", "_reconstruct", "scalar"):
            return lambda *arguments: _Call(name, *arguments)
        raise UsageError(
            f"the pickle in {self._name!r} calls {module}.{name}, and only NumPy arrays are "
            f"decoded{way_without(self._name)}"
        )


def _built(node: Any, budget: list[int], depth: int) -> Any:
    """`budget` stops a small pickle that names one value a great many times."""
    limits.check_depth("a pickle", depth)
    built = _from_call(node) if isinstance(node, _Call) else node
    budget[0] -= 1 + (built.nbytes // 64 if isinstance(built, np.ndarray) else 0)
    if budget[0] < 0:
        raise UsageError("a pickle repeats its values too often")
    if isinstance(node, dict):
        return {key: _built(child, budget, depth + 1) for key, child in node.items()}
    if isinstance(node, list | tuple):
        return type(node)(_built(child, budget, depth + 1) for child in node)
    return built
