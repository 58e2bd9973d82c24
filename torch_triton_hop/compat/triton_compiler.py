"""Triton's front end, from a kernel and its arguments to TTIR, with no GPU or driver."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import threading
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import triton
from triton._C.libtriton import ir, passes
from triton.backends import backends
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.driver import driver
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import create_function_from_signature

from ..utils.patching import replace
from .triton_language import compilable, compiling

# Stands in for the GPU when the tensors are on none.
HOPPER = GPUTarget("cuda", 90, 32)

# An autotuner passes over a config that raises one of these.
UNFIT_CONFIG_ERRORS = (CompileTimeAssertionFailure, OutOfResources, PTXASError)

# Triton's launch adds these of `knobs.compilation` to the options. 3.9 has the second.
OPTION_KNOBS = [
    name for name in ("instrumentation_mode", "fpsan_homomorphic_casts") if name in triton.knobs.compilation.knobs
]

_LITERALS = (bool, int, float, str, type(None))
_shared_ttir: contextvars.ContextVar[dict[Any, Any] | None] = contextvars.ContextVar("shared_ttir", default=None)


@dataclasses.dataclass(frozen=True)
class Specialization:
    """A kernel with the types, constants and options that Triton's own launch would give it."""

    source: ASTSource
    options: Any
    target: GPUTarget
    arguments: Mapping[str, Any]  # by parameter name, defaults included

    def generate_ttir(self) -> ir.module:
        """Its TTIR module. The caller must not change it, since `sharing_ttir` hands it out again."""
        made = _shared_ttir.get()
        if made is None:
            return self._new_ttir()
        # Not `source.hash()`: if that raises, Triton is left with a key that no longer depends on the source.
        source = self.source
        values = {path: each if type(each) in _LITERALS else [id(each)] for path, each in source.constants.items()}
        key = id(source.fn), repr((source.signature, values, source.attrs, self.options, self.target))
        if key not in made:
            made[key] = self._new_ttir(), source  # keeps alive what the key has the ids of
        return made[key][0]

    def _new_ttir(self) -> ir.module:
        backend = _backend(self.target)
        context = ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        codegen = backend.get_codegen_implementation(self.options)
        with compiling():
            module = self.source.make_ir(self.target, self.options, codegen, backend.get_module_map(), context)
        module.context = context  # the module dangles once its context is freed
        return module


def inlined_text(specialization: Specialization) -> str:
    """Its TTIR as one function, without dead code and source lines."""
    module = specialization._new_ttir()
    manager = ir.pass_manager(module.context)
    for add in (passes.common.add_inliner, passes.common.add_canonicalizer, passes.common.add_symbol_dce):
        add(manager)
    manager.run(module, "inline")
    return module.str_nodebug()


@contextlib.contextmanager
def sharing_ttir() -> Iterator[None]:
    """Within the block, each TTIR module is generated once. A launch's analysis and binary often need the same."""
    token = _shared_ttir.set({})
    try:
        yield
    finally:
        _shared_ttir.reset(token)


@contextlib.contextmanager
def answering_for(target: GPUTarget) -> Iterator[None]:
    """Within the block, Triton's front end compiles for `target`.

    It asks the active driver for the target, though that may be for another GPU, or for none.
    """
    with compiling(), contextlib.ExitStack() as stack:
        if driver._active is None or driver._active.get_current_target() != target:
            stack.enter_context(replace(type(driver), "active", _driver_for_this_thread(target)))
            stack.enter_context(sharing_ttir())  # afresh, since TTIR from outside got other answers
        yield


def _driver_for_this_thread(target: GPUTarget) -> property:
    """A replacement for `driver.active`, with which other threads still get the real driver."""
    thread, real = threading.get_ident(), type(driver).active
    placeholder = types.SimpleNamespace(get_current_target=lambda: target)
    return property(lambda owner: placeholder if threading.get_ident() == thread else real.fget(owner))


def specialize(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any], target: GPUTarget) -> Specialization:
    """Binds and types the arguments as `kernel[grid](*args, **kwargs)` would on `target`. Compiles nothing."""
    function, backend = compilable(kernel), _backend(target)
    knobs = {name: getattr(triton.knobs.compilation, name) for name in OPTION_KNOBS}
    kwargs = {**kwargs, "debug": is_debugged(kernel, kwargs), **knobs}
    bind = create_function_from_signature(function.signature, function.params, backend)
    with compiling():
        bound, kinds, options = bind(*args, **kwargs)
        options, signature, constants, attributes = function._pack_args(backend, kwargs, bound, kinds, options)
    return Specialization(_source_type(function)(function, signature, constants, attributes), options, target, bound)


def star_position(kernel: Any) -> int | None:
    """The position of the kernel's `*args` parameter, if it has one. Triton allows that from 3.8 on."""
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
    from triton.experimental.gluon._runtime import GluonASTSource  # spares other kernels the import of Gluon

    return GluonASTSource


def has_driver() -> bool:
    """Whether Triton has a GPU to launch on."""
    return driver._active is not None or _has_gpu()


@functools.cache
def _has_gpu() -> bool:
    return any(backend.driver.is_active() for backend in backends.values())
