"""The reading calls that every source has, and the way of a batch to its caller."""
