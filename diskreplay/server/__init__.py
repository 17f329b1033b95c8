"""Many actors feeding one buffer. The client's modules load without Numba, so actors start fast."""
