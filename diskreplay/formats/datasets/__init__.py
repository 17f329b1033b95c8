"""The reader, and perhaps the writer, of each dataset format."""
