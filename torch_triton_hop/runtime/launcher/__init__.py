"""The C launcher, and the Python that fills its cache."""
