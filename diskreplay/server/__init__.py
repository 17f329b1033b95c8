"""Many actors feeding one buffer. The client's modules load no store, so actors start fast."""
