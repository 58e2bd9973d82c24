"""The table of everything that the plugin changes in torch and Triton.

Each target has our functions, innermost first, that take the original and return its replacement. Ours are named, not
imported, because importing them needs the very hooks that are checked first.
"""

# These make the capture ours. `backend="triton_hop"` has them in effect only while it compiles a frame. So
# nothing that traced code can see belongs here: Dynamo would guard on it, and compile again on every call.
CAPTURE = {
    "torch._higher_order_ops.triton_kernel_wrap:TraceableTritonKernelWrapper": "capture.nonstrict.tracer:patch_wrap_triton",
    "torch._subclasses.fake_tensor:FakeTensor.data_ptr": "capture.nonstrict.data_ptr:patch_data_ptr",
    "torch._subclasses.functional_tensor:FunctionalTensor.data_ptr": "capture.nonstrict.data_ptr:patch_data_ptr",
    "torch.fx.experimental.proxy_tensor:TorchFunctionMetadataMode.__torch_function__": (
        "capture.nonstrict.data_ptr:patch_torch_function"
    ),
    "torch._dynamo.convert_frame:has_tensor_in_frame": "capture.dynamo.variables:patch_has_tensor_in_frame",
    "torch._dynamo.variables.builder:VariableBuilder._wrap": (
        "capture.dynamo.variables:patch_variable_builder capture.dynamo.device_queries:patch_builder_for_queries"
    ),
    "torch._dynamo.variables.builtin:BuiltinVariable._make_handler": ("capture.dynamo.data_ptr:patch_builtin_handler"),
    "torch._dynamo.variables.builtin:BuiltinVariable._comparison_with_symnode": (
        "capture.guards.export_sizes:patch_symnode_comparison"
    ),
    "torch.fx.experimental.proxy_tensor:ProxyTorchDispatchMode.__sym_dispatch__": (
        "capture.guards.export_sizes:patch_sym_dispatch"
    ),
    "torch._dynamo.variables.torch:TorchInGraphFunctionVariable.call_function": (
        "capture.dynamo.address_tables:patch_torch_call"
    ),
    "torch._dynamo.variables.tensor:TensorVariable.method___setitem__": "capture.dynamo.address_tables:patch_setitem",
    "torch._dynamo.variables.higher_order_ops:TorchHigherOrderOperatorVariable.make": (
        "capture.dynamo.hop_variable:patch_hop_variable"
    ),
    "torch._dynamo.variables.higher_order_ops:ScanHigherOrderVariable._call_function": (
        "capture.autograd.loop_carries:patch_loop_variable"
    ),
    "torch._dynamo.variables.higher_order_ops:WhileLoopHigherOrderVariable._call_function": (
        "capture.autograd.loop_carries:patch_loop_variable"
    ),
    "torch._dynamo.side_effects:SideEffects.get_variable_cls": "capture.dynamo.variables:patch_variable_class",
    "torch._dynamo.variables.tensor:DataPtrVariable": "capture.dynamo.variables:patch_data_ptr_variable",
    "torch._dynamo.symbolic_convert:InstructionTranslator.run": "capture.dynamo.variables:patch_translator_run",
    "torch._dynamo.symbolic_convert:InstructionTranslatorBase.inline_user_function_return": (
        "capture.dynamo.calls:patch_inline_for_triton capture.trace_through.guarded_calls:patch_inline_for_lookups capture.trace_through.disable:patch_inline_for_disabled"
        " compat.workarounds.autograd_function:patch_inline_for_forward"
    ),
    "torch._dynamo.variables.functions:SkipFunctionVariable.call_function": "capture.trace_through.disable:patch_skipped_call",
    "torch._dynamo.variables.functions:WrapperUserFunctionVariable.call_function": (
        "capture.trace_through.guarded_calls:patch_cached_call"
    ),
    "torch._dynamo.variables.higher_order_ops:collect_intermediate_outputs": (
        "compat.workarounds.autograd_function:patch_intermediate_outputs"
    ),
    "torch._dynamo.variables.higher_order_ops:overwrite_tensor_vt_proxy": "compat.workarounds.autograd_function:patch_overwrite_proxy",
    "torch._dynamo.symbolic_convert:livevars_analysis": "capture.dynamo.variables:patch_livevars",
    "torch._dynamo.output_graph:OutputGraph.call_user_compiler": "capture.dynamo.output_graph:patch_call_user_compiler",
    "torch._dynamo.backends.distributed:DDPOptimizer.compile_fn": "capture.dynamo.ddp:patch_ddp_compile",
    "torch._functorch._aot_autograd.graph_compile:tensorify_python_scalars": "ops.symfloat:patch_tensorify",
    "torch._subclasses.functional_tensor:FunctionalTensor.__new__": "ops.bases:patch_functional_tensor",
    "torch._dynamo.variables.higher_order_ops:AutogradFunctionApplyVariable.trace_forward_graph": (
        "compat.workarounds.autograd_function:patch_trace_forward"
    ),
    "torch._dynamo.variables.higher_order_ops:AutogradFunctionApplyVariable.trace_backward_graph": (
        "compat.workarounds.autograd_backward:patch_trace_backward capture.autograd.backward_state:patch_trace_backward_for_state"
    ),
    "torch._dynamo.output_graph:OutputGraph.subtracer": "compat.workarounds.autograd_function:patch_subtracer",
    "torch._dynamo.output_graph:OutputGraph.compile_subgraph": "capture.autograd.backward_state:patch_compile_subgraph",
    "torch._dynamo.variables.misc:AutogradFunctionVariable.call_apply": "compat.workarounds.autograd_function:patch_call_apply",
    "torch._dynamo.backends.common:AotAutograd.__call__": (
        "compat.workarounds.autograd_views:patch_backend_for_views ops.in_place.planning:patch_backend_to_plan"
        " capture.guards.cudagraph_inputs:patch_backend_for_cudagraphs"
    ),
    "torch.export._trace:_export_to_aten_ir": "ops.in_place.planning:patch_export_to_plan",
    "torch._functorch._aot_autograd.runtime_wrappers:compute_overlapping_inputs": (
        "ops.in_place.planning:patch_overlapping_inputs"
    ),
    "torch._functorch._aot_autograd.graph_capture_wrappers:maybe_to_fresh_input": (
        "ops.in_place.functionalize:patch_fresh_input"
    ),
    "torch._subclasses.functional_tensor:FunctionalTensorMode.__torch_dispatch__": (
        "ops.in_place.functionalize:patch_functional_dispatch"
    ),
    "torch._functorch._aot_autograd.graph_capture:_create_graph": "ops.in_place.ordering:patch_create_graph",
    "torch._functorch.partitioners:choose_saved_values_set": "ops.in_place.partitioning:patch_saved_values",
    "torch._higher_order_ops.partitioner:materialize_as_graph": "ops.functionalize:patch_materialize_graph",
    "torch._dynamo.variables.misc:AutogradFunctionContextVariable.call_method": (
        "compat.workarounds.autograd_function:patch_context_method"
    ),
    "torch._dynamo._trace_wrapped_higher_order_op:autograd_function_backward_rewritten": (
        "compat.workarounds.autograd_function:patch_rewritten_backward"
    ),
    "torch._dynamo.variables.dicts:ConstDictVariable.getitem_const_raise_exception_if_absent": (
        "compat.workarounds.dynamo:patch_missing_key"
    ),
    "torch._dynamo.variables.tensor:SymNodeVariable.call_obj_hasattr": "compat.workarounds.dynamo:patch_symnode_hasattr",
    "torch._dynamo.variables.tensor:TensorVariable.call_method": (
        "compat.workarounds.dynamo:patch_is_inference compat.workarounds.dynamo:patch_fixed_stride"
        " capture.guards.export_strides:patch_stride_query"
    ),
}

# The wrappers from these modules work around Dynamo. They act only on functions that have to do with Triton.
WORKAROUNDS = ("compat.workarounds.autograd_", "compat.workarounds.dynamo:")

# These serve the graphs that we have captured, which may be compiled or run long afterwards, and launches at a break.
SUPPORT = {
    "triton.runtime.jit:JITFunction.run": "runtime.no_gpu:patch_run_without_gpu capture.nonstrict.tracer:patch_run_when_traced",
    "triton.runtime.jit:JITFunction._do_compile": "parallel.compiler:patch_do_compile",
    "triton.runtime.interpreter:InterpretedFunction.run": (
        "runtime.subclasses:patch_interpreted_run capture.nonstrict.tracer:patch_run_when_traced"
    ),
    "triton.runtime.autotuner:Autotuner.run": "capture.nonstrict.tracer:patch_run_when_traced",
    "triton.tools.tensor_descriptor:TensorDescriptor.__post_init__": "capture.nonstrict.tracer:patch_descriptor_checks",
    "triton.experimental.gluon.nvidia.hopper:TensorDescriptor.__post_init__": "capture.nonstrict.tracer:patch_descriptor_checks",
    "triton.runtime.autotuner:Autotuner._bench": "runtime.no_gpu:patch_bench",
    "triton.runtime.autotuner:Autotuner.check_disk_cache": "runtime.no_gpu:patch_check_disk_cache",
    "torch._dynamo.compiled_autograd:AutogradCompilerInstance.end_capture": (
        "runtime.backward_check:patch_end_capture"
    ),
    "torch.fx.node:Node.is_impure": "ops.in_place.subgraphs:patch_is_impure",
    "torch._inductor.fx_passes.joint_graph:remove_no_ops": "inductor.reinplace.keep_clones:patch_remove_no_ops",
    "torch._inductor.fx_passes.post_grad:remove_noop_ops": "inductor.reinplace.keep_clones:patch_remove_noop_ops",
    "torch._inductor.fx_passes.reinplace:is_node_realized": "inductor.reinplace.keep_clones:patch_is_node_realized",
    "torch._inductor.compile_fx:post_grad_passes": "inductor.reinplace.input_mutations:patch_post_grad_passes",
    "torch._inductor.compile_fx:should_assume_input_aligned": "capture.guards.input_memory:patch_assume_aligned",
    "torch._inductor.graph:should_assume_input_aligned": "capture.guards.input_memory:patch_assume_aligned",
    "torch._inductor.graph:GraphLowering.placeholder": (
        "compat.workarounds.inductor:patch_placeholder_for_bools capture.guards.cudagraph_inputs:patch_placeholder_for_views"
    ),
    "torch._inductor.graph:SubgraphLowering.__init__": "compat.workarounds.inductor:patch_subgraph_lowering",
    "torch._inductor.scheduler:SchedulerNode.recompute_size_and_body": "compat.workarounds.inductor:patch_recompute_body",
    "torch._inductor.scheduler:Scheduler.fusable_weak_dep": "compat.workarounds.inductor:patch_fusable_weak_dep",
    "torch._inductor.scheduler:Scheduler.should_partition": (
        "inductor.launch_ir:patch_should_partition capture.guards.cudagraph_inputs:patch_partition_for_views"
    ),
    "torch._inductor.compile_fx:aot_export_module": (
        "ops.in_place.planning:patch_export_to_plan export.prepare:patch_aot_export_module"
    ),
    "torch._inductor.codegen.cpp_wrapper_cpu:CppWrapperCpu.write_wrapper_decl": (
        "inductor.aoti.input_checks:patch_wrapper_decl"
    ),
    "torch._export.serde.serialize:ExportedProgramDeserializer.deserialize": "export.loading:patch_deserialize",
    "torch._inductor.codecache:FxGraphHashDetails.__init__": (
        "inductor.cache_key:patch_cache_key capture.guards.cudagraph_inputs:patch_cache_key_for_views"
    ),
    "torch.compiler._cache:CacheArtifactManager.serialize": "caches.binaries:patch_serialize_artifacts",
}

# These go with SUPPORT. Each makes a change that is not one replacement, and returns how to undo it.
OTHER_CHANGES = (
    "runtime.subclasses:mark_null_addresses",  # Tensor.__init_subclass__, and `data_ptr` of each wrapper subclass
    "caches.store:store_analyses",
)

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
OURS_NEVER_COMPILED = (
    "parallel.api:precompile",
    "parallel.api:warmup",
    "legacy_tma:create_1d_tma_descriptor",
    "legacy_tma:create_2d_tma_descriptor",
    "runtime.tuning:field_as_tuned",
    "capture.addresses:plain_address",
    "capture.addresses:TensorAddress.__new__",
    "capture.addresses:TensorAddress.tensor.fget",
)

# Importing these registers the rules of our own ops. That changes nothing for any other op, and it stays, so that
# a backward graph can still be compiled after uninstall().
RULES = (".ops.functionalize", ".ops.on_copies", ".inductor.lowering", ".inductor.assertions")
