"""The calls that change the steps, fields and metadata that a store already has."""
