"""Moving episodes between a store and the field's dataset formats."""

from diskreplay.formats.exporting.exporter import export_dataset
from diskreplay.formats.importing.importer import import_dataset
from diskreplay.formats.job import Report

__all__ = ["Report", "export_dataset", "import_dataset"]
