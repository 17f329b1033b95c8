"""One batch from the rows that each part's recipe reads."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay.batch import Batch
from diskreplay.cotraining.recipe import Columns, Recipe
from diskreplay.multi.mix import Mix, by_source
from diskreplay.schema import nesting


def assembled(recipes: list[Recipe], chooser: Mix, steps: Batch) -> Batch:
    columns: Columns = dict.fromkeys(recipes[0].forms, np.zeros(0))
    valid: Columns = {}
    for part, source, rows, own in by_source(chooser, steps):
        values, real = recipes[part].rows(source, own)
        for whole, piece in ((columns, values | {"part": np.full(len(rows), part)}), (valid, real)):
            for name, each in piece.items():
                if len(whole.get(name, ())) != steps.size:
                    whole[name] = np.empty((steps.size, *each.shape[1:]), each.dtype)
                whole[name][rows] = each
    batch = nested(columns)
    batch.ids, batch.episode_ids, batch.weights = steps.ids, steps.episode_ids, steps.weights
    batch.valid = valid
    return batch


def nested(columns: Mapping[str, Any]) -> Batch:
    outline = ["dict", []]
    for name in columns:
        outline = nesting.with_field(outline, name)
    return Batch(nesting.nest(outline, columns))
