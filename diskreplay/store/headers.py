"""Refusing fields that no commit could describe, before anything has changed."""

import json
from collections.abc import Mapping

from diskreplay.errors import UsageError
from diskreplay.schema.field import Field
from diskreplay.schema.schema import Schema, fields_to_json
from diskreplay.storage import commit
from diskreplay.storage.array import row_types
from diskreplay.store.state import State

_FIXED_BYTES = 2**16
# An array is named in the layout and the sizes, and in the parts of the tail or of its table.
_MENTIONS, _BYTES_A_MENTION = 6, 128


def require_room(state: State, schema: Schema, homes: Mapping[str, Field] | None = None) -> None:
    size = _header_bytes(state, schema, state.catalog.homes if homes is None else homes)
    before = _header_bytes(state, state.schema, state.catalog.homes) if state.schema else 0
    if size > max(commit.MAX_HEADER_BYTES, before):
        raise UsageError(
            f"describing these fields and their constant fills takes about {size:,} bytes, and a "
            f"commit's header has a limit of {commit.MAX_HEADER_BYTES:,}; give a large fill as a "
            "function, so that it is stored with the steps"
        )


def _header_bytes(state: State, schema: Schema, homes: Mapping[str, Field]) -> int:
    """An upper bound, which leaves room for the arrays that are yet to be laid out."""
    layout = state.catalog.layout_to_json() | {"homes": fields_to_json(homes)}
    paths = [path for name, field in schema.fields.items() for path in row_types(name, field)]
    mentions = len(json.dumps(paths)) + _BYTES_A_MENTION * len(paths)
    return _FIXED_BYTES + len(json.dumps([schema.to_json(), layout])) + _MENTIONS * mentions
