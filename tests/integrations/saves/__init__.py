"""The saves of earlier releases, and their tests."""
