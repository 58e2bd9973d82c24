"""The metadata is in pyproject.toml. The C launcher ships as source and is built on first use."""

from setuptools import setup

setup()
