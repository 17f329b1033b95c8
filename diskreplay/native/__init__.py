"""What runs below Python: compiled kernels, memory maps, threads and signals."""
