"""Many actors and learners, one buffer. The client's modules load no store, so it starts fast."""
