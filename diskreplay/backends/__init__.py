"""Where a store's objects live: a local folder or a bucket."""
