"""Kills a busy writer again and again, and checks the store after each kill."""
