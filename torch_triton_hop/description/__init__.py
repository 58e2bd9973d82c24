"""A launch as plain frozen data, which every stage shares. Imports Triton but no torch."""
