"""Importing this lets LeRobot open links. Its `discover_packages_path` option does so."""

from typing import Any, NoReturn

from lerobot.datasets.dataset_reader import BaseDatasetReader
from lerobot.datasets.storage import register_dataset_reader

from diskreplay.integrations.lerobot.folder import STORAGE_FORMAT
from diskreplay.integrations.lerobot.reader import LinkReader


class DatasetReader(LinkReader, BaseDatasetReader):
    pass


def localize_root(*args: Any, **options: Any) -> NoReturn:
    """LeRobot asks each of its readers about a root that is a URL."""
    raise FileNotFoundError("a link is a local folder, even if its store is in a bucket")


DATASET_READER = DatasetReader
register_dataset_reader(STORAGE_FORMAT, __name__)
