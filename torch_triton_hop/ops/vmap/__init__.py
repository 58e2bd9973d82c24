"""A launch under `torch.vmap`: one launch for the whole batch where that is safe, and else one for each example."""
