"""`explain`: compiles and runs a function, and collects the events of its launches into a report."""
