"""The benchmarks that can do without a GPU still run, at tiny sizes in the interpreter."""

import re

import pytest
from support import run_python

pytestmark = [pytest.mark.once, pytest.mark.slow]


def test_both_phases_run_and_the_kernels_fused_by_hand_agree():
    rows = ["small_norm_fp8", "matmul_residual"]
    printed = run_python("benchmarks/fusion.py", "--device", "cpu", "--rows", *rows)
    assert re.findall(r"^(\w+) .* equal$", printed, re.MULTILINE) == rows
    assert "exited with" not in printed and "by hand differs" not in printed


def test_the_decoder_is_right_with_a_pool_and_dynamic_sizes():
    options = "--device", "cpu", "--batch", "2", "--rounds", "1", "--processes", "1", "--dynamic", "--pooled"
    assert re.search(r"^\| plugin \| \d+ \|", run_python("benchmarks/decoder.py", *options, "plugin"), re.MULTILINE)
