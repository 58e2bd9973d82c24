"""`python -m torch_triton_hop doctor`. Any library may be broken here, so each check imports what it needs itself."""
