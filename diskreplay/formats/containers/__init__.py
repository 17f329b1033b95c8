"""The kinds of file that datasets are built from, read without trusting them."""
