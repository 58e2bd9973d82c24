"""`explain`: compiles and runs a function while watching each stage of its launches."""
