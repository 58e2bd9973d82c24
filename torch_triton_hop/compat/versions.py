"""The supported versions of torch and Triton. It imports neither, since `doctor` uses it when they are broken."""

import importlib
import re

Version = tuple[int, ...]

SUPPORTED = {"torch": ((2, 11), (2, 16)), "triton": ((3, 6), (3, 9))}  # the oldest and the newest of each


def version_of(package: str) -> str:
    return str(importlib.import_module(package).__version__)


def parse_version(text: str) -> Version:
    """Only the major and the minor number."""
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def format_version(version: Version) -> str:
    return ".".join(map(str, version))
