"""Compiles kernels in other processes, into the cache in which Triton will look for them."""
