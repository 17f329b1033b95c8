"""What only a writer has: adding, sealing, committing and compacting."""
