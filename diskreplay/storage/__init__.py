"""How steps lie in objects: arrays, shards, segments, the tail and the commit log."""
