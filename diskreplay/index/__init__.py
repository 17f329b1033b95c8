"""The mapped tables that say which steps are live, where they lie, and how they link up."""
