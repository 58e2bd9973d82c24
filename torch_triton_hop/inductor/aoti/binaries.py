"""Chooses and compiles the binaries of one launch in a package.

Eager compiles a binary whenever an integer changes its width, becomes 1 or stops being a multiple of 16, or an address
changes its alignment. A package cannot, so it holds eager's binaries for a few likely sizes, and general ones that
assume only what always holds. Each is launched only when all that it assumes is true.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch._inductor.virtualized import V
from triton.backends.compiler import GPUTarget
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources, PTXASError

from ...analysis.accesses import target_for
from ...analysis.op_effects import Access
from ...analysis.symbolic import launch_accesses, specialization_of
from ...compat.triton_binary import check_resources
from ...compat.triton_compiler import Specialization, answering_for
from ...description.launch import Launch
from ...description.parameters import Scalar
from ...errors import KernelCompilationError, UnsupportedModeError, explained
from ...parallel.compiler import compile_together
from ...runtime.binary import compiled_binary

# Likely to be aligned, but an input or what a custom op returns need not be.
BUFFER_ADDRESS = sympy.Symbol("buffer_address", integer=True)

_INT32 = range(-(2**31), 2**31)
_SOME_SIZE, _SOME_FLOAT = 64, 0.5
_MOST_SIZES_VARIED = 3
_MOST_WIDTHS_VARIED = 2
_MOST_GENERAL_BINARIES = 16

Sample = Mapping[str, Any]  # a value for each operand; for a tensor, the low bits of its address


@dataclasses.dataclass(frozen=True)
class Gpu:
    target: GPUTarget
    shared_bytes: int
    is_other: bool = False  # than the one for which the launches were traced


@dataclasses.dataclass(frozen=True)
class Binary:
    compiled: Any
    sample: Sample  # what it was compiled for


def gpu_of(device: torch.device) -> Gpu | None:
    """The GPU that the device is, or None if a package cannot launch there."""
    if device.type != "cuda" or torch.version.hip:
        return None
    with torch.cuda.device(device):
        return Gpu(target_for(device), torch.cuda.get_device_properties(device).shared_memory_per_block_optin)


def compile_binaries(launch: Launch, gpu: Gpu) -> list[Binary]:
    """The binaries that a package holds for a launch. Raises KernelCompilationError if none compiles.

    `launch` holds plain numbers and sympy expressions, and for each tensor its address.
    """
    binaries, failures = [], []
    for sampled in distinct_samples(launch, gpu):
        try:
            binaries.append(Binary(_compile(sampled, gpu), sampled.operands))
        except (CompilationError, OutOfResources, PTXASError, RuntimeError) as failure:  # eager would raise there too
            failures.append(failure)
    if binaries and gpu.is_other:
        _check_writes(dataclasses.replace(launch, operands=binaries[0].sample, offsets={}), gpu.target)
    if not binaries:
        kernel = launch.description.kernel
        cause = f"Triton cannot compile `{kernel.short_name}` for the package: {failures[0]}"
        raise KernelCompilationError(explained(cause, "Fix the kernel.", kernel.location())) from failures[0]
    return binaries


def distinct_samples(launch: Launch, gpu: Gpu) -> list[Launch]:
    """The launch in numbers, once for each binary that a package holds. The workers compile those together."""
    chosen: dict[str, tuple[Specialization, Launch]] = {}
    for sample in (*_likely_samples(launch), *_general_samples(launch)):
        sampled = dataclasses.replace(launch, operands=sample, offsets={})
        specialization = specialization_of(sampled, gpu.target)
        source = specialization.source
        chosen.setdefault(repr((source.signature, source.constants, source.attrs)), (specialization, sampled))
    compile_together(specialization for specialization, _ in chosen.values())
    return [sampled for _, sampled in chosen.values()]


def cannot_package(launch: Launch, why: str, remedy: str) -> UnsupportedModeError:
    kernel = launch.description.kernel
    cause = f"The launch of `{kernel.short_name}` cannot be part of a package: {why}."
    return UnsupportedModeError(explained(cause, remedy, kernel.location()))


def _check_writes(launch: Launch, target: GPUTarget) -> None:
    """A kernel can branch on its target, and the graph has room only for the writes that it was traced with."""
    with answering_for(target):
        writes = launch_accesses(launch, target).operands(Access.WRITE)
    if not writes <= set(launch.description.writes):
        why = f"on sm_{target.arch} it writes other tensors than on this GPU"
        raise cannot_package(launch, why, "Build the package on such a GPU.")


def _compile(launch: Launch, gpu: Gpu) -> Any:
    compiled = compiled_binary(launch, gpu.target)
    check_resources(compiled.metadata, gpu.shared_bytes)
    return compiled


def _likely_samples(launch: Launch) -> Iterator[Sample]:
    """The operands at the example's sizes; with all multiples of 16; with each in turn odd; with all odd."""
    example = _example_symbols(launch.operands.values())
    sizes = sorted((symbol for symbol in example.keys() - {BUFFER_ADDRESS} if example[symbol] > 1), key=str)
    round_sizes = {symbol: (example[symbol] + 15) // 16 * 16 for symbol in sizes}
    odd_sizes = {symbol: example[symbol] | 1 for symbol in sizes}
    one_odd = [{symbol: odd_sizes[symbol]} for symbol in sizes[:_MOST_SIZES_VARIED]]
    for changes in ({}, round_sizes, *one_odd, odd_sizes):
        with contextlib.suppress(ArithmeticError, TypeError):  # the program divides by zero at these sizes
            yield {name: _evaluated(value, {**example, **changes}) for name, value in launch.operands.items()}


def _general_samples(launch: Launch) -> Iterator[Sample]:
    """Operands that show only what always holds, for each value of the bools and some widths of the integers."""
    symbolic = {name: value for name, value in launch.operands.items() if _is_symbolic(value)}
    fixed = {name: _evaluated(value, {}) for name, value in launch.operands.items() if name not in symbolic}
    flags = list(dict.fromkeys(value for value in symbolic.values() if not isinstance(value, sympy.Expr)))
    examples = _examples_of_unbounded_integers(launch)
    # The likeliest to change their width: a number from a tensor, such as a seed, and then the largest.
    varied = sorted(examples, key=lambda value: (_has_hint(value), -abs(examples[value])))[:_MOST_WIDTHS_VARIED]
    count = 0
    for flips in itertools.product((False, True), repeat=len(varied)):
        flipped = set(itertools.compress(varied, flips))
        wide = {value for value, example in examples.items() if (example not in _INT32) != (value in flipped)}
        for truths in itertools.product((False, True), repeat=len(flags)):
            known = dict(zip(flags, truths, strict=True))
            general = {name: known.get(value, _general(value, value in wide)) for name, value in symbolic.items()}
            yield {**fixed, **general}
        count += 2 ** len(flags)
        if count >= _MOST_GENERAL_BINARIES:
            return


def _general(value: Any, is_wide: bool) -> int | float:
    if not (isinstance(value, sympy.Expr) and value.is_integer):
        return _SOME_FLOAT
    multiple_of_16 = 2**32 if is_wide else 16
    return multiple_of_16 if V.graph.sizevars.statically_known_multiple_of(value, 16) else multiple_of_16 + 1


def _examples_of_unbounded_integers(launch: Launch) -> dict[sympy.Expr, int]:
    symbols, is_known = _example_symbols(launch.operands.values()), V.graph.sizevars.statically_known_true
    numbers = (launch.operands[name] for name, each in launch.description.operands.items() if isinstance(each, Scalar))
    integers = (each for each in numbers if _is_symbolic(each) and isinstance(each, sympy.Expr) and each.is_integer)
    unbounded = (each for each in integers if not (is_known(each >= _INT32.start) and is_known(each < _INT32.stop)))
    return {each: _evaluated(each, symbols) if _has_hint(each) else _SOME_SIZE for each in unbounded}


def example_value(value: Any) -> Any:
    """A plain number for an expression, at the example's sizes. It adds no guard."""
    return _evaluated(value, _example_symbols([value]))


def _example_symbols(values: Iterable[Any]) -> dict[sympy.Symbol, Any]:
    hints = V.graph.sizevars.backed_var_to_val
    symbols = {symbol for value in values if _is_symbolic(value) for symbol in value.free_symbols}
    return {each: int(hints.get(each, _SOME_SIZE)) if each.is_integer else _SOME_FLOAT for each in symbols}


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, sympy.Basic) and bool(value.free_symbols)


def _has_hint(value: sympy.Expr) -> bool:
    return all(symbol in V.graph.sizevars.backed_var_to_val for symbol in value.free_symbols)


def _evaluated(value: Any, symbols: Mapping[sympy.Symbol, Any]) -> Any:
    if not isinstance(value, sympy.Basic):
        return value
    result = value.xreplace({symbol: sympy.sympify(number) for symbol, number in symbols.items()})
    if not isinstance(value, sympy.Expr):
        return bool(result)
    return int(result) if value.is_integer else float(result)
