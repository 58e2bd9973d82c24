"""Captures launches in code that runs as plain Python while it is traced."""
