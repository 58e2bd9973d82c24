"""Generates the kernels of a fusion, and turns a launch into ordinary launches of them, fused or not.

A launch here has its config, and holds the fusion's operands among its own. Its values may be of any stage.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.runtime.jit import JITFunction

from ...caches.store import versions
from ...compat import private
from ...description.fusion import COORDINATE, MASK, VALUE, ZERO, Code, Fusion, Rule
from ...description.kernel_id import KernelId
from ...description.launch import Description, Launch
from ...description.parameters import Constant, Pointer, Scalar
from ...description.wrapper import PREFIX, define, wrap_kernel
from .virtual import VECTOR_BYTES, install_hooks, virtual

BLOCK = 1024  # of a kernel that only applies a rule


@triton.jit
def seal(value, zero):  # type: ignore[no-untyped-def]
    """The same value, of whose origin the compiler knows nothing.

    After a mere cast, a product on one side and a sum on the other would still become one FMA.
    """
    bits = value.to(tl.core.get_int_dtype(value.dtype.primitive_bitwidth, True), bitcast=True)
    return (bits ^ zero.to(bits.dtype)).to(value.dtype, bitcast=True)


def pointwise(source, target, size, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + index, tl.load(source + index, index < size), index < size)


def fill(source: tl.constexpr, target, size, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + index, tl.full([BLOCK], source, target.dtype.element_ty), index < size)


def fused_launches(launch: Launch, fusion: Fusion) -> list[Launch]:
    """The kernel with its rules, after what gives each result its value where the kernel writes nothing."""
    filled = (rule for rule in fusion.rules if rule.start is not None)
    return [*(_fill(launch, fusion, rule) for rule in filled), wrapped(launch, fusion)]


def around_plain(launch: Launch, fusion: Fusion) -> tuple[list[Launch], list[Launch]]:
    """What must run before and after the kernel if it runs as it is. `launch` has its operands on the raw tensors."""
    before, after = [], []
    for rule in fusion.rules:
        alone = dataclasses.replace(rule, carried=None, keeps_raw=False)
        if not rule.is_epilogue:
            before.append(_with_rule(_simple(pointwise, launch, rule), launch, fusion, alone, "source"))
            continue
        after.append(_with_rule(_simple(pointwise, launch, rule), launch, fusion, alone, "target"))
        if rule.start is not None:
            before.append(_simple(fill, launch, rule))
    return before, after


def plain(launch: Launch) -> Launch:
    return dataclasses.replace(
        launch, operands={name: value for name, value in launch.operands.items() if not name.startswith(PREFIX)}
    )


def wrapped(launch: Launch, fusion: Fusion, with_rules: bool = True) -> Launch:
    """The launch of the wrapper. Without rules it has virtual operands that do what real ones do."""
    description = launch.description
    padded = tuple(name for name, fields in launch.descriptors.items() if fields.get("padding") == "nan")
    kernel = _wrapper(description.kernel, fusion, with_rules, padded)
    results = (name for rule in fusion.rules if rule.is_epilogue for name in rule.results)
    description = dataclasses.replace(
        description,
        kernel=kernel,
        parameters={**fusion.operands, **description.parameters},
        positional=len(fusion.operands) + description.positional,
        options={**description.options, "launch_pdl": True} if fusion.overlaps else description.options,
        writes=(*description.writes, *results),
    )
    operands = {name: launch.operands[name] for name in description.operands}
    return dataclasses.replace(launch, description=description, operands=operands)


def _fill(launch: Launch, fusion: Fusion, rule: Rule) -> Launch:
    return _with_rule(_simple(fill, launch, rule), launch, fusion, rule, "target")


def _simple(function: Any, launch: Launch, rule: Rule) -> Launch:
    """A launch of `pointwise` or `fill` on the whole raw tensor, or on what the launch has in its place."""
    tensor, pointer = launch.operands[next(iter(rule.starts))], Pointer(rule.dtype)
    source = pointer if function is pointwise else Constant(_number(rule))
    parameters: dict[str, Any] = {"source": source, "target": pointer, "size": Scalar(), "BLOCK": Constant(BLOCK)}
    description = Description(_jitted(function), parameters, len(parameters), rule.options, writes=("target",))
    operands = {"source": tensor, "target": tensor, "size": launch.operands[rule.size]}
    grid = [launch.operands[rule.blocks], 1, 1]
    return Launch(description, grid, {name: operands[name] for name in description.operands}, {})


def _number(rule: Rule) -> float | int:
    assert rule.start is not None
    return float(rule.start) if getattr(torch, rule.dtype).is_floating_point else int(rule.start)


@functools.cache
def _jitted(function: Any) -> KernelId:
    """A JITFunction also under TRITON_INTERPRET=1."""
    return KernelId.of(JITFunction(function))


def _with_rule(simple: Launch, launch: Launch, fusion: Fusion, rule: Rule, operand: str) -> Launch:
    rule = dataclasses.replace(rule, starts={operand: "0"}, by_descriptor={})
    added = {name: fusion.operands[name] for name in read_by(rule)}
    operands = {**{name: launch.operands[name] for name in added}, **simple.operands}
    return wrapped(dataclasses.replace(simple, operands=operands), Fusion((rule,), added))


def read_by(rule: Rule) -> list[str]:
    return [ZERO, *rule.operands, *(rule.results if rule.is_epilogue else ())]


@functools.cache
def _wrapper(kernel: KernelId, fusion: Fusion, with_rules: bool, padded: tuple[str, ...]) -> KernelId:
    """`padded` are the descriptors that pad with NaN."""
    install_hooks()
    scope = {**_names_in_rules(), f"{PREFIX}virtual": virtual}
    lines, replaced = [f"# {versions()[0]}"], dict[str, str]()  # Triton's key does not follow a builtin to our source
    if fusion.overlaps:
        # It touches no memory until the kernel before it has ended, which keeps the stream's order.
        lines += [f"{PREFIX}wait()", f"{PREFIX}release()"]
        scope.update({f"{PREFIX}wait": gdc_wait, f"{PREFIX}release": gdc_launch_dependents})
    for number, rule in enumerate(fusion.rules):
        given = f"{PREFIX}with{number}"
        lines.append(f"{given} = ({''.join(f'{each}, ' for each in _given_to(rule, fusion) if with_rules)})")
        for operand, start in rule.starts.items():
            function = f"{PREFIX}rule{len(replaced)}"
            scope[function] = _rule_function(rule, rule.by_descriptor.get(operand, rule.flat))
            flags = rule.is_epilogue, rule.keeps_raw or rule.carried is not None, operand in padded
            arguments = operand, repr(operand), function if with_rules else None, flags, _as_index(start, rule), given
            replaced[operand] = f"{PREFIX}virtual({', '.join(map(str, arguments))})"
    return KernelId.of(wrap_kernel(kernel.resolve(), list(fusion.operands), lines, replaced, scope, [ZERO]))


def _given_to(rule: Rule, fusion: Fusion) -> Iterator[str]:
    """Expressions for what a rule reads. They are evaluated once, and not in each of the kernel's loops."""
    # A narrower tensor must not give a thread more elements, or the kernel's own sums would change their order.
    # So the compiler gets to know only as much alignment as it takes for a vector of raw elements.
    vector = VECTOR_BYTES // getattr(torch, rule.dtype).itemsize
    yield ZERO
    for name in read_by(rule)[1:]:
        # An integer is only ever widened, since it need not be a size.
        yield f"{name} + {_as_index('0', rule) if fusion.operands[name] == Scalar() else f'{ZERO} * {vector}'}"
    yield from rule.scalars.values()


def _as_index(expression: str, rule: Rule) -> str:
    return f"tl.full([], {expression}, tl.int{64 if rule.is_wide else 32})"


def _rule_function(rule: Rule, code: Code) -> JITFunction:
    """An epilogue is given the raw value, and returns what is left for the kernel's own store.

    A prologue is given the padding, and returns what the kernel loads.
    """
    coordinates = [COORDINATE.format(dimension) for dimension in range(code.rank)]
    parameters = ["raw", MASK.format(0), *coordinates, *read_by(rule), *rule.scalars]
    lines = [f"{each} = {each}.to(tl.int64)" for each in coordinates if rule.is_wide]
    if rule.is_epilogue:
        lines += [f"{VALUE} = seal(raw, {ZERO})", *code.lines, *_stores(rule, code)]
    else:
        (result,) = rule.results.values()
        lines += [*code.lines, f"{VALUE} = tl.broadcast({result}.to(raw.dtype), raw)[0]"]
        lines += [f"if {code.mask} is not None:", f"    {VALUE} = tl.where({code.mask}, {VALUE}, raw)"]
        lines += [f"return seal({VALUE}, {ZERO})"]
    return JITFunction(define(parameters, lines, {**_names_in_rules(), "seal": seal}, "rule"))


def _stores(rule: Rule, code: Code) -> Iterator[str]:
    for name, result in rule.results.items():
        if name != rule.carried:
            yield f"tl.store({name} + tl.broadcast({code.indices[name]}, raw)[0], {result}, {code.mask})"
    if rule.carried is not None:
        result = f"{rule.results[rule.carried]}.to({rule.carried}.dtype.element_ty).to(raw.dtype, bitcast=True)"
        yield f"return tl.broadcast({result}, raw)[0]"
    else:
        yield "return raw"


def _names_in_rules() -> Mapping[str, Any]:
    """The modules that Inductor's own kernels import."""
    helpers = private.triton_helpers
    return {"triton": triton, "tl": tl, "libdevice": libdevice, "tl_math": helpers.math, "triton_helpers": helpers}
