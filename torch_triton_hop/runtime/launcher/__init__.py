"""The C launcher, and the Python that teaches it a launch."""
