"""Traces a function with non-strict export, and finds the globals that its guards must cover. See `export.py`."""
