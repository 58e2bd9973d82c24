"""The command line."""

import argparse
import sys


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_triton_hop")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="compile an MLP made of TMA kernels, and check it against plain PyTorch")
    commands.add_parser("doctor", help="check this installation, and say how to mend what is wrong")
    if parser.parse_args().command == "doctor":
        from .doctor.run import run_doctor

        return 0 if run_doctor() else 1
    from .demo.run import run_demo

    return 0 if run_demo() else 1


if __name__ == "__main__":
    sys.exit(main())
