"""Runs a launch on real tensors: by the C launcher, by Triton's own launch, or in Triton's interpreter."""
