"""`python -m torch_triton_hop demo`."""
