"""Captures the call of an autotuner."""
