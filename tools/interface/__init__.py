"""The public interface, read from the code."""
