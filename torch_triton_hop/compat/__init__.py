"""The only place that knows how versions of torch and Triton differ."""
