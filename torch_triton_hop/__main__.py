"""The command line."""

import argparse
import sys
from pathlib import Path


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_triton_hop")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="compile an MLP made of TMA kernels, and check it against plain PyTorch")
    demo.add_argument(
        "--verbose", action="store_true", help="also print the captured graph and what each launch writes"
    )
    commands.add_parser("doctor", help="check this installation, and say how to fix what is wrong")
    sticky = commands.add_parser("sticky", help="list the variants of the sticky caches in a directory, or prune them")
    sticky.add_argument("directory", nargs="?", type=Path, help="as given to `sticky_cache`, with the same default")
    sticky.add_argument("--remove", nargs="+", default=[], metavar="ID", help="remove these variants")
    sticky.add_argument("--remove-older-than", type=float, metavar="DAYS", help="remove those built before then")
    options = parser.parse_args()
    if options.command == "sticky":
        from .sticky.cli import list_variants

        return 0 if list_variants(options.directory, options.remove, options.remove_older_than) else 1
    if options.command == "doctor":
        from .diagnostics.doctor.run import run_doctor

        return 0 if run_doctor() else 1
    from .demo.run import run_demo

    return 0 if run_demo(options.verbose) else 1


if __name__ == "__main__":
    sys.exit(main())
