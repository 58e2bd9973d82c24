"""The private names of torch and Triton that are used outside the folder which adapts them.

If a new version moves one, only its line here changes. Each is imported when it is asked for, since importing Dynamo or
Inductor takes seconds. scripts/check_private_names.py says which folder may use what directly.
"""

import functools
import pkgutil
from typing import Any

NAMES = {
    "TorchCompileInductorWrapper": "torch:_TorchCompileInductorWrapper",
    "DisableTorchFunction": "torch._C:DisableTorchFunction",
    "DispatchKey": "torch._C:DispatchKey",
    "TensorBase": "torch._C:TensorBase",
    "AutoDispatchBelowAutograd": "torch._C:_AutoDispatchBelowAutograd",
    "DisableTorchDispatch": "torch._C:_DisableTorchDispatch",
    "EnableTorchFunction": "torch._C:_EnableTorchFunction",
    "FunctionBase": "torch._C:_FunctionBase",
    "ImperativeEngine": "torch._C:_ImperativeEngine",
    "TorchDispatchModeKey": "torch._C:_TorchDispatchModeKey",
    "TORCH_C_FILE": "torch._C:__file__",
    "are_functorch_transforms_active": "torch._C:_are_functorch_transforms_active",
    "SetExcludeDispatchKeyGuard": "torch._C:_SetExcludeDispatchKeyGuard",
    "current_autograd_node": "torch._C:_current_autograd_node",
    "current_graph_task_id": "torch._C:_current_graph_task_id",
    "get_dispatch_mode": "torch._C:_get_dispatch_mode",
    "get_jit_tracing_state": "torch._C:_get_tracing_state",
    "has_storage": "torch._C:_has_storage",
    "increment_version": "torch._C:_increment_version",
    "is_any_autocast_enabled": "torch._C:_is_any_autocast_enabled",
    "is_jit_tracing": "torch._C:_is_tracing",
    "len_torch_dispatch_stack": "torch._C:_len_torch_dispatch_stack",
    "len_torch_function_stack": "torch._C:_len_torch_function_stack",
    "storage_address": "torch._C:_storage_address",
    "AOTIModelPackageLoader": "torch._C._aoti:AOTIModelPackageLoader",
    "alloc_tensor_by_stealing_from_void_ptr": "torch._C._aoti:alloc_tensor_by_stealing_from_void_ptr",
    "is_profiler_enabled": "torch._C._autograd:_profiler_enabled",
    "CreationMeta": "torch._C._autograd:CreationMeta",
    "get_creation_meta": "torch._C._autograd:_get_creation_meta",
    "keeps_graph": "torch._C._autograd:_get_current_graph_task_keep_graph",
    "get_sequence_nr": "torch._C._autograd:_get_sequence_nr",
    "TensorGuards": "torch._C._dynamo.guards:TensorGuards",
    "apply_view_meta_sequence": "torch._C._functionalization:apply_view_meta_sequence",
    "get_view_meta_sequence": "torch._C._functionalization:get_view_meta_sequence",
    "TransformType": "torch._C._functorch:TransformType",
    "unwrap_batched": "torch._C._functorch:_unwrap_batched",
    "get_unwrapped": "torch._C._functorch:get_unwrapped",
    "batch_dim": "torch._C._functorch:maybe_get_bdim",
    "is_batched": "torch._C._functorch:is_batchedtensor",
    "transform_level": "torch._C._functorch:maybe_get_level",
    "is_functorch_wrapped": "torch._C._functorch:is_functorch_wrapped_tensor",
    "RecordFunctionFast": "torch._C._profiler:_RecordFunctionFast",
    "guard_if_dyn": "torch._dynamo.utils:guard_if_dyn",
    "function_modes": "torch.overrides:_get_current_function_mode_stack",
    "lookup_backend": "torch._dynamo:lookup_backend",
    "aot_autograd": "torch._dynamo.backends.common:aot_autograd",
    "compile_lock": "torch._dynamo.convert_frame:compile_lock",
    "RestartAnalysis": "torch._dynamo.exc:RestartAnalysis",
    "TensorifyScalarRestartAnalysis": "torch._dynamo.exc:TensorifyScalarRestartAnalysis",
    "GuardBuilder": "torch._dynamo.guards:GuardBuilder",
    "install_guard": "torch._dynamo.guards:install_guard",
    "InstructionTranslator": "torch._dynamo.symbolic_convert:InstructionTranslator",
    "InstructionTranslatorBase": "torch._dynamo.symbolic_convert:InstructionTranslatorBase",
    "TensorifyState": "torch._dynamo.symbolic_convert:TensorifyState",
    "GmWrapper": "torch._dynamo.utils:GmWrapper",
    "get_current_node": "torch._dynamo.utils:get_current_node",
    "VariableTracker": "torch._dynamo.variables:VariableTracker",
    "OutputType": "torch._functorch._aot_autograd.schemas:OutputType",
    "current_transform": "torch._functorch.pyfunctorch:retrieve_current_functorch_interpreter",
    "make_boxed_func": "torch._functorch.aot_autograd:make_boxed_func",
    "TracingContext": "torch._guards:TracingContext",
    "detect_fake_mode": "torch._guards:detect_fake_mode",
    "TraceableTritonKernelWrapper": "torch._higher_order_ops.triton_kernel_wrap:TraceableTritonKernelWrapper",
    "aot_compile": "torch._inductor:aot_compile",
    "torch_key": "torch._inductor.codecache:torch_key",
    "compile_fx": "torch._inductor.compile_fx:compile_fx",
    "get_cpp_compiler": "torch._inductor.cpp_builder:get_cpp_compiler",
    "InvalidCxxCompiler": "torch._inductor.exc:InvalidCxxCompiler",
    "get_node_storage": "torch._inductor.fx_utils:get_node_storage",
    "package_aoti": "torch._inductor.package:package_aoti",
    "AutotuneCacheArtifact": "torch._inductor.runtime.autotune_cache:AutotuneCacheArtifact",
    "cache_dir": "torch._inductor.runtime.cache_dir_utils:cache_dir",
    "triton_helpers": "torch._inductor.runtime:triton_helpers",
    "V": "torch._inductor.virtualized:V",
    "is_wrap_triton_enabled": "torch._library.triton:is_wrap_triton_enabled",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "OperatorBase": "torch._ops:OperatorBase",
    "is_non_overlapping_and_dense_or_false": "torch._prims_common:is_non_overlapping_and_dense_or_false",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "is_fake": "torch._subclasses.fake_tensor:is_fake",
    "unset_fake_temporarily": "torch._subclasses.fake_tensor:unset_fake_temporarily",
    "FunctionalTensor": "torch._subclasses.functional_tensor:FunctionalTensor",
    "CacheArtifactManager": "torch.compiler._cache:CacheArtifactManager",
    "SelectiveDecomposeInterpreter": "torch.fx.experimental.proxy_tensor:_SelectiveDecomposeInterpreter",
    "keep_gpu_busy": "torch.cuda:_sleep",
    "OrderedSet": "torch.utils._ordered_set:OrderedSet",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "disable_current_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "dispatch_modes": "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    "is_traceable_wrapper_subclass": "torch.utils._python_dispatch:is_traceable_wrapper_subclass",
    "CeilDiv": "torch.utils._sympy.functions:CeilDiv",
    "FloorDiv": "torch.utils._sympy.functions:FloorDiv",
    "Max": "torch.utils._sympy.functions:Max",
    "Min": "torch.utils._sympy.functions:Min",
    "Mod": "torch.utils._sympy.functions:Mod",
    "ModularIndexing": "torch.utils._sympy.functions:ModularIndexing",
    "PythonMod": "torch.utils._sympy.functions:PythonMod",
    "SymT": "torch.utils._sympy.symbol:SymT",
    "symbol_is_type": "torch.utils._sympy.symbol:symbol_is_type",
    "ValueRanges": "torch.utils._sympy.value_ranges:ValueRanges",
    "CachedTorchDispatchMode": "torch.utils.checkpoint:_CachedTorchDispatchMode",
    "CachingTorchDispatchMode": "torch.utils.checkpoint:_CachingTorchDispatchMode",
    "FlopCountingMode": "torch.utils.flop_counter:_FlopCounterMode",
    "libtriton": "triton._C:libtriton",
    "get_cache_invalidating_env_vars": "triton._C.libtriton:get_cache_invalidating_env_vars",
    "triton_ir": "triton._C.libtriton:ir",
    "NullAllocator": "triton.runtime._allocation:NullAllocator",
    "triton_allocator": "triton.runtime._allocation:_allocator",
    "base32": "triton.runtime.cache:_base32",
}


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, _, attribute = NAMES[name].partition(":")
    return getattr(_import(module), attribute)  # not cached, since a flag can change


_import = functools.cache(pkgutil.resolve_name)


def function_of_node(node: object) -> type | None:
    """The `autograd.Function` that has made this `grad_fn`, if one has."""
    return getattr(node, "_forward_cls", None)
