"""Bytes at rest: objects, shards, commits, and the ways to read them quickly."""
