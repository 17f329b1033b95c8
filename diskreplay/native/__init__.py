"""What runs below Python: memory maps and threads."""
