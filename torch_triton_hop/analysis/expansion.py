"""Where `explain` finds `is_descriptor`."""

from ..description.configs import is_descriptor

__all__ = ["is_descriptor"]
