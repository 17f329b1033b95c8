"""Stores in buckets, and behind other fsspec URLs."""
