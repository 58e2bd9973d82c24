"""The two higher-order ops that stand for a launch in a graph."""
