"""An open store: its state, and the parts that read, change and commit it."""
