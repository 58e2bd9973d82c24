"""Makes the repro scripts of PyTorch run by themselves, by writing the kernels into them."""
