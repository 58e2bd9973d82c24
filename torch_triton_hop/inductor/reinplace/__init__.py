"""Lets a functional launch overwrite its tensors, unless their old values are still needed."""
