"""Writes the ops of a loop body as Triton statements, and refuses those whose bits could change in another kernel.

The text of each op comes from Inductor's own code generator, so it computes what Inductor's kernel would.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.codegen.common import CSEVariable, Kernel
from torch._inductor.codegen.triton import TritonKernel, TritonKernelOverrides, TritonOverrides
from torch._inductor.dtype_propagation import DtypePropagationOpsHandler
from torch._inductor.virtualized import OpsValue, V

from ...compat.private import ValueRanges
from ...compat.workarounds.inductor import may_use_other_libdevice

_SUMS = {"add", "sub"}
# No compiler takes the result of these for a product, which it might join with a sum.
_NEVER_PRODUCTS = {
    *_SUMS,
    *("abs", "maximum", "minimum", "relu", "where", "eq", "ne", "lt", "le", "gt", "ge"),
    *("logical_and", "logical_or", "logical_xor", "logical_not", "and_", "or_", "xor"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "isnan", "isinf", "sign"),
    *("floor", "ceil", "trunc", "round"),
}
_QUICK = {*_NEVER_PRODUCTS, "to_dtype", "mul", "square", "neg"}
# These are rounded exactly on a CPU, where Inductor's C++ must agree with the interpreter.
_EXACT = {*_QUICK, "truediv", "reciprocal", "sqrt"}
_APPROXIMATE = {
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "rsqrt", "pow", "erf", "erfc", "sigmoid"),
    *("tanh", "sin", "cos", "sinh", "cosh", "fma", "div_rn"),
}
_KEEP_NAN = {*_SUMS, *_APPROXIMATE, *(_EXACT - _NEVER_PRODUCTS), "abs", "maximum", "minimum", "relu"} - {"pow"}
_KEEP_NAN |= {"floor", "ceil", "trunc", "round"}
_HALVES = torch.float16, torch.bfloat16

# Inductor's C++ chooses between 0.0 and -0.0 like this.
_ON_CPU = {
    "maximum": "tl.where({0} != {0}, {0}, tl.where({0} > {1}, {0}, {1}))",
    "minimum": "tl.where({0} != {0}, {0}, tl.where({0} < {1}, {0}, {1}))",
    "relu": "tl.where({0} < 0, 0, {0}).to({0}.dtype)",
    "neg": "{0} * -1",
}

UNCERTAIN_FMA = "it has a sum that the compiler may turn into an FMA in more than one way"


class Refused(Exception):
    """The ops cannot be fused. The message says why."""


@dataclasses.dataclass(frozen=True)
class Facts:
    """What is known of a value."""

    is_shared: bool  # it is broadcast, so it may be computed in another layout, or outside of the kernel's loop
    keeps_nan: bool = False  # it is NaN if the raw value is
    may_be_product: bool = False
    may_be_quotient: bool = False  # which is a product only for the assembler
    is_rounded: bool = False  # it is the result of a cast to 16 bits
    lowest: float = -math.inf
    highest: float = math.inf


class Value(CSEVariable):
    def __init__(self, name: str, dtype: torch.dtype, facts: Facts) -> None:
        super().__init__(name, ValueRanges.unknown(), dtype)
        self.facts = facts
        self.made_by: tuple[str, list[Value]] = "", []  # an op and its inputs


class Arithmetic:
    """An ops handler. A subclass adds loads, stores and indices."""

    def __init__(self, device: torch.device) -> None:
        self.loads: list[str] = []  # they run first, as in Inductor's kernel
        self.lines: list[str] = []
        self.ops: list[str] = []  # each that is no load, store or constant
        self.has_fma = False  # a sum of what may be a product
        self._device, self._values = device, dict[str, Value]()

    def __getattr__(self, op: str) -> Any:
        if op not in _EXACT and op not in _APPROXIMATE:
            raise Refused(f"`{op}` is not among the ops that can be fused")
        return lambda *args, **kwargs: self._apply(op, args, kwargs)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        kernel = Kernel(increase_kernel_count=False)
        kernel.min_elem_per_thread = 0
        if (config.cpu_backend, config.cuda_backend) != ("cpp", "triton"):
            raise Refused("Inductor is set to another backend")
        # For another backend, the text of an op would not compute in float32 what has 16 bits. Its C++ does.
        as_triton = config.patch(cpu_backend="triton")
        with V.set_kernel_handler(kernel), V.set_ops_handler(self), V.graph.set_current_device(self._device), as_triton:
            yield

    def assign(self, text: str, dtype: torch.dtype, facts: Facts, is_load: bool = False) -> Value:
        if text not in self._values:
            self._values[text] = Value(f"t{len(self._values)}", dtype, facts)
            (self.loads if is_load else self.lines).append(f"{self._values[text]} = {text}")
        return self._values[text]

    def loaded(self, text: str, dtype: torch.dtype, facts: Facts) -> Value:
        if dtype.is_complex or not config.triton.codegen_upcast_to_fp32:
            raise Refused("it computes in a dtype that cannot be fused")
        if dtype in _HALVES:
            return self.assign(f"{text}.to(tl.float32)", torch.float32, facts, is_load=True)
        return self.assign(text, dtype, facts, is_load=True)

    def constant(self, value: Any, dtype: torch.dtype) -> Value:
        text, computed = TritonOverrides.constant(value, dtype), torch.float32 if dtype in _HALVES else dtype
        if self._device.type == "cpu" and repr(value) == "-0.0":  # Triton drops the sign, and C++ does not
            text = f"{TritonOverrides.constant(0.0, dtype)} * -1"
        return self.assign(text, computed, Facts(is_shared=True, lowest=value, highest=value))

    @property
    def is_cheap(self) -> bool:
        return len(self.ops) <= 8 and _QUICK.issuperset(self.ops)

    @property
    def options(self) -> dict[str, Any]:
        """Those with which Inductor would compile its kernel, as far as they matter to these ops."""
        meta, options = TritonKernel.triton_meta_common(), {}
        if self._device.type == "cuda" and not (_SUMS | _APPROXIMATE).isdisjoint(self.ops):
            options["enable_fp_fusion"] = meta["enable_fp_fusion"]
        if self._device.type == "cuda" and meta["disable_ftz"]:
            options["enable_reflect_ftz"] = False
        return options

    def _apply(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
        args = tuple(each.value if isinstance(each, OpsValue) else each for each in args)
        inputs = [each for each in args if isinstance(each, Value)]
        dtype = getattr(DtypePropagationOpsHandler(), op)(*args, **kwargs)
        (self._check_on_cpu if self._device.type == "cpu" else self._check_on_gpu)(op, args, inputs, dtype)
        if self._device.type == "cpu" and op in _ON_CPU:
            text = _ON_CPU[op].format(*args)
        else:
            text = _symmetric_clamp(op, inputs) or getattr(TritonKernelOverrides(), op)(*args, **kwargs)
        self.ops.append(op)
        result = self.assign(str(text), dtype, _facts(op, args, inputs))
        result.made_by = op, inputs
        return result

    def _check_on_cpu(self, op: str, args: tuple[Any, ...], inputs: list[Value], dtype: torch.dtype) -> None:
        if op not in _EXACT:
            raise Refused(f"on a CPU, the interpreter and Inductor round `{op}` differently")
        if config.cpp.enable_unsafe_math_opt_flag or config.cpp.enable_floating_point_contract_flag != "off":
            raise Refused("Inductor's C++ is compiled with inexact arithmetic")
        if op == "bitwise_not" and not dtype.is_signed and dtype != torch.bool:
            raise Refused("on a CPU, the interpreter cannot invert an unsigned integer")
        if op != "to_dtype" or not inputs[0].dtype.is_floating_point:
            return
        facts, target = inputs[0].facts, args[1]
        if facts.is_rounded:
            raise Refused("on a CPU, Inductor may or may not round between two casts")
        if target != torch.bool and not target.is_floating_point:
            raise Refused("on a CPU, the interpreter and Inductor make different integers of a NaN")
        is_fp8 = target.is_floating_point and target.itemsize == 1
        if is_fp8 and max(-facts.lowest, facts.highest) > torch.finfo(target).max:
            raise Refused(f"on a CPU, a cast to {target} overflows in another way; clamp before it")

    def _check_on_gpu(self, op: str, args: tuple[Any, ...], inputs: list[Value], dtype: torch.dtype) -> None:
        if op in _APPROXIMATE and may_use_other_libdevice():
            raise Refused(f"Inductor may take `{op}` from another libdevice")
        if op in _SUMS and dtype.is_floating_point and TritonKernel.triton_meta_common()["enable_fp_fusion"]:
            products = [each for each in inputs if each.facts.may_be_product]
            self.has_fma |= bool(products)
            # Which product becomes the FMA depends on the layout. A shared one may be moved out of the kernel's loop.
            # For a quotient the assembler decides, by the instructions around it.
            if len(products) > 1 or any(each.facts.is_shared or each.facts.may_be_quotient for each in products):
                raise Refused(UNCERTAIN_FMA)


def _symmetric_clamp(op: str, inputs: list[Value]) -> str | None:
    """The clamp between a scale and a cast to 8 bits is one instruction. A product's NaN has the bits that it gives."""
    if op != "minimum" or inputs[0].made_by[0] != "maximum":
        return None
    (value, low), high = inputs[0].made_by[1], inputs[1]
    is_symmetric = 0 < -low.facts.lowest == -low.facts.highest == high.facts.lowest == high.facts.highest < math.inf
    if (
        is_symmetric
        and value.made_by[0] in ("mul", "truediv")
        and {value.dtype, low.dtype, high.dtype} == {torch.float32}
    ):
        return f"tl.clamp({value}, {float(low.facts.lowest)!r}, {float(high.facts.lowest)!r}, tl.PropagateNan.ALL)"
    return None


def _facts(op: str, args: tuple[Any, ...], inputs: list[Value]) -> Facts:
    given = [each.facts for each in inputs]
    is_shared = all(each.is_shared for each in given)
    if op == "to_dtype":
        is_float = args[1].is_floating_point
        is_same = is_float and inputs[0].dtype.is_floating_point
        keeps_nan, may_be_product = is_float and given[0].keeps_nan, is_same and given[0].may_be_product
        return dataclasses.replace(
            given[0] if is_same else Facts(is_shared),
            keeps_nan=keeps_nan,
            may_be_product=may_be_product,
            is_rounded=args[1] in _HALVES,
        )
    if op == "where":
        return Facts(is_shared, keeps_nan=all(each.keeps_nan for each in given[1:]))
    facts = Facts(is_shared, op in _KEEP_NAN and any(each.keeps_nan for each in given), op not in _NEVER_PRODUCTS)
    if op == "truediv":
        return dataclasses.replace(facts, may_be_quotient=True)
    if op == "neg":
        return dataclasses.replace(
            facts, may_be_product=given[0].may_be_product, may_be_quotient=given[0].may_be_quotient
        )
    if op in ("maximum", "minimum"):
        choose = max if op == "maximum" else min
        lowest, highest = choose(each.lowest for each in given), choose(each.highest for each in given)
        return dataclasses.replace(facts, lowest=lowest, highest=highest)
    return facts
