"""Makes a variant and its artifact from one call."""

import hashlib
import inspect
import io
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch._inductor.package import package_aoti
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ..errors import UncacheableError, UnsupportedModeError, explained
from ..inductor.aoti.input_checks import CHECKS_INPUTS
from ..ops.checks.shape_guards import size_conditions
from ..ops.graph_utils import all_nodes
from ..plugin import capturing
from ..utils.patching import replace
from .guards.shapes import BLANKS, OPERATORS, Sizes
from .guards.state import Circumstances
from .trace.export import Tracing, inputs_of, without_autograd
from .variant import Artifact, Variant, environment, name_of


def build(function: Callable[..., Any], call: inspect.BoundArguments) -> tuple[Variant, bytes]:
    with capturing():
        tracing = Tracing(function, call)
        program = tracing.export()
        device = _device_of(program)
        with without_autograd():
            mutated = _mutated_inputs(program)
            kind, data = ("package", _package(program)) if is_packaged(device) else ("program", _saved(program))
    seen, changed = tracing.sandbox.circumstances(), tracing.changed_paths()
    variant = Variant(
        function=name_of(function),
        device=str(device),
        environment=environment(device),
        places=tracing.sandbox.discovery.places,
        sees_autograd=tracing.sandbox.sees_autograd,
        sources={**tracing.afterwards.sources, **seen.sources},
        facts=seen.facts,
        afterwards={path: tracing.afterwards.facts.get(path) for path in changed},
        tallies=[],
        sizes=_sizes(program, seen, tracing),
        mutated=mutated,
        results=tracing.results,
        artifact=Artifact(kind, len(data), hashlib.sha256(data).hexdigest()),
    )
    return variant, data


def is_packaged(device: torch.device) -> bool:
    return device.type != "cpu"


def _device_of(program: ExportedProgram) -> torch.device:
    values = (node.meta.get("val") for node in all_nodes(program.graph_module))
    devices = {each.device for each in values if isinstance(each, torch.Tensor)} - {torch.device("cpu")}
    if len(devices) > 1 or any(each.type != "cuda" for each in devices):
        cause = f"The function's tensors are on {' and '.join(sorted(map(str, devices)))}."
        raise UncacheableError(explained(cause, "Keep them on the CPU and at most one CUDA device."))
    return devices.pop() if devices else torch.device("cpu")


def _saved(program: ExportedProgram) -> bytes:
    program.example_inputs = None  # they hold the weights
    file = io.BytesIO()
    torch.export.save(program, file)
    return file.getvalue()


def _mutated_inputs(program: ExportedProgram) -> list[int]:
    for each in inputs_of(program):
        each.fake_mode.shape_env.frozen = False  # what is assumed of sizes from here on must be recorded too
    try:
        with replace(program, "_example_inputs", None):  # with them it writes guards, in time quadratic in the inputs
            signature = program.run_decompositions({}).graph_signature
    except UnsupportedModeError:  # a launch with no functional form may write any
        return list(range(len(inputs_of(program))))
    written = set(signature.user_inputs_to_mutate.values())
    return [index for index, name in enumerate(signature.user_inputs) if name in written]


def _package(program: ExportedProgram) -> bytes:
    file = io.BytesIO()
    # In Inductor's own folder, two processes with the same graph would write the same files.
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "aot_inductor.package": True,
            "aot_inductor.output_path": folder,
            "aot_inductor.metadata": {CHECKS_INPUTS: "1"},
        }
        module, (args, kwargs) = program.module(check_guards=False), program.example_inputs
        package_aoti(file, torch._inductor.aot_compile(module, args, kwargs, options=options))
    return file.getvalue()


def _sizes(program: ExportedProgram, seen: Circumstances, tracing: Tracing) -> Sizes:
    layouts, conditions = _expressions(dict(zip(seen.tensors, inputs_of(program), strict=True)))
    if "stride" in tracing.sandbox.discovery.names:
        conditions += _strides_of_single_rows(layouts)
    residues = {path: [modulus, seen.tensors[path].data_ptr() % modulus] for path, modulus in tracing.moduli.items()}
    return Sizes(layouts, conditions, residues, [name for name in BLANKS if name in tracing.sandbox.discovery.names])


def _strides_of_single_rows(layouts: dict[str, Any]) -> Iterator[Any]:
    """Conditions on the strides of dimensions of size 1, which Sizes passes over. Each gets a symbol in `layouts`."""
    known = {each for shape, _ in layouts.values() for each in shape if isinstance(each, str)}
    for index, (shape, strides) in enumerate(layouts.values()):
        for dimension, (size, stride) in enumerate(zip(shape, strides, strict=True)):
            if isinstance(stride, str) and stride not in known:
                known.add(stride)
            elif size == 1:
                strides[dimension] = f"stride{index}_{dimension}"
                yield ["Equality", strides[dimension], stride]


def _expressions(inputs: dict[str, torch.Tensor]) -> tuple[dict[str, Any], list[Any]]:
    """The `layouts` and `conditions` of Sizes for these inputs.

    Whatever cannot be stored as an expression holds for the example's sizes, and so only those are taken.
    """
    layouts = {path: [each.shape, each.stride()] for path, each in inputs.items()}
    numbers = [n for layout in layouts.values() for each in layout for n in each if isinstance(n, torch.SymInt)]
    symbols = {n.node.expr: n.node.hint for n in numbers if n.node.expr.is_Symbol}
    try:
        conditions = list(_conditions(numbers[0].node.shape_env, symbols)) if numbers else []
        return _mapped(layouts, lambda n: _encode(n.node.expr, symbols)), conditions
    except KeyError:
        return _mapped(layouts, lambda n: n.node.hint), []


def _mapped(layouts: dict[str, Any], convert: Callable[[torch.SymInt], Any]) -> dict[str, Any]:
    def number(value: Any) -> Any:
        return convert(value) if isinstance(value, torch.SymInt) else value

    return {path: [list(map(number, each)) for each in layout] for path, layout in layouts.items()}


def _conditions(shape_env: Any, symbols: dict[sympy.Symbol, int]) -> Iterator[Any]:
    yield from (["GreaterThan", str(symbol), 2] for symbol in symbols)  # tracing takes a size for neither 0 nor 1
    for condition in size_conditions(shape_env):
        if free_unbacked_symbols(condition) or condition.free_symbols.isdisjoint(symbols):
            continue  # the artifact checks what depends on data
        try:
            yield _encode(condition, symbols)
        except KeyError:
            yield from (["Equality", str(symbol), int(symbols[symbol])] for symbol in condition.free_symbols)


def _encode(expression: Any, symbols: dict[sympy.Symbol, int]) -> Any:
    """The expression as sticky/guards/shapes.py stores it. Raises KeyError for an unknown operator or symbol."""
    if expression.is_Integer:
        return int(expression)
    if expression.is_Float:
        return float(expression)
    if expression in symbols:
        return str(expression)
    if type(expression).__name__ not in OPERATORS:
        raise KeyError(expression)
    return [type(expression).__name__, *(_encode(each, symbols) for each in expression.args)]
