"""Runs a kernel on CPU tensors in Triton's interpreter, mended where it differs from the GPU."""
