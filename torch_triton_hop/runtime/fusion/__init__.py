"""Runs a launch with the ops that are fused into it. docs/internals.md says how the parts fit."""
