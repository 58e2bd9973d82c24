"""Builds a variant from one call: traces it, compiles or saves the program, and encodes its shape guards."""

import hashlib
import inspect
import io
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ..compat import private
from ..compat.private import package_aoti
from ..errors import UncacheableError, UnsupportedModeError, explained
from ..inductor.aoti.input_checks import CHECKS_INPUTS
from ..ops.checks.shape_guards import size_conditions
from ..ops.graph_utils import all_nodes
from ..plugin import capturing
from ..utils.patching import replace
from .guards.shapes import OPERATORS, UNTRACED_ATTRIBUTES, ShapeGuards
from .guards.state import GuardState
from .trace.export import Tracer, inputs_of, with_storages_cut, without_autograd
from .variant import Artifact, StickyVariant, environment, name_of


def build(function: Callable[..., Any], call: inspect.BoundArguments) -> tuple[StickyVariant, bytes]:
    with capturing():
        tracer = Tracer(function, call)
        program, after_call = tracer.export()
        device = _device_of(program)
        with without_autograd(), with_storages_cut(after_call):  # a `triton_op` is traced again
            mutated = _mutated_inputs(program)
            kind, data = ("package", _package(program)) if is_packaged(device) else ("program", _save(program))
    state = tracer.guard_state()
    variant = StickyVariant(
        function=name_of(function),
        device=str(device),
        environment=environment(device),
        global_sources=tracer.finder.sources,
        guards_autograd=tracer.reads_autograd,
        source_hashes={**after_call.source_hashes, **state.source_hashes},
        guards=state.guards,
        guards_after_call={path: after_call.guards.get(path) for path in state.changed_paths(after_call)},
        unguarded_paths=[],
        shape_guards=_make_shape_guards(program, state, tracer),
        mutated=mutated,
        results=tracer.results,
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


def _save(program: ExportedProgram) -> bytes:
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
        package_aoti(file, private.aot_compile(module, args, kwargs, options=options))
    return file.getvalue()


def _make_shape_guards(program: ExportedProgram, state: GuardState, tracer: Tracer) -> ShapeGuards:
    layouts, conditions = _encode_shapes(dict(zip(state.tensors, inputs_of(program), strict=True)))
    if "stride" in tracer.finder.names:
        conditions += _guard_unit_dimensions(layouts)
    alignments = {path: [modulus, state.tensors[path].data_ptr() % modulus] for path, modulus in tracer.moduli.items()}
    absent = [name for name in UNTRACED_ATTRIBUTES if name in tracer.finder.names]
    return ShapeGuards(layouts, conditions, alignments, absent)


def _guard_unit_dimensions(layouts: dict[str, Any]) -> Iterator[Any]:
    """Conditions on the strides of dimensions of size 1, which are otherwise ignored. Adds symbols to `layouts`."""
    known = {each for shape, _ in layouts.values() for each in shape if isinstance(each, str)}
    for index, (shape, strides) in enumerate(layouts.values()):
        for dimension, (size, stride) in enumerate(zip(shape, strides, strict=True)):
            if isinstance(stride, str) and stride not in known:
                known.add(stride)
            elif size == 1:
                strides[dimension] = f"stride{index}_{dimension}"
                yield ["Equality", strides[dimension], stride]


def _encode_shapes(inputs: dict[str, torch.Tensor]) -> tuple[dict[str, Any], list[Any]]:
    """The `layouts` and `conditions` of ShapeGuards for these inputs.

    What cannot be stored as an expression is specialized to the example's sizes.
    """
    layouts = {path: [each.shape, each.stride()] for path, each in inputs.items()}
    numbers = [n for layout in layouts.values() for each in layout for n in each if isinstance(n, torch.SymInt)]
    symbols = {n.node.expr: n.node.hint for n in numbers if n.node.expr.is_Symbol}
    try:
        conditions = list(_encode_conditions(numbers[0].node.shape_env, symbols)) if numbers else []
        return _map_symints(layouts, lambda n: _encode(n.node.expr, symbols)), conditions
    except KeyError:
        return _map_symints(layouts, lambda n: n.node.hint), []


def _map_symints(layouts: dict[str, Any], convert: Callable[[torch.SymInt], Any]) -> dict[str, Any]:
    def number(value: Any) -> Any:
        return convert(value) if isinstance(value, torch.SymInt) else value

    return {path: [list(map(number, each)) for each in layout] for path, layout in layouts.items()}


def _encode_conditions(shape_env: Any, symbols: dict[sympy.Symbol, int]) -> Iterator[Any]:
    yield from (["GreaterThan", str(symbol), 2] for symbol in symbols)  # a trace assumes that no size is 0 or 1
    for condition in size_conditions(shape_env):
        if free_unbacked_symbols(condition) or condition.free_symbols.isdisjoint(symbols):
            continue  # the artifact checks what depends on data
        try:
            yield _encode(condition, symbols)
        except KeyError:
            yield from (["Equality", str(symbol), int(symbols[symbol])] for symbol in condition.free_symbols)


def _encode(expression: Any, symbols: dict[sympy.Symbol, int]) -> Any:
    """The expression as guards/shapes.py stores it. Raises KeyError for an unknown operator or symbol."""
    if expression.is_Integer:
        return int(expression)
    if expression.is_Float:
        return float(expression)
    if expression in symbols:
        return str(expression)
    if type(expression).__name__ not in OPERATORS:
        raise KeyError(expression)
    return [type(expression).__name__, *(_encode(each, symbols) for each in expression.args)]
