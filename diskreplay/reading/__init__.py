"""The reading calls, which a buffer and its views share."""
