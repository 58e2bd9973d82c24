"""The higher-order ops that stand for a launch in a graph, and their rules for AOTAutograd."""
