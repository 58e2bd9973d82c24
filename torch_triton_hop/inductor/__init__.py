"""Inductor's side: launches go back in place where that is safe, and become calls to the runtime."""
