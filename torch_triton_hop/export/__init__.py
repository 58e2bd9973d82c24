"""What the plugin adds to `torch.export` and to AOTInductor before Inductor sees the graph."""
