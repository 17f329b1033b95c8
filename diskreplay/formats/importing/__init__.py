"""From the episodes that any reader yields into a store."""
