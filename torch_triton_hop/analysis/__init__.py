"""Finds what a kernel may read and write, from its TTIR. Needs no GPU, no driver and no torch."""
