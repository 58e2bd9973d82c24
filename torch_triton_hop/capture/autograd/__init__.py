"""Keeps the gradients of code with launches as they are in eager."""
