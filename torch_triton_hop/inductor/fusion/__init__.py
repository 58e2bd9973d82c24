"""Fuses the pointwise kernels beside a launch into its kernel. docs/internals.md says how the parts fit."""
