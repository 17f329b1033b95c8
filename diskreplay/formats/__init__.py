"""Moving episodes between a store and the field's dataset formats."""

from diskreplay.formats.exporting import export_dataset
from diskreplay.formats.importing import import_dataset
from diskreplay.formats.job import Report

__all__ = ["Report", "export_dataset", "import_dataset"]
