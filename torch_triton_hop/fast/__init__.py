"""`fast_launch`: eager launches through the C launcher."""
