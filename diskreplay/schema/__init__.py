"""The fields of a step: their names, nesting, shapes and dtypes."""
