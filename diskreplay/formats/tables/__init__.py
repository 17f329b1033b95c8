"""Finding episodes in flat tables and files of named arrays, for the readers that have those."""
