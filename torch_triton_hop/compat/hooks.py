"""The private names of torch and Triton that the plugin uses. `install()` checks them before it changes anything."""

import contextlib
import importlib
import pkgutil
import re
import warnings
from collections.abc import Iterable

from ..errors import MissingHookError, explained

_NEWEST_TORCH = 2, 16

# By module. A test keeps this in step with the package's imports.
REQUIRED = {
    "torch": "_TorchCompileInductorWrapper",
    "torch._C": (
        "DisableTorchFunction DispatchKey _EnableTorchFunction _TorchDispatchModeKey _aoti.AOTIModelPackageLoader "
        "_aoti.alloc_tensor_by_stealing_from_void_ptr _are_functorch_transforms_active _get_dispatch_mode "
        "_increment_version _is_any_autocast_enabled _len_torch_dispatch_stack _len_torch_function_stack "
        "_storage_address"
    ),
    "torch._C._autograd": "CreationMeta _get_creation_meta",
    "torch._C._dynamo.eval_frame": "_FrameAction _FrameExecStrategy set_code_exec_strategy",
    "torch._C._dynamo.guards": "RootGuardManager.add_epilogue_lambda_guard TensorGuards",
    "torch._C._functionalization": "apply_view_meta_sequence get_view_meta_sequence",
    "torch._dynamo": "reset_code_caches",
    "torch._dynamo.backends.common": "aot_autograd",
    "torch._dynamo.backends.distributed": "bucket_has_external_output",
    "torch._dynamo.bytecode_transformation": "create_instruction",
    "torch._dynamo.convert_frame": "compile_lock",
    "torch._dynamo.eval_frame": "innermost_fn",
    "torch._dynamo.exc": "RestartAnalysis TensorifyScalarRestartAnalysis TorchRuntimeError Unsupported",
    "torch._dynamo.guards": "GuardBuilder _get_closure_vars install_guard",
    "torch._dynamo.side_effects": (
        "SideEffects.codegen_update_mutated SideEffects.is_empty SideEffects.track_object_existing"
    ),
    "torch._dynamo.source": (
        "AttrSource CallFunctionNoArgsSource FloatTensorSource GetItemSource GlobalSource GlobalStateSource "
        "NumpyTensorSource"
    ),
    "torch._dynamo.symbolic_convert": "InstructionTranslator InstructionTranslatorBase.step TensorifyState",
    "torch._dynamo.utils": "GmWrapper get_current_node orig_code_map proxy_args_kwargs",
    "torch._dynamo.variables.functions": "BaseUserFunctionVariable",
    "torch._dynamo.variables.misc": "DeletedVariable",
    "torch._dynamo.variables": (
        "ConstantVariable NestedUserFunctionVariable SkipFunctionVariable SymNodeVariable "
        "TensorVariable TupleVariable UserDefinedObjectVariable UserFunctionVariable UserMethodVariable "
        "VariableTracker.build tensor"
    ),
    "torch._dynamo.variables.builder": "VariableBuilder.wrap_symint wrap_fx_proxy",
    "torch._dynamo.variables.tensor": "NumpyNdarrayVariable SymNodeVariable TensorVariable UnspecializedPythonVariable",
    "torch._functorch": "config",
    "torch._functorch._aot_autograd": "graph_compile",
    "torch._functorch._aot_autograd.descriptors": "ParamAOTInput",
    "torch._functorch._aot_autograd.schemas": "OutputType SerializableAOTDispatchCompiler",
    "torch._functorch.aot_autograd": "make_boxed_func",
    "torch._functorch.autograd_function": "DynamoAutogradFunctionTraceHelper.fwd_trace_helper",
    "torch._guards": "Guard GuardSource Source TracingContext detect_fake_mode",
    "torch._higher_order_ops.effects": "_EffectType _register_effectful_op",
    "torch._higher_order_ops.scan": "scan_op",
    "torch._higher_order_ops.utils": "redirect_to_mode",
    "torch._higher_order_ops.wrap": "TagActivationCheckpoint",
    "torch._inductor": "config ir lowering",
    "torch._inductor.codecache": "BypassFxGraphCache torch_key",
    "torch._inductor.codegen.cpp_utils": "cexpr",
    "torch._inductor.codegen.cpp_wrapper_cpu": "CppWrapperCpu.generate_scoped_gil_acquire",
    "torch._inductor.codegen.wrapper": "CommentLine FreeIfNotReusedLine PythonWrapperCodegen.codegen_sizevar",
    "torch._inductor.dependencies": "MemoryDep StarDep WeakDep",
    "torch._inductor.fx_passes": "reinplace",
    "torch._inductor.fx_passes.post_grad": "noop_registry",
    "torch._inductor.fx_passes.reinplace": "_generalized_scatter _inplace_generalized_scatter inplaceable_ops",
    "torch._inductor.fx_utils": "get_node_storage",
    "torch._inductor.graph": "GraphLowering.try_get_buffer",
    "torch._inductor.ir": (
        "DonatedBuffer ExternKernel.require_exact_strides ExternKernel.unwrap_storage_for_input MultiOutput "
        "MutationOutput NoneLayout ReinterpretView as_storage_and_layout is_storage_and_layout"
    ),
    "torch._inductor.lowering": "_local_scalar_dense as_strided clone copy_ empty_strided register_lowering",
    "torch._inductor.package": "package_aoti",
    "torch._inductor.runtime.cache_dir_utils": "cache_dir",
    "torch._inductor.utils": "LineContext",
    "torch._inductor.virtualized": "V",
    "torch._ops": "HigherOrderOperator OpOverload OpOverloadPacket mode_stack_state_for_pre_dispatch",
    "torch._prims_common": "is_non_overlapping_and_dense_or_false",
    "torch._subclasses.fake_tensor": (
        "FakeTensor FakeTensorConverter.invalidate_constant_aliases FakeTensorMode is_fake unset_fake_temporarily"
    ),
    "torch._subclasses.functional_tensor": (
        "FunctionalTensor.is_base_tensor FunctionalTensorMode "
        "PythonFunctionalizeAPI.mark_mutation_hidden_from_autograd dispatch_functionalize"
    ),
    "torch.accelerator": "current_accelerator",
    "torch.autograd.function": "BackwardCFunction",
    "torch.compiler": "is_dynamo_compiling",
    "torch.compiler._cache": "CacheArtifactManager",
    "torch.export": "Dim ExportedProgram",
    "torch.fx": "Graph GraphModule Interpreter Node Proxy",
    "torch.fx.experimental.proxy_tensor": (
        "ProxyTorchDispatchMode disable_proxy_modes_tracing get_proxy_mode get_proxy_slot track_tensor_tree"
    ),
    "torch.fx.experimental.symbolic_shapes": (
        "DimDynamic GuardOnDataDependentSymNode free_symbols free_unbacked_symbols guard_or_false "
        "statically_known_true sym_eq"
    ),
    "torch.fx.passes.split_module": "split_module",
    "torch.overrides": "TorchFunctionMode",
    "torch.utils._python_dispatch": "_disable_current_modes is_traceable_wrapper_subclass",
    "torch.utils._sympy.functions": "Max Min Mod PythonMod",
    "torch.utils._sympy.symbol": "SymT symbol_is_type",
    "torch.utils.checkpoint": "CheckpointPolicy _CachedTorchDispatchMode _CachingTorchDispatchMode",
    "triton._C": "libtriton",
    "triton._C.libtriton": "get_cache_invalidating_env_vars interpreter ir",
    "triton.backends": "backends",
    "triton.backends.compiler": "GPUTarget",
    "triton.backends.nvidia": "driver",
    "triton.backends.nvidia.driver": "TMA_DTYPE_DEVICE_TO_HOST",
    "triton.compiler": "ASTSource CompiledKernel LazyDict compiler make_backend",
    "triton.compiler.compiler": "max_shared_mem",
    "triton.compiler.errors": "CompilationError CompileTimeAssertionFailure",
    "triton.experimental.gluon._runtime": "GluonASTSource",
    "triton.experimental.gluon.nvidia": "hopper",
    "triton.runtime": "interpreter",
    "triton.runtime._allocation": "NullAllocator _allocator",
    "triton.runtime.autotuner": "Autotuner Config Heuristics",
    "triton.runtime.build": "compile_module_from_src",
    "triton.runtime.cache": "_base32 get_cache_key get_cache_manager triton_key",
    "triton.runtime.driver": "driver",
    "triton.runtime.errors": "OutOfResources PTXASError",
    "triton.runtime.interpreter": (
        "ASTTransformer InterpretedFunction ReduceOps ScanOps TensorHandle _get_np_dtype _implicit_cvt _patch_lang "
        "interpreter_builder interpreter_semantic"
    ),
    "triton.runtime.jit": (
        "ConstexprFunction JITCallable JITFunction._pack_args KernelInterface MockTensor TensorWrapper "
        "create_function_from_signature mangle_type"
    ),
    "triton.tools.tensor_descriptor": "TensorDescriptor",
}


def require(targets: Iterable[str] = ()) -> None:
    """Raises MissingHookError unless everything in REQUIRED and in `targets` ("module:name") exists."""
    listed = (f"{module}:{name}" for module, names in REQUIRED.items() for name in names.split())
    if missing := [target for target in dict.fromkeys((*listed, *targets)) if not _exists(target)]:
        names = ", ".join(target.replace(":", ".") for target in missing)
        cause = (
            f"torch_triton_hop needs {names}, which torch {_version('torch')} with Triton {_version('triton')} lacks."
        )
        raise MissingHookError(explained(cause, "Use torch 2.11 to 2.16, with the Triton that it ships with."))
    if tuple(map(int, re.findall(r"\d+", version := _version("torch"))[:2])) > _NEWEST_TORCH:
        text = f"torch_triton_hop is not tested with torch {version}, and keeps its workarounds on."
        warnings.warn(text, stacklevel=1)


def _exists(target: str) -> bool:
    for name in (target, target.replace(":", ".")):  # the second form finds a submodule that is not imported yet
        with contextlib.suppress(ImportError, AttributeError):
            pkgutil.resolve_name(name)
            return True
    return False


def _version(package: str) -> str:
    try:
        return str(importlib.import_module(package).__version__)
    except ImportError:
        return "(not installed)"
