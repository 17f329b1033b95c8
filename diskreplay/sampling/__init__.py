"""Which steps a call reads: arithmetic on the index, with no I/O."""
