"""A closed store is a dataset too."""

import numpy as np

import diskreplay as dr
from tests.formats.support import same
from tests.support import need


def test_xarray_opens_every_group_of_a_closed_store(path):
    xarray, images = need("xarray"), np.arange(3 * 8, dtype=np.uint8).reshape(3, 2, 4)
    steps = {"obs": {"image": images, "speed": np.eye(3)}, "action": np.ones((3, 2))}
    with dr.open(path, schema={"score": dr.Field((), "f4", mutable=True)}) as buffer:
        buffer.extend(steps | {"reward": [1, 2, 3], "task": ["a", "bc", "d"]})
    root, seen, task, index = (
        xarray.open_zarr(path, group=group, consolidated=False)
        for group in (None, "obs", "task", "_index")
    )
    assert dict(root.sizes) == {"row": 3, "action_dim1": 2}
    assert root["reward"].values[index["live"].values].tolist() == [1, 2, 3]
    same(seen["image"].values, images)
    assert task["values"].values[:4].tobytes() == b"abcd"
