"""Runs a kernel on CPU tensors in Triton's interpreter, with fixes where it differs from the GPU."""
