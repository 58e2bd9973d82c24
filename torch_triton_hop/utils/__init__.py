"""Helpers that every other folder may import."""
