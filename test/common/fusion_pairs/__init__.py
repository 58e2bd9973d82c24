"""Random pairs of a kernel and a chain of pointwise ops around it. Each must have the same bits fused and unfused.

kernels.py, launches.py and inputs.py are what the programs call. pool.py lists the kernels, chains.py and programs.py
write the programs, running.py judges them, cpp_builds.py makes that quick on a CPU, and command.py is the command line.
"""
