"""Reads the code that Inductor generates."""

import re

import torch
from support import observe
from torch._inductor.utils import run_and_get_code

STEPS = {
    "allocate": r"= empty_strided_\w+\(",
    "compute": r"^\s*(cpp_fused\w*\(|triton_\w+\.run\(|extern_kernels\.|.*\baten\.)",
    "launch": r"^\s*launch_\w+\(",
}


def steps(fn, make_inputs, **options):
    """What the compiled function does, in order, once it has been checked against eager."""
    compiled = torch.compile(fn, fullgraph=True, **options)
    actual, (code,) = run_and_get_code(observe, compiled, make_inputs)
    torch.testing.assert_close(actual, observe(fn, make_inputs), rtol=0, atol=0)
    body = code[
        re.search(r"def (partition_0|call)\(", code).start() : code.index(
            "def get_args" if "def get_args" in code else "def benchmark"
        )
    ]
    lines = [line for line in body.splitlines() if not line.lstrip().startswith("#")]
    runs = dict(re.findall(r"^(launch_\w+) = (.*)", code, re.MULTILINE))
    lines = [
        line for line in lines for _ in range(runs.get(line.strip().partition("(")[0], '"kernel"').count('"kernel"'))
    ]
    return [step for line in lines for step, pattern in STEPS.items() if re.search(pattern, line)], body
