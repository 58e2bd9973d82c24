"""Follows addresses and descriptors to their tensors, and puts each launch in the graph."""
