"""`install(trace_through=...)`: traces what a library hides from the compiler."""
