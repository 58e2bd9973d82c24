"""What outlives the process: analyses, timings of configs, and binaries."""
