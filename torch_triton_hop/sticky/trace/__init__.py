"""Traces a function for the sticky cache, and finds all that it reads."""
