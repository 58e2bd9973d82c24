"""The command line."""

import argparse
import sys


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_triton_hop")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="compile an MLP made of TMA kernels, and check it against plain PyTorch")
    parser.parse_args()
    from .demo.run import run_demo

    return 0 if run_demo() else 1


if __name__ == "__main__":
    sys.exit(main())
