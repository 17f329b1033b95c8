"""From a store to any writer, and what all writers share."""
