"""`install()` and `uninstall()`, and the table of everything that they change in torch and Triton."""

import contextlib
import importlib
import pkgutil
import threading
import types
from collections.abc import Iterator
from typing import Any

from .compat.hooks import require
from .patching import Undo, replace, wrap

# What is replaced: our functions, innermost first, that each take the original and return its replacement.
# Ours are named, not imported, because importing them needs the very hooks that install() checks first.
PATCHES = {
    "triton.runtime.jit:JITFunction.run": "runtime.eager:interpreting_without_gpu capture.native:recording_when_traced",
    "triton.runtime.jit:JITFunction._do_compile": "parallel.compiling:taking_what_is_ready",
    "triton.runtime.interpreter:InterpretedFunction.run": (
        "runtime.wrappers:refusing_wrappers capture.native:recording_when_traced"
    ),
    "triton.runtime.autotuner:Autotuner.run": "capture.native:recording_when_traced",
    "triton.runtime.autotuner:Autotuner._bench": "runtime.eager:choosing_without_gpu",
    "triton.runtime.autotuner:Autotuner.check_disk_cache": "runtime.eager:caching_only_timings",
    "triton.tools.tensor_descriptor:TensorDescriptor.__post_init__": "capture.native:checking_when_traced",
    "triton.experimental.gluon.nvidia.hopper:TensorDescriptor.__post_init__": "capture.native:checking_when_traced",
    "torch._higher_order_ops.triton_kernel_wrap:TraceableTritonKernelWrapper": "capture.native:without_wrapper",
    "torch._subclasses.fake_tensor:FakeTensor.data_ptr": "capture.native_addresses:following_fake_tensors",
    "torch._subclasses.functional_tensor:FunctionalTensor.data_ptr": "capture.native_addresses:following_fake_tensors",
    "torch.fx.experimental.proxy_tensor:TorchFunctionMetadataMode.__torch_function__": (
        "capture.native_addresses:following_traced_tensors"
    ),
    "torch._dynamo.convert_frame:has_tensor_in_frame": "capture.trackers:seeing_hidden_tensors",
    "torch._dynamo.variables.builder:VariableBuilder._wrap": (
        "capture.trackers:tracking_inputs capture.queries:tracking_queries"
    ),
    "torch._dynamo.variables.builtin:BuiltinVariable._make_handler": (
        "capture.address_arithmetic:computing_with_addresses"
    ),
    "torch._dynamo.variables.torch:TorchInGraphFunctionVariable.call_function": (
        "capture.address_tables:building_tables"
    ),
    "torch._dynamo.variables.tensor:TensorVariable.method___setitem__": "capture.address_tables:filling_tables",
    "torch._dynamo.variables.higher_order_ops:TorchHigherOrderOperatorVariable.make": (
        "capture.recorded:tracking_operators"
    ),
    "torch._dynamo.side_effects:SideEffects.get_variable_cls": "capture.trackers:tracking_new_objects",
    "torch._dynamo.variables.tensor:DataPtrVariable": "capture.trackers:tracking_addresses",
    "torch._dynamo.symbolic_convert:InstructionTranslatorBase.inline_user_function_return": (
        "capture.calls:intercepting_calls"
    ),
    "torch._dynamo.symbolic_convert:livevars_analysis": "capture.trackers:keeping_locals",
    "torch._dynamo.output_graph:OutputGraph.call_user_compiler": "capture.pieces:respecting_memory",
    "torch._dynamo.backends.distributed:DDPOptimizer.compile_fn": "capture.buckets:splitting_around_launches",
    "torch._functorch._aot_autograd.graph_compile:tensorify_python_scalars": "ops.floats:keeping_floats_symbolic",
    "torch._subclasses.functional_tensor:FunctionalTensor.__new__": "ops.bases:noting_bases",
    "torch._inductor.fx_passes.joint_graph:remove_no_ops": "inductor.copies:keeping_arithmetic",
    "torch._inductor.fx_passes.post_grad:remove_noop_ops": "inductor.copies:keeping_copies",
    "torch._inductor.fx_passes.reinplace:is_node_realized": "inductor.copies:realized_by_launches",
    "torch._inductor.compile_fx:post_grad_passes": "inductor.write_backs:after_post_grad_passes",
    "torch._inductor.graph:GraphLowering.placeholder": "compat.inductor:taking_saved_bools",
    "torch._inductor.scheduler:Scheduler.fusable_weak_dep": "compat.inductor:seeing_earlier_mutations",
    "torch._inductor.scheduler:Scheduler.should_partition": "inductor.node:outside_cuda_graphs",
    "torch._inductor.compile_fx:aot_export_module": "aot.building:preparing_launches",
    "torch._inductor.codegen.cpp_wrapper_cpu:CppWrapperCpu.write_wrapper_decl": (
        "inductor.package.inputs:checking_inputs"
    ),
    "torch._export.serde.serialize:ExportedProgramDeserializer.deserialize": "aot.loading:noting_guards",
    "torch._inductor.codecache:FxGraphHashDetails.__init__": "inductor.cache_key:keyed_by_plugin",
    "torch.compiler._cache:CacheArtifactManager.serialize": "caches.binaries:saving_binaries",
}

# After a graph break these run as in eager. Dynamo must not try to compile them as frames of their own.
NEVER_COMPILED = (
    "triton.runtime.jit:KernelInterface.__getitem__",
    "triton.runtime.jit:KernelInterface.warmup",
    "triton.runtime.jit:JITFunction.run",
    "triton.runtime.interpreter:InterpretedFunction.run",
    "triton.runtime.autotuner:Autotuner.run",
    "triton.runtime.autotuner:Heuristics.run",
    "triton.tools.tensor_descriptor:TensorDescriptor.__init__",
    "triton.tools.tensor_descriptor:TensorDescriptor.from_tensor",
)
_OURS_NEVER_COMPILED = (
    "precompiling:precompile",
    "precompiling:warmup",
    "legacy_tma:create_1d_tma_descriptor",
    "legacy_tma:create_2d_tma_descriptor",
    "runtime.tuning:field_as_tuned",
    "capture.addresses:plain_address",
    "capture.addresses:TensorAddress.__new__",
    "capture.addresses:TensorAddress.tensor.fget",
)

# Importing these registers the rules of our own ops. That changes nothing for any other op, and it stays, so that
# a backward graph can still be compiled after uninstall().
_RULES = (".ops.functionalize", ".ops.on_copies", ".inductor.lowering", ".inductor.assumptions")

_lock = threading.RLock()
_installed: list[contextlib.ExitStack] = []


def install() -> Undo:
    """Capture Triton launches with this plugin, in the whole process. Calling it again does nothing.

    In a `with` statement, the end of the block undoes what this call did.
    """
    with _lock:
        if _installed:
            return Undo(None)
        require([*PATCHES, *NEVER_COMPILED])
        with contextlib.ExitStack() as stack:
            for change in _changes():
                stack.enter_context(change)
            _forget_compiled_code()
            _installed.append(stack.pop_all())
        return Undo(uninstall)


def uninstall() -> None:
    """Undo `install()`, if it is in effect."""
    with _lock:
        if _installed:
            _installed.pop().close()
            _forget_compiled_code()


def _changes() -> Iterator[Undo]:
    from .analysis import accesses
    from .caches.store import Store
    from .compat.frames import never_compile
    from .runtime.wrappers import marking_null_addresses

    for name in importlib.import_module(__package__).__all__:  # Dynamo could not trace their lazy import
        getattr(importlib.import_module(__package__), name)
    for module in _RULES:
        importlib.import_module(module, __package__)
    wrappers = [(target, _ours(name)) for target, names in PATCHES.items() for name in names.split()]
    for target, wrapper in wrappers:
        yield wrap(target, wrapper)
    yield marking_null_addresses()
    yield replace(accesses, "disk", Store("analyses"))
    for function in (*map(pkgutil.resolve_name, NEVER_COMPILED), *map(_ours, _OURS_NEVER_COMPILED)):
        code = function.__code__
        for each in (code, *(inner for inner in code.co_consts if isinstance(inner, types.CodeType))):
            yield never_compile(each)


def _ours(name: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{name}")


def _forget_compiled_code() -> None:
    """A function that was compiled with the other capture must not keep that graph."""
    pkgutil.resolve_name("torch._dynamo:reset_code_caches")()
