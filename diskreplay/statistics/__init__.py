"""A field's statistics, in one pass and bounded memory."""
