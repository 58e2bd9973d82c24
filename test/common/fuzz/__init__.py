"""Random programs of launches, gradients, subgraphs and shared memory, compiled or exported, against eager.

kit.py is what the programs call, programs.py makes them, running.py judges one, and command.py is the command line.
"""
