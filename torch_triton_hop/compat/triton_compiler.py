"""Triton's front end, from a kernel and its arguments to TTIR, with no GPU or driver."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from .triton_language import compilable, compiling

# Stands in for the GPU when the tensors are on none.
HOPPER = GPUTarget("cuda", 90, 32)

# Triton's launch adds these of `knobs.compilation` to the options. 3.9 has the second.
OPTION_KNOBS = [
    name for name in ("instrumentation_mode", "fpsan_homomorphic_casts") if name in triton.knobs.compilation.knobs
]


@dataclasses.dataclass(frozen=True)
class Specialization:
    """A kernel with the types, constants and options that Triton's own launch would give it."""

    source: ASTSource
    options: Any
    target: GPUTarget
    arguments: Mapping[str, Any]  # by parameter name, defaults included

    def generate_ttir(self) -> ir.module:
        backend = _backend(self.target)
        context = ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        codegen = backend.get_codegen_implementation(self.options)
        with compiling():
            module = self.source.make_ir(self.target, self.options, codegen, backend.get_module_map(), context)
        module.context = context  # the module dangles once its context is freed
        return module


def specialize(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any], target: GPUTarget) -> Specialization:
    function, backend = compilable(kernel), _backend(target)
    knobs = {name: getattr(triton.knobs.compilation, name) for name in OPTION_KNOBS}
    kwargs = {**kwargs, "debug": is_debugged(kernel, kwargs), **knobs}
    bind = create_function_from_signature(function.signature, function.params, backend)
    with compiling():
        bound, types, options = bind(*args, **kwargs)
        options, signature, constants, attributes = function._pack_args(backend, kwargs, bound, types, options)
    return Specialization(_source_type(function)(function, signature, constants, attributes), options, target, bound)


def star_position(kernel: Any) -> int | None:
    """That of the `*args` parameter, which Triton allows from 3.8 on."""
    kinds = [each._param.kind for each in compilable(kernel).params]
    return kinds.index(inspect.Parameter.VAR_POSITIONAL) if inspect.Parameter.VAR_POSITIONAL in kinds else None


def is_debugged(kernel: Any, options: Mapping[str, Any]) -> bool:
    """Whether Triton compiles the kernel's assertions."""
    return options.get("debug", compilable(kernel).debug) or triton.knobs.runtime.debug


@functools.cache
def _backend(target: GPUTarget) -> Any:
    return make_backend(target)


def _source_type(function: Any) -> Any:
    if not function.is_gluon():
        return ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource

    return GluonASTSource
