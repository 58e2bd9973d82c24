"""An op for one step of Python's arithmetic on floats. Its result is a new symbol, so sympy cannot simplify it.

The step is not done on tensors, because Inductor passes a symbolic float to its kernels in 32 bits.
"""

import math
import operator
from typing import Any

import torch

NUMERIC = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.pow, min, max)
LOGICAL = (
    *(operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge, operator.and_, operator.or_),
    *(math.isinf, math.isfinite),
)
FUNCTIONS: dict[str, Any] = {each.__name__: each for each in (*NUMERIC, *LOGICAL)}


def _compute(function: str, first: Any, second: Any = None) -> int | float:
    result = FUNCTIONS[function](first) if second is None else FUNCTIONS[function](first, second)
    return float(result) if FUNCTIONS[function] in NUMERIC else int(result)


def _fake_compute(function: str, first: Any, second: Any = None) -> Any:
    shape_env = torch.library.get_ctx()._shape_env
    is_float = FUNCTIONS[function] in NUMERIC
    return shape_env.create_unbacked_symfloat() if is_float else shape_env.create_unbacked_symint()


_SCHEMA = "(str function, Scalar first, Scalar? second=None) -> Scalar"
torch.library.custom_op("triton_hop::compute", _compute, mutates_args=(), schema=_SCHEMA).register_fake(_fake_compute)
compute = torch.ops.triton_hop.compute.default
