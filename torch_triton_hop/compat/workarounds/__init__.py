"""Workarounds for faults of PyTorch that code with launches meets."""
