"""Helpers that know nothing of launches."""
